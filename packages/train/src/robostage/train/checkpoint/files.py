"""The names in a run's folder, its steps and its metrics."""

import sys
from pathlib import Path

from robostage.core.errors import RobostageError
from robostage.core.files import read_json_lines

# Version 1 kept the frozen weights in every step's model.safetensors. Up to version 2, the training state was one file
# and all statistics were quantiles.
FORMAT_VERSION = 3
DESCRIPTION_FILE = "checkpoint.json"
STATE_FILE = "training_state.safetensors"
STATISTICS_FILE = "norm_stats.json"
TOKENIZER_FOLDER = "tokenizer"
CALIBRATION_FILE = "calibration.json"
EPISODES_FILE = "episodes.json"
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


def shard_file(whole: Path, index: int, count: int) -> Path:
    return whole if count == 1 else whole.with_stem(f"{whole.stem}-{index + 1:05}-of-{count:05}")


def shard_files(whole: Path) -> list[Path]:
    """The files that stand for `whole`, in order, whether or not each is still there."""
    found = next(whole.parent.glob(f"{whole.stem}-*-of-{'[0-9]' * 5}{whole.suffix}"), None)
    count = 1 if found is None else int(found.stem[-5:])
    return [shard_file(whole, index, count) for index in range(count)]


def read_metrics(run_dir: str | Path) -> list[dict[str, float]]:
    """The run's metrics in order. It is safe while the run goes on.

    Lines that a kill cut short or that have no step are left out, and so are values that are not finite numbers.
    """
    lines = read_json_lines(Path(run_dir) / METRICS_FILE, growing=True, skip_damaged=True)
    kept = ({n: v for n, v in line.items() if _is_finite_number(v)} for line in lines if isinstance(line, dict))
    return [line for line in kept if "step" in line]


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max
