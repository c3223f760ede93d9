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
        training_state.safetensors   the optimiser and the live weights, perhaps in shards; in the newest step only

A folder that openpi or lerobot wrote opens as a checkpoint too.
"""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.checkpoint.files import (
        METRICS_FILE,
        STATE_FILE,
        STATISTICS_FILE,
        CheckpointError,
        read_metrics,
        run_folder,
        saved_steps,
    )
    from robostage.train.checkpoint.saved import Checkpoint
else:
    __getattr__, __all__ = lazy_exports(__name__)
