"""From a dataset to the model's batches: statistics, retiming, augmentation and the loader.

Names load on first use, so that reading a config or computing statistics never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robostage.train.data.assets import ensure_statistics, require_statistics, statistics_path
    from robostage.train.data.config import DataConfig
    from robostage.train.data.demonstrations import Demonstrations
    from robostage.train.data.loader import Batch, Loader
    from robostage.train.data.statistics import Statistics
    from robostage.train.data.transforms import Transforms

__all__ = [
    "Batch",
    "DataConfig",
    "Demonstrations",
    "Loader",
    "Statistics",
    "Transforms",
    "ensure_statistics",
    "require_statistics",
    "statistics_path",
]

_MODULES = {
    "Batch": "loader",
    "DataConfig": "config",
    "Demonstrations": "demonstrations",
    "Loader": "loader",
    "Statistics": "statistics",
    "Transforms": "transforms",
    "ensure_statistics": "assets",
    "require_statistics": "assets",
    "statistics_path": "assets",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
