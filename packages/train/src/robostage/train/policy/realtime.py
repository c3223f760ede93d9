"""Real-time chunking (Black et al., arXiv 2506.07339): which steps of a new chunk are held to the old one, how firmly.

An arm moves on while a chunk is computed. The steps that pass meanwhile are held to the old chunk's, and the pull then
fades, so that the arm meets no jump where the new chunk takes over. The request's keys are lerobot's.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from robostage.core.client.request_values import DELAY, LEFT_OVER, finite_array, scalar, whole_number
from robostage.core.errors import SettingsError, choices_hint

# Each takes a straight line that falls from 1 to 0 over the steps between the delay and the end of the overlap.
_FADES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda line: line,
    "exp": lambda line: line * np.expm1(line) / (math.e - 1),
    "ones": np.ones_like,
    "zeros": np.zeros_like,
}
_MAX_GUIDANCE_WEIGHT = 10.0


@dataclass(frozen=True)
class Overlap:
    """What is left of the old chunk, on the new chunk's steps."""

    actions: np.ndarray
    """(steps, width) in the data's units. The first is the one that runs when the observation is taken."""
    delay: int
    weights: np.ndarray
    """(steps,): 1 for the steps of the delay, and then fading."""
    max_guidance_weight: float

    @classmethod
    def of(cls, request: Mapping[str, Any], horizon: int, width: int) -> Self | None:
        """The overlap that a request describes, or None if it has no old actions."""
        if request.get(LEFT_OVER) is None:
            return None
        actions = finite_array(request[LEFT_OVER], LEFT_OVER)
        if not actions.size:
            return None
        if actions.ndim != 2 or actions.shape[1] != width:
            raise SettingsError(
                f"{LEFT_OVER} has the shape {actions.shape}.", f"Send the actions not yet run, as (steps, {width})."
            )
        actions = actions[:horizon]
        delay = min(whole_number(request, DELAY, 0), len(actions))
        end = min(whole_number(request, "execution_horizon", horizon), len(actions))
        schedule = str(scalar(request.get("prefix_attention_schedule", "linear"))).lower()
        if schedule not in _FADES:
            raise SettingsError(f"prefix_attention_schedule is {schedule!r:.60}.", choices_hint(schedule, _FADES))
        strongest = finite_array(request.get("max_guidance_weight", _MAX_GUIDANCE_WEIGHT), "max_guidance_weight")
        if strongest.size != 1 or strongest.item() <= 0:
            raise SettingsError("max_guidance_weight is not one number above 0.", "Send one such as 10.")

        held = min(delay, end)
        line = np.linspace(1, 0, end - held + 2)[1:-1]
        weights = np.concatenate([np.ones(held), _FADES[schedule](line), np.zeros(len(actions) - end)])
        return cls(actions, delay, weights, strongest.item())
