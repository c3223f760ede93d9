"""A resumed run reads its data as it did when it began. Importing this does not import torch."""

from dataclasses import replace

from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.configs import TrainConfig
from robostage.train.training.options import RunOptions


def as_recorded(config: TrainConfig, options: RunOptions) -> TrainConfig:
    """`config`, with what it leaves to be worked out from the data taken from the run's checkpoint, if it has one."""
    run_dir = run_folder(options.project_root, config.name, options.exp_name)
    if options.overwrite or not saved_steps(run_dir):
        return config
    return replace(config, data=config.data.resuming(Checkpoint.open(run_dir).config.data))
