"""lerobot hands a policy normalised numbers, and retiming and an arm's limits need the robot's own."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from lerobot.processor import NormalizerProcessorStep, PolicyProcessorPipeline
from lerobot.processor.converters import batch_to_transition, transition_to_batch
from lerobot.utils.constants import ACTION, OBS_STATE
from torch import Tensor

from robostage.core.errors import SettingsError


@dataclass(frozen=True, eq=False)
class Units:
    """Each of lerobot's normalisations is `scale * raw + shift`."""

    scale: np.ndarray
    shift: np.ndarray

    def raw(self, values: Tensor) -> np.ndarray:
        return ((values.detach().double().cpu().numpy() - self.shift) / self.scale).astype(np.float32)

    def normalised(self, values: np.ndarray, like: Tensor) -> Tensor:
        return torch.from_numpy(values * self.scale + self.shift).float().to(like.device)

    @classmethod
    def of_state_and_action(cls, config: Any, statistics: dict[str, Any] | None) -> tuple[Self, Self]:
        """From a dataset's statistics, or with none from the processors that were saved with the policy."""
        features = {OBS_STATE: config.input_features[OBS_STATE], ACTION: config.output_features[ACTION]}
        statistics = statistics or _saved_statistics(config)
        # lerobot rounds them to float32, and for a number that never moves, it divides that rounding by almost nothing.
        rounded = {
            key: {name: torch.as_tensor(one).float().cpu() for name, one in statistics[key].items()} for key in features
        }
        step = NormalizerProcessorStep(features, config.normalization_mapping, rounded, "cpu", torch.float64)
        probe = {
            key: torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, *one.shape)
            for key, one in features.items()
        }
        found = transition_to_batch(step(batch_to_transition(probe)))
        state, action = (cls((found[key][1] - found[key][0]).numpy(), found[key][0].numpy()) for key in features)
        return state, action


def _saved_statistics(config: Any) -> dict[str, Any]:
    if config.pretrained_path is None:
        raise SettingsError("The policy has neither a dataset nor a checkpoint.", "Give --policy.path.")
    pipeline = PolicyProcessorPipeline.from_pretrained(
        str(config.pretrained_path),
        "policy_preprocessor.json",
        revision=config.pretrained_revision,
        overrides={"device_processor": {"device": "cpu"}},
    )
    return next(step for step in pipeline.steps if isinstance(step, NormalizerProcessorStep)).stats
