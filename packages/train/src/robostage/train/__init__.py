"""Train, evaluate and serve PI0.5 at a commanded speed. Names are imported on first use."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names

if TYPE_CHECKING:
    from robostage.train.checkpoint import Checkpoint
    from robostage.train.configs import TrainConfig, get_config
    from robostage.train.policy import Policy
    from robostage.train.training.options import RunOptions
    from robostage.train.training.result import RunResult
    from robostage.train.training.run import train

__all__ = ["Checkpoint", "Policy", "RunOptions", "RunResult", "TrainConfig", "get_config", "train"]

__getattr__ = lazy_names(
    __name__,
    {
        "checkpoint": ("Checkpoint",),
        "configs": ("TrainConfig", "get_config"),
        "policy": ("Policy",),
        "training.options": ("RunOptions",),
        "training.result": ("RunResult",),
        "training.run": ("train",),
    },
)
