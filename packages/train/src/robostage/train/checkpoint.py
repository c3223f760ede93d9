"""A run's folder and its checkpoints, for reading. Importing this does not import torch.

checkpoints/<config>/<run name>/
    metrics.jsonl
    frozen.safetensors               the weights that are not trained, if there are any
    <step>/
        checkpoint.json              the config, the step, and what the run must match to be resumed
        model.safetensors            the trained weights to use: their EMA, if the run keeps one
        norm_stats.json
        episodes.json                which episodes are held out, and a checksum of each episode
        tokenizer/                   absent for the tiny model, whose tokenizer has no file
        calibration.json             the cameras, for a track config whose dataset records them
        training_state.safetensors   the optimiser and the live weights; in the newest step only
"""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from robostage.core.errors import RobostageError
from robostage.core.files import read_json, write_json
from robostage.core.fingerprints import file_fingerprint
from robostage.core.outputs import check_version
from robostage.train.configs import TrainConfig
from robostage.train.model.config import PRUNED_REMEDY, WEIGHTS_FILE

if TYPE_CHECKING:
    import torch

    from robostage.train.data import Demonstrations, Statistics
    from robostage.train.model import BaseWeights, Pi05
    from robostage.train.tokenizer import Tokenizer
    from robostage.train.tracks import CalibrationSet

__all__ = ["Checkpoint", "CheckpointError", "read_metrics", "run_folder", "saved_steps"]

FORMAT_VERSION = 2  # version 1 kept the frozen weights in every step's model.safetensors
DESCRIPTION_FILE = "checkpoint.json"
STATE_FILE = "training_state.safetensors"
STATISTICS_FILE = "norm_stats.json"
TOKENIZER_FOLDER = "tokenizer"
CALIBRATION_FILE = "calibration.json"
METRICS_FILE = "metrics.jsonl"


class CheckpointError(RobostageError):
    """A checkpoint is missing, damaged, or from a newer robostage."""


@dataclass(frozen=True)
class Checkpoint:
    """One saved step. It needs nothing outside its folder but the run's frozen weights, if there are any."""

    path: Path
    step: int
    config: TrainConfig
    identity: Mapping[str, Any]
    """The settings, and digests of the data and the base weights, that a resumed run must match."""
    run_id: str
    """The same for all steps of a run, and new when the run is overwritten."""
    prompts: tuple[str, ...]
    """The dataset's distinct task texts."""
    camera_sizes: Mapping[str, tuple[int, int]]
    """The height and width that each camera has in the dataset."""

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read a step's folder, or the newest step of a run's folder."""
        path = Path(path).expanduser().absolute()
        if steps := saved_steps(path):
            path /= str(steps[-1])
        file = path / DESCRIPTION_FILE
        if not file.is_file():
            raise CheckpointError(
                f"{path} holds no checkpoint." if path.exists() else f"The checkpoint {path} does not exist.",
                "Give checkpoints/<config>/<run name>, or one of the steps in it; `robostage train run` writes them.",
            )
        description = read_json(file)
        try:
            check_version(file, description["format_version"], FORMAT_VERSION, CheckpointError)
            return cls(
                path=path,
                step=description["step"],
                config=TrainConfig.from_dict(description["config"]),
                identity=description["identity"],
                run_id=description["run_id"],
                prompts=tuple(description["prompts"]),
                camera_sizes={name: (height, width) for name, (height, width) in description["camera_sizes"].items()},
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{file} is damaged: {error!r}.", "Restore it, or use another step.") from error

    @property
    def weights_path(self) -> Path:
        return self.path / WEIGHTS_FILE

    @property
    def norm_stats_path(self) -> Path:
        return self.path / STATISTICS_FILE

    @property
    def tokenizer_path(self) -> Path:
        return self.path / TOKENIZER_FOLDER

    @property
    def controller(self) -> str | None:
        """The range of actions that the policy was trained for: "stock" or "widened". Only seven deltas have one."""
        return self.config.controller

    @property
    def eval_speeds(self) -> tuple[float, ...]:
        return self.config.eval_speeds

    @property
    def stand_in(self) -> bool:
        """Whether this is the tiny model and not PI0.5."""
        return self.config.model.is_tiny

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise CheckpointError(f"{self.path} was deleted while it was being read.", PRUNED_REMEDY) from error

    def fingerprints(self) -> dict[str, str]:
        """Digests of the files that decide what the policy does."""
        with self._reading():
            return {
                "weights": file_fingerprint(self.weights_path),
                "statistics": file_fingerprint(self.norm_stats_path),
            }

    def statistics(self) -> "Statistics":
        from robostage.train.data import Statistics

        return Statistics.load(self.norm_stats_path)

    def tokenizer(self) -> "Tokenizer":
        from robostage.train.tokenizer import load_tokenizer

        return load_tokenizer(self.config.model, self.tokenizer_path)

    def calibrations(self) -> "CalibrationSet | None":
        """The cameras that the dataset's points were labelled with, where that is known."""
        from robostage.train.tracks import CalibrationSet

        path = self.path / CALIBRATION_FILE
        return CalibrationSet.from_json(read_json(path), path) if path.exists() else None

    def weights(self) -> "BaseWeights":
        """The weights to use, checked as far as their header goes."""
        from robostage.train.model import check_base_weights

        if not self.weights_path.is_file():
            raise CheckpointError(f"{self.weights_path} is missing.", PRUNED_REMEDY)
        with self._reading():
            weights = check_base_weights(self.config.model, self.weights_path)
        if weights.fresh:
            raise CheckpointError(
                f"{self.weights_path} lacks {', '.join(weights.fresh)}.", "Restore it, or use another step."
            )
        return weights

    def load_model(self, device: "torch.device | str" = "cpu", dtype: "torch.dtype | None" = None) -> "Pi05":
        """The model with the weights to use, in float32 unless told otherwise. LoRA's adapters are merged."""
        from robostage.train.model.weights import empty_model, fill_weights

        return fill_weights(empty_model(self.config.model).to(dtype=dtype), self.weights(), device=device).eval()


def write_description(
    folder: Path,
    step: int,
    *,
    config: TrainConfig,
    identity: Mapping[str, Any],
    run_id: str,
    demos: "Demonstrations",
    statistics: "Statistics",
    tokenizer: "Tokenizer",
    calibrations: "CalibrationSet | None",
) -> None:
    """Write all of a checkpoint but its tensors."""
    statistics.save(folder / STATISTICS_FILE)
    tokenizer.save(folder / TOKENIZER_FOLDER)
    if calibrations is not None:
        write_json(folder / CALIBRATION_FILE, calibrations.to_json())
    description = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "stand_in": config.model.is_tiny,
        "controller": config.controller,
        "weights": "live" if config.ema_decay is None else "ema",
        "run_id": run_id,
        "prompts": sorted({episode.prompt for episode in demos.episodes}),
        "camera_sizes": {name: list(map(int, demos.source.cameras[name])) for name in demos.config.cameras or ()},
        "config": config.to_dict(),
        "identity": identity,
    }
    write_json(folder / DESCRIPTION_FILE, description)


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
