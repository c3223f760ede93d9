"""Runs the parts that have yet to pass within a time limit, and keeps the file of results up to date."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.job import Figures
from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.processes import started
from robostage.core.files import read_json, write_json

FORMAT_VERSION = 2
_OUTPUT_TAIL = 2000
_LEAST_USEFUL_SHARE = 1 / 3
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "PYTHONUNBUFFERED": "1"}


class Check:
    """`identity` is what the results hold for. A file with another one is set aside, and the check starts afresh."""

    def __init__(self, out: Path, device: str, identity: Mapping[str, Any]) -> None:
        self._out, self._device = out.absolute(), device
        self._header = {"format_version": FORMAT_VERSION, "device": device, **identity}
        self.results: dict[str, Figures] = {}
        if not out.exists():
            return
        earlier = read_json(out)
        if isinstance(earlier, dict) and self._header.items() <= earlier.items():
            self.results = earlier["results"]
        else:
            kept = out.replace(out.with_suffix(".previous.json"))
            print(f"{out} was for other hardware or other code, and is now {kept}.", flush=True)

    def status(self, part: Part) -> str:
        return self.results.get(part.name, {}).get("status", "not run")

    def run(self, parts: Sequence[Part], seconds: float, *, again: bool = False) -> None:
        deadline = time.monotonic() + seconds
        waiting = [part for part in parts if again or self.status(part) != "passed"]
        # A part that has had its turn goes last, or it could use up every short run.
        waiting.sort(key=lambda part: self.status(part) in ("failed", "out of time", "does not fit"))
        for part in waiting.copy():
            if missing := [package for package in part.needs if find_spec(package) is None]:
                waiting.remove(part)
                self._record(part, {"status": "skipped", "needs": missing})
        for place, part in enumerate(waiting):
            left, share = deadline - time.monotonic(), self._share(part)
            # The first part always starts, so that even a very short run gets somewhere.
            if place and left < share * _LEAST_USEFUL_SHARE:
                continue
            share *= max(1, left / sum(map(self._share, waiting[place:])))
            print(f"Running {part.name}, for at most {min(share, left):.0f} s.", flush=True)
            unfinished = "out of time" if share < left or not place else "cut off"
            self._run_part(part, min(share, left), unfinished)

    def _share(self, part: Part) -> float:
        """A part that overran gets twice that time at its next try."""
        overran = self.results[part.name]["seconds"] if self.status(part) == "out of time" else 0
        return max(part.seconds, 2 * overran)

    def _run_part(self, part: Part, seconds: float, unfinished: str) -> None:
        log, began, status = self._out.with_suffix(".logs") / f"{part.name}.log", time.monotonic(), "cut off"
        # The part's temporary files are in here too, since one that is killed would leave gigabytes behind.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "figures.json")
            command = [sys.executable, "-m", "benchmarks.gpu_check.job", part.job, self._device]
            environment = os.environ | _OFFLINE | {"TMPDIR": folder}
            try:
                with started([*command, json.dumps(part.arguments), file], log, env=environment) as process:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(seconds)
                    status = {None: unfinished, 0: "passed"}.get(process.returncode, "failed")
            finally:
                output = log.read_text(errors="replace")
                result = {"status": status, "seconds": math.ceil(time.monotonic() - began)}
                result |= read_json(file) if file.exists() else {}
                # A fast path that fails its own check is dropped with a warning, and the part still passes.
                if warnings := [line for line in output.splitlines() if "not using" in line.lower()]:
                    result["warnings"] = list(dict.fromkeys(warnings))
                self._record(part, result | ({} if status == "passed" else {"output": output[-_OUTPUT_TAIL:]}))

    def _record(self, part: Part, result: Figures) -> None:
        self.results[part.name] = result
        write_json(self._out, self._header | {"results": self.results})
        print(f"{part.name}: {result['status']}")
        for name, value in result.items():
            if name != "status" and (name != "output" or result["status"] == "failed"):
                print(f"  {name}:{_shown(value)}")
        sys.stdout.flush()


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f" {name}{_shown(each)}" for name, each in value.items())
    if isinstance(value, list):
        has_rows = any(isinstance(each, dict) for each in value)
        return "".join(f"\n   {_shown(each)}" for each in value) if has_rows else ",".join(map(_shown, value))
    return f" {value:.4g}" if isinstance(value, float) else f" {value}"
