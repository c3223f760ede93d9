"""From a dataset to the model's batches: statistics, retiming, augmentation and the loader.

Names load on first use, so that reading a config or computing statistics never imports torch.
"""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.data.assets import ensure_statistics, require_statistics, statistics_path
    from robostage.train.data.config import DataConfig
    from robostage.train.data.demonstrations import Demonstrations
    from robostage.train.data.loader import Batch, Loader
    from robostage.train.data.statistics import Statistics
    from robostage.train.data.transforms import Transforms
else:
    __getattr__, __all__ = lazy_exports(__name__)
