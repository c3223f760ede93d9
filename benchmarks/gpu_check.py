"""The GPU tests, then the trainer, the sampler and the VAE, each beside plain eager code, written as JSON.

Weights and data are random, so nothing is downloaded. Each part is a process of its own, and one that fails or would
overrun the time limit is recorded as such while the others go on.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from benchmarks.common import hardware, print_table
from robostage.core.files import write_json

_GPU_TESTS = ("tests/gpu",)
_OUTPUT_TAIL = 2000


class _Parts:
    def __init__(self, seconds: float, device: str) -> None:
        self._deadline, self._environment = time.monotonic() + seconds, os.environ | {"ROBOSTAGE_TEST_DEVICE": device}

    def run(self, name: str, *arguments: str, writes_json: bool = True) -> dict[str, Any]:
        print(f"Running {name}", file=sys.stderr, flush=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "figures.json")
            command = [sys.executable, "-m", *arguments, *(["--json", str(file)] if writes_json else [])]
            try:
                done = subprocess.run(
                    command,
                    env=self._environment,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    timeout=max(self._deadline - started, 0),
                    check=False,
                )
            except subprocess.TimeoutExpired:
                return {"status": "out of time"}
            figures = json.loads(file.read_text()) if file.exists() else {}
        too_large = "does not fit" in done.stdout or "ran out of memory" in done.stdout
        status = "passed" if done.returncode == 0 else "does not fit" if too_large and writes_json else "failed"
        return {
            "status": status,
            "seconds": time.monotonic() - started,
            **figures,
            "output": done.stdout[-_OUTPUT_TAIL:],
        }


@click.command(help=__doc__)
@click.option("--out", type=Path, default="outputs/gpu-check.json")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu rehearses with stand-ins.")
@click.option("--seconds", type=float, default=470, help="The time limit for all parts together.")
def main(out: Path, device: str, seconds: float) -> None:
    parts, on_gpu = _Parts(seconds, device), device == "cuda"
    import torch

    if on_gpu and not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU. `make doctor` says why; ARGS='--device cpu' is a rehearsal.")
    bench = ("robostage.core", "train", "bench", "pi05" if on_gpu else "pi05_tiny", "--device", device)
    commands = {
        "full fine-tuning": (*bench, "--timed-steps", "3"),
        "LoRA": (*bench, "--timed-steps", "3", "--trainable", "lora", "--no-chunk"),
        "VAE": ("benchmarks._vae_speed", "--device", device),
    }
    results: dict[str, Any] = {"tests": parts.run("the tests", "pytest", "-q", *_GPU_TESTS, writes_json=False)}
    for name, command in commands.items():
        results[name] = {
            "baseline": parts.run(f"{name}, plain", *command, "--no-fast-paths"),
            "tuned": parts.run(f"{name}, tuned", *command),
        }
    write_json(out, {"format_version": 1, "hardware": hardware(), "torch": torch.__version__, "results": results})

    figures = ("samples_per_second", "frames_per_second", "peak_memory_bytes", "chunk_ms")
    rows = [
        [f"{name}: {figure}", *(side.get(figure) or side["status"] for side in results[name].values())]
        for name in commands
        for figure in figures
        if any(side.get(figure) for side in results[name].values())
    ]
    print_table(f"Tests {results['tests']['status']}, on {hardware()}", ["Figure", "Plain", "Tuned"], rows)
    print(f"\nWrote {out}")
    statuses = [results["tests"]["status"], *(side["status"] for name in commands for side in results[name].values())]
    if unfinished := {"failed", "out of time"} & set(statuses):
        raise click.ClickException(f"Some parts {' or ran '.join(sorted(unfinished))}. {out} has their output.")


if __name__ == "__main__":
    main()
