"""Train, evaluate and serve PI0.5 at a commanded speed. Names are imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robostage.train.checkpoint import Checkpoint
    from robostage.train.configs import TrainConfig, get_config
    from robostage.train.policy import Policy
    from robostage.train.training.options import RunOptions
    from robostage.train.training.result import RunResult
    from robostage.train.training.run import train

__all__ = ["Checkpoint", "Policy", "RunOptions", "RunResult", "TrainConfig", "get_config", "train"]

_MODULES = {
    "Checkpoint": "checkpoint",
    "Policy": "policy",
    "RunOptions": "training.options",
    "RunResult": "training.result",
    "TrainConfig": "configs",
    "get_config": "configs",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
