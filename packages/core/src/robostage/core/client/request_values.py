"""Single values of a request, read from whatever a client wrapped them in."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.robot.description import Robot
from robostage.core.robot.matching import JointOrder
from robostage.core.robot.speeds import AUTO, Auto, Speed, as_speed, check_speed

STATE = "observation/state"
DROID_STATE = ("observation/joint_position", "observation/gripper_position")
LEFT_OVER, DELAY = "prev_chunk_left_over", "inference_delay"
SIMULATED = "simulated"  # marks a request that no real arm stands behind
GUARDED = "guarded"  # marks a request from a client that checks each state and limits each step itself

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


def request_speed(request: Mapping[str, Any]) -> Speed:
    """The speed that a request asks for, as `speed` or as a `speed_label` such as "0p75x". With neither it is 1.

    "auto" leaves the speed to the policy, up to the request's `max_speed`.
    """
    speed, most = _named_speed(request), scalar(request.get("max_speed"))
    if most is None:
        return speed
    if isinstance(most, bool) or not isinstance(most, numbers.Real):
        raise SettingsError(f"max_speed is {most!r:.60}.", "Send a number such as 2.")
    ceiling = check_speed(float(most))
    if isinstance(speed, Auto):
        return Auto(min(ceiling, speed.ceiling or ceiling))
    if speed > ceiling:
        raise SettingsError(f"The speed {speed:g} is above max_speed, which is {ceiling:g}.", "Lower the speed.")
    return speed


def _named_speed(request: Mapping[str, Any]) -> Speed:
    speed, label = scalar(request.get("speed")), scalar(request.get("speed_label"))
    if label is None and (isinstance(speed, Auto) or (isinstance(speed, str) and speed.lower().startswith(AUTO))):
        return as_speed(speed)
    if speed is not None and (isinstance(speed, bool) or not isinstance(speed, numbers.Real)):
        raise SettingsError(f"The speed {speed!r:.60} is not a number.", 'Send one such as 1.5, or "auto" alone.')
    if label is None:
        return 1.0 if speed is None else check_speed(float(speed))
    match = _SPEED_LABEL.fullmatch(label.strip().lower()) if isinstance(label, str) else None
    if match is None:
        raise SettingsError(f"The speed_label {label!r:.60} cannot be read.", "Send one such as '0p75x' or '2x'.")
    labelled = check_speed(float(match[1].replace("p", ".")))
    if speed is not None and not np.isclose(float(speed), labelled):
        raise SettingsError(f"The speed {speed} and the speed_label {label!r} disagree.", "Send only one of them.")
    return labelled


def request_max_step(request: Mapping[str, Any]) -> float | None:
    if request.get("max_step") is None:
        return None
    cap = finite_array(request["max_step"], "max_step")
    if cap.size != 1 or cap.item() <= 0:
        raise SettingsError("max_step is not one number above 0.", "Give the most that a step may move, such as 0.05.")
    return cap.item()


def joint_order(robot: Robot, request: Mapping[str, Any]) -> JointOrder:
    """A request may name its joints, as `state_names` and `action_names`."""
    names = [request.get(key) for key in ("state_names", "action_names")]
    if any(each is not None and not isinstance(each, list | tuple | np.ndarray) for each in names):
        raise SettingsError("state_names or action_names is not a list.", "Send a name for each number.")
    return JointOrder(robot, *(None if each is None else [str(scalar(name)) for name in each] for each in names))


def request_state(request: Mapping[str, Any], robot: Robot, state_column: str) -> np.ndarray | None:
    """The measured state in any client's form, as the policy orders it, or None if the request has none."""
    for keys in ((STATE,), (state_column,), ("state",), DROID_STATE):
        if all(request.get(key) is not None for key in keys):
            state = joint_order(robot, request).state(
                np.concatenate([finite_array(request[key], key).ravel() for key in keys])
            )
            if state.shape != (len(robot.state_dims),):
                raise SettingsError(f"{keys[0]} has {len(state)} numbers.", f"Send {len(robot.state_dims)} numbers.")
            return state
    return None
