"""The interface of a model, and our PI0.5. Names are imported on first use, so reading a config does not load torch."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.model.base import Model
    from robostage.train.model.config import ModelConfig
    from robostage.train.model.flow import integrate
    from robostage.train.model.inputs import Chunks, FlowNoise, Guidance, Losses, Observation, Targets, pad_tokens
    from robostage.train.model.pi05.config import Pi05Config, VisionConfig
    from robostage.train.model.pi05.model import Pi05
    from robostage.train.model.weight_files import WeightsError
    from robostage.train.model.weights import BaseWeights, build_model, check_base_weights
else:
    __getattr__, __all__ = lazy_exports(__name__)
