"""Which speeds a policy can be told."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from robostage.core.errors import SettingsError
from robostage.core.progress import say

SLOWEST, FASTEST = 0.05, 20.0
LONGEST_LAG = 20  # steps
# Between trained speeds, 0.6 came out within 5% beside 0.5 and 0.75, and 1.4 was 20% off between 1 and 2.
_FAR_RATIO = 1.21


def check_speed(speed: float) -> float:
    """`speed` as a float, or a `SettingsError` if no demonstration can be retimed to it."""
    if not SLOWEST <= speed <= FASTEST:
        raise SettingsError(
            f"A speed of {speed} is not possible.",
            f"A speed is a positive multiple of the demonstrations' own, from {SLOWEST:g} to {FASTEST:g}.",
        )
    return float(speed)


def spell_speeds(speeds: Sequence[float], is_range: bool) -> str:
    return f"{min(speeds):g} to {max(speeds):g}" if is_range else " ".join(f"{speed:g}" for speed in speeds)


def far_speed_warning(speed: float, trained: Sequence[float], is_range: bool) -> str | None:
    """Why a policy may miss `speed`, if that is far from every one of the `trained` speeds, or outside their range."""
    is_within = min(trained) <= speed <= max(trained)
    if is_within and (is_range or min(abs(math.log(speed / each)) for each in trained) <= math.log(_FAR_RATIO)):
        return None
    return (
        f"{speed:g}x is {'far from all' if is_within else 'outside'} the speeds that the policy was trained at "
        f"({spell_speeds(trained, is_range)}), so it may move at another. --data.speed-range trains all between two."
    )


class SpeedCheck:
    """Refuses a speed that the policy with this metadata would ignore.

    One that it never saw is refused for an arm, and gets one warning in a simulator.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._warned = metadata, False

    def __call__(self, speed: float, *, drives_an_arm: bool = False) -> None:
        check_speed(speed)
        if self._metadata["speed_integration"] == "none" and speed != 1:
            raise SettingsError(
                f"This policy cannot be told a speed, so it would ignore {speed:g}x.",
                "Leave the speed out, or use a checkpoint trained with --data.speed-integration.",
            )
        warning = far_speed_warning(speed, self._metadata["speeds"], self._metadata.get("speed_range") is not None)
        if warning and drives_an_arm and self._metadata["speed_integration"] != "none":
            raise SettingsError(warning, "Choose a speed that it was trained at.")
        if warning and not self._warned:
            self._warned = True
            say(f"Warning: {warning}")
