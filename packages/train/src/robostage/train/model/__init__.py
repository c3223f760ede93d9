"""Our PI0.5. Names are imported on first use, so that reading a config does not load torch."""

import importlib
from typing import TYPE_CHECKING, Any

from robostage.train.model.config import Pi05Config, VisionConfig

if TYPE_CHECKING:
    from robostage.train.model.inputs import Chunks, FlowNoise, Losses, Observation, Targets, pad_tokens
    from robostage.train.model.pi05 import Pi05
    from robostage.train.model.weights import BaseWeights, WeightsError, build_model, check_base_weights

__all__ = [
    "BaseWeights",
    "Chunks",
    "FlowNoise",
    "Losses",
    "Observation",
    "Pi05",
    "Pi05Config",
    "Targets",
    "VisionConfig",
    "WeightsError",
    "build_model",
    "check_base_weights",
    "pad_tokens",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for part in ("inputs", "pi05", "weights"):
            module = importlib.import_module(f"{__name__}.{part}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
