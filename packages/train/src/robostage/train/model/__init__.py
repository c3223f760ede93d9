"""Our PI0.5. Names are imported on first use, so that reading a config does not load torch."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.train.model.config import Pi05Config, VisionConfig

if TYPE_CHECKING:
    from robostage.train.model.inputs import Chunks, FlowNoise, Losses, Observation, Targets, pad_tokens
    from robostage.train.model.pi05 import Pi05
    from robostage.train.model.weight_files import WeightsError
    from robostage.train.model.weights import BaseWeights, build_model, check_base_weights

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

__getattr__ = lazy_names(
    __name__,
    {
        "inputs": ("Chunks", "FlowNoise", "Losses", "Observation", "Targets", "pad_tokens"),
        "pi05": ("Pi05",),
        "weight_files": ("WeightsError",),
        "weights": ("BaseWeights", "build_model", "check_base_weights"),
    },
)
