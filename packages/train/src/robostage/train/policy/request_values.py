"""Single values of a request, read from whatever a client wrapped them in."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.train.data.config import far_speed_warning
from robostage.train.retime.settings import check_speed

_SPEED_LABEL = re.compile(r"(\d{1,6}(?:[p.]\d{1,12})?)x?")


def scalar(value: Any) -> Any:
    """Clients wrap single values in arrays, and some send text as bytes."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def whole_number(request: Mapping[str, Any], key: str, default: int) -> int:
    value = scalar(request.get(key))
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
        raise SettingsError(f"{key} is {value!r:.60}.", "Send a whole number, 0 or more.")
    return int(value)


def finite_array(value: Any, key: str) -> np.ndarray:
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise SettingsError(f"{key} is not an array of numbers.", "Send a numpy array.") from None
    if not np.isfinite(array).all():
        raise SettingsError(f"{key} has NaN or infinite values.", "Send finite numbers.")
    return array


def request_speed(request: Mapping[str, Any]) -> float:
    """The speed that a request asks for, as `speed` or as a `speed_label` such as "0p75x". With neither it is 1."""
    speed, label = scalar(request.get("speed")), scalar(request.get("speed_label"))
    if speed is not None and (isinstance(speed, bool) or not isinstance(speed, numbers.Real)):
        raise SettingsError(f"The speed {speed!r:.60} is not a number.", "Send one such as 1.5.")
    if label is None:
        return 1.0 if speed is None else check_speed(float(speed))
    match = _SPEED_LABEL.fullmatch(label.strip().lower()) if isinstance(label, str) else None
    if match is None:
        raise SettingsError(f"The speed_label {label!r:.60} cannot be read.", "Send one such as '0p75x' or '2x'.")
    labelled = check_speed(float(match[1].replace("p", ".")))
    if speed is not None and not np.isclose(float(speed), labelled):
        raise SettingsError(f"The speed {speed} and the speed_label {label!r} disagree.", "Send only one of them.")
    return labelled


class SpeedCheck:
    """Refuses a speed that the policy with this metadata would ignore, and warns once of one that it never saw."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._warned = metadata, False

    def __call__(self, speed: float) -> None:
        check_speed(speed)
        if self._metadata["speed_integration"] == "none" and speed != 1:
            raise SettingsError(
                f"This policy cannot be told a speed, so it would ignore {speed:g}x.",
                "Leave the speed out, or use a checkpoint trained with --data.speed-integration.",
            )
        is_range = self._metadata.get("speed_range") is not None
        if not self._warned and (warning := far_speed_warning(speed, self._metadata["speeds"], is_range)):
            self._warned = True
            say(f"Warning: {warning}")
