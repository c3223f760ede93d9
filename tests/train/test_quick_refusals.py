"""A command that refuses its flags or its dataset's layout does so before it has imported torch."""

import json
import subprocess
import sys

import numpy as np
import pytest

from robostage.core import EpisodeData, write_dataset

REFUSED = {
    "run pi05_tiny --exp-name a --batch-size 0": "--batch-size",
    "run pi05_tiny --exp-name a --objective guess": "--objective",
    "run pi05_tiny --exp-name a --objective pairs": "--objective",
    "run pi05_tiny --exp-name a --model.action-horizon 1000000000": "at most 1,000",
    "run pi05 --exp-name a": "none were given",
    "run pi05_tiny --exp-name a --data.repo-id nowhere": "nowhere",
    "run pi05_tiny --exp-name a --data.cameras ceiling": "ceiling",
    "run pi05_tiny --exp-name a --data.repo-id unclear --data.online-sliding-speeds 2": "--data.action-space",
    "ablate --train-config pi05_tiny --only range_huge": "range_huge",
    "ablate --train-config pi05_tiny --data-root unclear": "--data.action-space",
    "bench pi05_tiny --data.state-column joints --data.repo-id unclear": "joints",
    "norm-stats --config-name pi05_tiny --data.action-column moves": "moves",
    "inspect --config-name pi05_tiny --data.cameras ceiling": "ceiling",
    "eval nowhere": "does not exist",
    "record --checkpoint nowhere --output-dir out": "does not exist",
    "open-loop nowhere": "does not exist",
    "serve nowhere": "does not exist",
    "export nowhere out": "does not exist",
    "improve --project-root loop --train-args=--batch-size=0 --policy nowhere": "does not exist",
    "tracks unclear out": "unclear",
    "replay nowhere": "nowhere",
}
SCRIPT = """
import json, sys
from click.testing import CliRunner
from robostage.core.main import main
for line in json.loads(sys.argv[1]):
    result = CliRunner().invoke(main, "train " + line)
    print(json.dumps([result.exit_code, result.output, "torch" in sys.modules]))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("refusals"), np.random.default_rng(0)
    columns = {name: rng.normal(size=(30, 4)).astype(np.float32) for name in ("observation.state", "action")}
    frames = {"observation.images.top": np.zeros((30, 16, 16, 3), np.uint8)}
    write_dataset(folder / "unclear", [EpisodeData("wave", columns, frames)], fps=10)
    command = [sys.executable, "-c", SCRIPT, json.dumps(list(REFUSED))]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    return dict(zip(REFUSED, map(json.loads, printed.splitlines()), strict=True))


@pytest.mark.parametrize("line", REFUSED)
def test_a_refusal_needs_no_torch(results, line):
    status, output, has_torch = results[line]
    assert status != 0 and REFUSED[line] in output and not has_torch
