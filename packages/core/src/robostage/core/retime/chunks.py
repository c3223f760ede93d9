"""A speed for a policy that was trained at 1x alone: each chunk is retimed as it comes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from robostage.core.client.request_values import DELAY, LEFT_OVER, finite_array, whole_number
from robostage.core.errors import SettingsError
from robostage.core.retime.retimer import Retimer
from robostage.core.retime.settings import RetimeSettings
from robostage.core.robot.speeds import Auto, Speed, spell_speed

RESAMPLED_SPEEDS = (0.25, 4.0)
_WHOLE = 0.75  # of the last step must lie within the chunk
_STEPS_BEYOND = 100


class ChunkResampler:
    def __init__(self, settings: RetimeSettings) -> None:
        # A chunk is too short to make up for a dwell, and a policy's actions are commands, whatever the data's were.
        self._settings = replace(settings, scheme="anchored", catch_up=0, tracking_lag=max(settings.tracking_lag, 1))

    def __call__(self, chunk: np.ndarray, speed: Speed, before: np.ndarray | None = None) -> np.ndarray:
        """`chunk` at `speed`, with no more steps than it had. `before` is the action that ran last."""
        if (speed := check_resampled_speed(speed)) == 1:
            return chunk
        # The retimer fits whole steps between the ends of a path, which over a bare chunk would change the speed.
        beyond = chunk[-1:].repeat(math.ceil(_STEPS_BEYOND * speed), axis=0)
        path = np.concatenate([chunk[:1] if before is None else before[None], chunk, beyond], dtype=chunk.dtype)
        retimed = Retimer(path, self._settings).chunk(1, speed, len(chunk))
        planned = (1 + len(chunk) - retimed.times[:-1]) / np.diff(retimed.times)
        return retimed.actions[: max(int((planned > _WHOLE).sum()), 1)]

    def at_1x(self, request: Mapping[str, Any], speed: Speed) -> dict[str, Any]:
        """`request` as the policy must get it: at 1x, with what is left of the old chunk on the policy's own steps."""
        speed, told = check_resampled_speed(speed), {**request, "speed": 1.0, "speed_label": None, "max_speed": None}
        left_over = None if request.get(LEFT_OVER) is None else finite_array(request[LEFT_OVER], LEFT_OVER)
        if speed != 1 and left_over is not None and left_over.ndim == 2 and len(left_over):
            plain = replace(self._settings, gripper_dwell=0, action_limit=None, tracking_lag=1)
            told[LEFT_OVER] = Retimer(left_over, plain).episode(1 / speed).actions
            for key in (key for key in (DELAY, "execution_horizon") if request.get(key) is not None):
                told[key] = math.ceil(speed * whole_number(request, key, 0))
        return {key: value for key, value in told.items() if value is not None}


def check_resampled_speed(speed: Speed) -> float:
    if isinstance(speed, Auto) or not RESAMPLED_SPEEDS[0] <= speed <= RESAMPLED_SPEEDS[1]:
        raise SettingsError(
            f"Chunks cannot be resampled to {spell_speed(speed)}.",
            "Give a speed from {:g} to {:g}.".format(*RESAMPLED_SPEEDS),
        )
    return speed


def resampled_metadata() -> dict[str, Any]:
    """What a policy whose chunks are resampled tells its clients of its speeds."""
    return {
        "speed_integration": "resampled",
        "speeds": list(RESAMPLED_SPEEDS),
        "speed_range": list(RESAMPLED_SPEEDS),
        "max_speed": None,
    }
