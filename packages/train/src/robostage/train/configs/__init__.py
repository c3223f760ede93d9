"""What a run learns and how: settings, presets, files and flags. Importing this does not import torch."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.configs.presets import CONFIG_NAMES, register_config
    from robostage.train.configs.resolve import get_config
    from robostage.train.configs.settings import AdamW, LearningRate, Lora, TrainConfig
else:
    __getattr__, __all__ = lazy_exports(__name__)
