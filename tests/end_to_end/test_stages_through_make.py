"""The Make targets that users type, run for real in .venv and read back through the public Python names."""

import os
import subprocess
from pathlib import Path

import pytest

from robostage.pbrl import load_pairs
from robostage.preprocess import verify
from robostage.train.checkpoint import Checkpoint, read_metrics, run_folder

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(not (ROOT / ".venv/installed").exists(), reason="make setup has not run")


@pytest.fixture
def make(tmp_path):
    # The variables of a surrounding `make test ARGS=...` would reach the stage.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "ARGS"))}

    def run(*words, succeeds=True):
        command = ["make", "RUNTIME=local", f"OUT={tmp_path}/my résultats", *words]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_the_three_stages_and_the_report_on_the_sample(make, tmp_path):
    out = tmp_path / "my résultats/sample"
    assert "uses the bundled sample" in make("preprocess", "ARGS=--episodes 0-1 23 --frame-stride 4")
    assert verify(out / "ctrl_world").ok

    make("train", "EXP=range_wide", "ARGS=--num-train-steps 60 --batch-size 8")
    run = run_folder(out, "pi05_tiny", "pi05_online_sliding_range_wide_text")
    losses = [line["held_out_loss"] for line in read_metrics(run) if "held_out_loss" in line]
    assert Checkpoint.open(run).eval_speeds == (0.5, 0.75, 1, 1.25, 1.5, 1.75, 2)
    assert losses[-1] < losses[0]

    pools = f"--episodes-1 0 2 4 6 --episodes-2 0 2 --n-demos-for-preference 3 --cache-dir {tmp_path}/cache"
    make("pbrl", f"ARGS={pools} --num-queries 200")
    assert len(load_pairs(out / "pbrl")) == 100

    make("report")
    assert "range_wide" in (out / "report/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (("preprocess", "RLDS_DIR=nowhere"), "nowhere"),
        (("train", "EXP=range_wied"), "range_wide"),
        (("train", "CONFIG=pi05_tiny", "DATA_ROOT={empty}"), "{empty}"),
        (("pbrl", "DATASET_1={empty}"), "{empty}"),
    ],
)
def test_a_mistake_gets_one_message(make, tmp_path, words, named):
    empty = tmp_path / "empty"
    empty.mkdir()
    printed = make(*(word.format(empty=empty) for word in words), succeeds=False)
    assert printed.count("Error:") == 1 and "Traceback" not in printed
    assert named.format(empty=empty) in printed.partition("Error:")[2]
