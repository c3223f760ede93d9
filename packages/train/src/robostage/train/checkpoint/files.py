"""The names in a run's folder, its steps and its metrics."""

import json
import sys
from pathlib import Path

from robostage.core.errors import RobostageError

# Version 1 kept the frozen weights in every step's model.safetensors. Up to version 2, the training state was one file
# and all statistics were quantiles.
FORMAT_VERSION = 3
DESCRIPTION_FILE = "checkpoint.json"
STATE_FILE = "training_state.safetensors"
STATISTICS_FILE = "norm_stats.json"
TOKENIZER_FOLDER = "tokenizer"
CALIBRATION_FILE = "calibration.json"
NOTES_FILE = "robostage.json"
METRICS_FILE = "metrics.jsonl"


class CheckpointError(RobostageError):
    """A checkpoint is missing, damaged, or from a newer robostage."""


def run_folder(project_root: str | Path, config_name: str, exp_name: str) -> Path:
    return Path(project_root) / "checkpoints" / config_name / exp_name


def saved_steps(run_dir: str | Path) -> list[int]:
    """The steps that a run has on disk, oldest first."""
    names = (file.parent.name for file in Path(run_dir).glob(f"*/{DESCRIPTION_FILE}"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_metrics(run_dir: str | Path) -> list[dict[str, float]]:
    """The run's metrics in order. It is safe while the run goes on.

    Lines that a kill cut short or that have no step are left out, and so are values that are not finite numbers.
    """
    path = Path(run_dir) / METRICS_FILE
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = {name: value for name, value in json.loads(text).items() if _is_finite_number(value)}
        except (ValueError, AttributeError):
            continue
        if "step" in line:
            lines.append(line)
    return lines


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max
