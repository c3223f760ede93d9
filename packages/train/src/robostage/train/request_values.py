"""Single values of a request, read from whatever a client wrapped them in."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from robostage.core.errors import SettingsError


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
        raise SettingsError(f"{key} is {value!r:.60}.", "Send a whole number of steps, 0 or more.")
    return int(value)


def finite_array(value: Any, key: str) -> np.ndarray:
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise SettingsError(f"{key} is not an array of numbers.", "Send a numpy array.") from None
    if not np.isfinite(array).all():
        raise SettingsError(f"{key} has NaN or infinite values.", "Send finite numbers.")
    return array
