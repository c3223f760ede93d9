"""Finding the position, orientation and gripper in a state by the names that its dataset gives the numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from robostage.preprocess.settings import Rotation

# Words that are ignored, since they do not say which number of the pose a name stands for.
_FILLER = re.compile(r"observation|state|robot\d*|eef?|end|effector|tcp|cartesian|pose?|position|rot|rotation|ori|arm")
_PLACEHOLDER = re.compile(r"(motor|state|dim|obs|s)?\d+")
_OTHER_ARM = re.compile(r"left|right|^[xyz]\d+$")
_POSITION = ("x", "y", "z")
# A quaternion comes first, since rx, ry and rz may be three of its four.
_ORIENTATIONS: tuple[tuple[Rotation, tuple[str, ...]], ...] = (
    *(("quaternion", tuple(stem + axis for axis in "xyzw")) for stem in ("q", "quat", "quaternion", "r")),
    ("euler", ("roll", "pitch", "yaw")),
    ("euler", ("eulerx", "eulery", "eulerz")),
    *(("axis-angle", tuple(stem + axis for axis in "xyz")) for stem in ("r", "w", "a", "rotvec", "axisangle")),
    *(("axis-angle", tuple(f"axisangle{first + axis}" for axis in range(3))) for first in (0, 1)),
)


@dataclass(frozen=True)
class NamedState:
    dims: tuple[int, ...]  # the position, the orientation, then a gripper or its two fingers, if there are any
    rotation: Rotation
    is_one_hand: bool  # False if taking only the pose might leave out a second arm, or a hand under another name


def are_informative(names: Sequence[str]) -> bool:
    """False for names such as motor_0, which say nothing about what the numbers mean."""
    return not all(_PLACEHOLDER.fullmatch("".join(_words(name))) for name in names)


def read_names(names: Sequence[str]) -> NamedState | None:
    """None unless the names give one position, one orientation, and at most two fingers. A quaternion needs one."""
    keys = [_key(name) for name in names]
    found = next(((kind, own) for kind, own in _ORIENTATIONS if all(key in keys for key in own)), None)
    fingers = [place for place, key in enumerate(keys) if "grip" in key or "finger" in key]
    if found is None or len(fingers) > 2 or any(keys.count(key) != 1 for key in (*_POSITION, *found[1])):
        return None
    # Two gripper numbers, such as gripper_width and gripper_force, need not be two fingers.
    if len({re.sub(r"\d|left|right|(?<=r)[lr]$", "", keys[place]) for place in fingers}) > 1:
        return None
    if found[0] == "quaternion" and not fingers:
        return None
    dims = (*map(keys.index, (*_POSITION, *found[1])), *fingers)
    others = [key for place, key in enumerate(keys) if place not in dims]
    return NamedState(dims, found[0], not others or (bool(fingers) and not any(map(_OTHER_ARM.search, others))))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+\d*|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _key(name: str) -> str:
    words = _words(name)
    is_turn = any(word in ("rot", "rotation", "ori") for word in words)
    key = "".join(word for word in words if not _FILLER.fullmatch(word))
    return f"r{key}" if is_turn and key in (*_POSITION, "w") else key
