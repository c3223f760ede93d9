"""A resumed run reads its data as it did when it began. Importing this does not import torch."""

from dataclasses import replace
from pathlib import Path

from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.configs import TrainConfig
from robostage.train.training.options import RunOptions


def checkpoint_to_resume(run_dir: Path, overwrite: bool) -> Checkpoint | None:
    return Checkpoint.open(run_dir) if saved_steps(run_dir) and not overwrite else None


def as_recorded(config: TrainConfig, options: RunOptions) -> TrainConfig:
    """`config`, with what it leaves to be worked out from the data taken from the run's checkpoint, if it has one."""
    saved = checkpoint_to_resume(run_folder(options.project_root, config.name, options.exp_name), options.overwrite)
    return replace(config, data=config.data.resuming(saved.config.data)) if saved else config
