"""The runner behind `make gpu-check`, with the functions of this file as its parts. It needs no GPU."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.runner import Check


def looks(device, out):
    yield {"seen": list(json.loads(Path(out).read_text())["results"]), "at": time.time()}


def fails_until(device, mended):
    yield {"early": 1}
    assert Path(mended).exists(), "it is still broken"


def hangs_until(device, mended):
    if not Path(mended).exists():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
        yield {"child": child.pid}
        child.wait()


def imports(device):
    yield {"module": __import__("no_such_dependency").__name__}


def test_results_are_kept_as_they_come_and_a_rerun_continues(tmp_path):
    out, mended, job = tmp_path / "check.json", tmp_path / "mended", "tests.gpu.test_runner:"
    parts = [
        Part("fails", job + "fails_until", 60, {"mended": str(mended)}),
        Part("hangs", job + "hangs_until", 4, {"mended": str(mended)}),
        Part("declares", job + "imports", 60, needs=("no_such_package",)),
        Part("imports", job + "imports", 60),
        Part("looks", job + "looks", 60, {"out": str(out)}),
        Part("long", job + "looks", 9000, {"out": str(out)}),
    ]

    def run(parts, code="a"):
        Check(out, "cpu", {"code": code}).run(parts, 120)
        return json.loads(out.read_text())["results"]

    first = run(parts)
    statuses = [first[part.name]["status"] for part in parts[:-1]]
    assert statuses == ["failed", "out of time", "skipped", "skipped", "passed"] and "long" not in first
    assert first["looks"]["seen"] == ["declares", "fails", "hangs", "imports"]
    assert first["fails"]["early"] == 1 and "it is still broken" in first["fails"]["output"]
    assert first["declares"]["needs"] == ["no_such_package"] and first["imports"]["needs"] == ["no_such_dependency"]
    child = first["hangs"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE

    mended.touch()
    second = run([part for part in parts if part.name != "imports"])
    assert [second[name]["status"] for name in ("long", "fails", "hangs")] == ["passed"] * 3
    assert second["looks"] == first["looks"] and second["imports"] == first["imports"]

    assert list(run(parts[2:3], code="b")) == ["declares"]
    assert json.loads(out.with_suffix(".previous.json").read_text())["results"] == second
