"""Which speeds a policy can be told."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robostage.core.errors import SettingsError
from robostage.core.progress import say

SLOWEST, FASTEST = 0.05, 20.0
AUTO = "auto"
USUAL_CEILING = 4.0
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


@dataclass(frozen=True)
class Auto:
    """The policy chooses its own speed, up to `ceiling`. With none, that is the highest that it was trained under."""

    ceiling: float | None = None

    def __post_init__(self) -> None:
        if self.ceiling is not None:
            if not 1 <= self.ceiling <= FASTEST:
                raise SettingsError(f"The ceiling of auto is {self.ceiling}.", f"It must be from 1 to {FASTEST:g}.")
            object.__setattr__(self, "ceiling", float(self.ceiling))

    def __str__(self) -> str:
        return AUTO if self.ceiling is None else f"{AUTO}:{self.ceiling:.12g}"


type Speed = Auto | float


def as_speed(value: Any) -> Speed:
    """A speed from a number, from text such as "1.5", "auto" or "auto:3", or from its stored form."""
    if isinstance(value, Auto):
        return value
    try:
        if isinstance(value, Mapping):
            return Auto(**value)
        word, colon, ceiling = str(value).strip().lower().partition(":")
        return Auto(float(ceiling) if colon else None) if word == AUTO else check_speed(float(value))
    except SettingsError:
        raise
    except (TypeError, ValueError):
        raise SettingsError(
            f"The speed {value!r:.60} is not a number.", "Give one such as 1.5, or auto, or auto:3 for up to 3x."
        ) from None


def top_speed(speed: Speed) -> float:
    """The fastest that a policy may go when it is told `speed`, whose ceiling has been settled."""
    if not isinstance(speed, Auto):
        return speed
    assert speed.ceiling is not None
    return speed.ceiling


def draw_speed(share: float, constant: Callable[[float], float], ceiling: float | None) -> Speed:
    """The speed of a sample that drew `share`, from 0 up to 1. `constant` gives it where that is a number.

    Where auto is learnt, half of the samples have it, and half of those its top `ceiling`.
    """
    if ceiling is None:
        return constant(share)
    return Auto(min(round(ceiling ** (4 * share), 2), ceiling)) if share < 0.5 else constant(2 * share - 1)


def stored_speed(speed: Speed) -> float | str:
    """As a request, a reply or a table holds it."""
    return str(speed) if isinstance(speed, Auto) else speed


def speed_order(speed: Speed) -> tuple[bool, float]:
    """A key that sorts constant speeds first."""
    return (True, speed.ceiling or math.inf) if isinstance(speed, Auto) else (False, speed)


def spell_speed(speed: Speed) -> str:
    if not isinstance(speed, Auto):
        return f"{speed:g}x"
    return AUTO if speed.ceiling is None else f"{AUTO} up to {speed.ceiling:g}x"


def speed_prompt(task: str, speed: Speed) -> str:
    """The prompt of `text` conditioning."""
    return f"Perform the task at {'up to ' if isinstance(speed, Auto) else ''}{top_speed(speed):g}x speed. {task}"


def settled(speed: Speed, trained_ceiling: float | None) -> Speed:
    """`speed` with its ceiling, or an error if the policy has not learnt to choose its speed that far."""
    if not isinstance(speed, Auto):
        return speed
    if trained_ceiling is None:
        raise SettingsError(
            "This policy has not learnt to choose its own speed.",
            "Give a number, or train with `auto` among --data.online-sliding-speeds.",
        )
    if (speed.ceiling or 0) > trained_ceiling:
        raise SettingsError(
            f"This policy has learnt to choose its speed up to {trained_ceiling:g}x, and not {speed.ceiling:g}x.",
            "Lower the ceiling, or train with a higher --data.max-speed.",
        )
    return Auto(speed.ceiling or trained_ceiling)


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

    def __call__(self, speed: Speed, *, drives_an_arm: bool = False) -> Speed:
        """Return `speed`, with its ceiling if it is automatic."""
        if isinstance(speed, Auto):
            return settled(speed, self._metadata.get("max_speed"))
        check_speed(speed)
        if self._metadata["speed_integration"] == "none" and speed != 1:
            raise SettingsError(
                f"This policy cannot be told a speed, so it would ignore {speed:g}x.",
                "Leave the speed out, resample its chunks (--resample-chunks), or train with --data.speed-integration.",
            )
        warning = far_speed_warning(speed, self._metadata["speeds"], self._metadata.get("speed_range") is not None)
        if warning and drives_an_arm and self._metadata["speed_integration"] != "none":
            raise SettingsError(warning, "Choose a speed that it was trained at.")
        if warning and not self._warned:
            self._warned = True
            say(f"Warning: {warning}")
        return speed
