"""Train, evaluate and serve PI0.5 at a commanded speed. Names are imported on first use."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.checkpoint.saved import Checkpoint
    from robostage.train.configs.options import RunOptions
    from robostage.train.configs.resolve import get_config
    from robostage.train.configs.settings import TrainConfig
    from robostage.train.policy.local import Policy
    from robostage.train.training.result import RunResult
    from robostage.train.training.run import train
else:
    __getattr__, __all__ = lazy_exports(__name__)
