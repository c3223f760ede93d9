"""What the names of joints and cameras say, and which of two sources' names are the same."""

import re
from collections.abc import Mapping, Sequence

from robostage.core.errors import SettingsError
from robostage.core.roles import is_wrist_camera

_GRIPPER_WORDS = {"gripper", "grip", "finger", "fingers", "hand", "thumb", "pinky", "jaw", "claw"}
_JOINT_WORDS = {"shoulder", "elbow", "forearm", "wrist", "hip", "knee", "ankle", "waist", "torso", "neck", "head"}
_VELOCITY_WORDS = {"vel", "velocity", "vx", "vy", "vz"}
# In order, since the first that matches decides.
_ROLE_WORDS = {
    "delta": {"delta", "dx", "dy", "dz", "droll", "dpitch", "dyaw", *_VELOCITY_WORDS},
    "quaternion": {"quat", "quaternion", "qx", "qy", "qz", "qw"},
    "rotation_6d": {"6d"},
    "axis_angle": {"rotvec", "axisangle", "axis"},
    "euler": {"euler", "rpy", "roll", "pitch", "yaw"},
    "motion": {"x", "y", "z", "rx", "ry", "rz"},
    "gripper": _GRIPPER_WORDS,
    "flag": {"terminate", "flag", "mode", "done", "pad"},
}
# lerobot has spelt one joint as `main_elbow_flex` and as `elbow_flex.pos`.
_FILLER_WORDS = {"main", "pos", "position"}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"6d|[a-z]+|\d+", re.sub(r"gripper|left|right", r" \g<0> ", spaced))


def read_name(name: str) -> tuple[str, str]:
    """A name's side ("left", "right" or "") and role: a kind of part, or "motion" where it does not say."""
    words = set(_words(name))
    side = next((side for side in ("left", "right") if side in words), "")
    role = next((role for role, known in _ROLE_WORDS.items() if words & known), "motion")
    if role in ("euler", "axis_angle") and words & {"thumb", "finger", "pinky"}:
        role = "gripper"
    elif role in ("euler", "axis_angle") and words & {*_JOINT_WORDS, "joint"}:
        role = "motion"  # a wrist's roll is one joint, not a third of a rotation
    elif role == "axis_angle" and "axis" in words and "angle" not in words:
        role = "motion"
    return side, role


def is_telling(name: str) -> bool:
    """Whether a name says what its number is, as `elbow` and `roll` do and `motor_3` does not."""
    return not _JOINT_WORDS.union(*_ROLE_WORDS.values()).isdisjoint(_words(name))


def is_velocity(name: str) -> bool:
    return not _VELOCITY_WORDS.isdisjoint(_words(name))


def _are_joints(names: Sequence[str]) -> list[bool]:
    return [not _JOINT_WORDS.isdisjoint(_words(name)) for name in names]


def places_by_name(wanted: Sequence[str], offered: Sequence[str], what: str) -> list[int] | None:
    """The place of each `wanted` name among those `offered`, or None where the names give no reason to reorder."""
    ours, theirs = (
        [" ".join(word for word in _words(name) if word not in _FILLER_WORDS) for name in names]
        for names in (wanted, offered)
    )
    if ours and set(ours) <= set(theirs) and len(set(theirs)) == len(theirs):
        return [theirs.index(key) for key in ours]
    is_misplaced = any(key in theirs and theirs[place : place + 1] != [key] for place, key in enumerate(ours))
    # Names such as `motor_3` may stand for any joints, but `x` is no name for a shoulder.
    both_tell = all(2 * sum(map(is_telling, names)) > len(names) for names in (wanted, offered))
    if is_misplaced or (both_tell and set(ours).isdisjoint(theirs) and _are_joints(wanted) != _are_joints(offered)):
        raise SettingsError(
            f"{what} has {', '.join(offered)}, which cannot be matched by name with {', '.join(wanted)}.",
            "Give the same joints the same names.",
        )
    return None


def short_name(camera: str) -> str:
    return re.split(r"[./]", camera)[-1]


def match_cameras(
    wanted: Sequence[str], offered: Sequence[str], aliases: Mapping[str, str] | None = None
) -> tuple[str, ...] | None:
    """The `offered` camera for each `wanted` one, or None if that is not clear. `aliases` gives some of them outright.

    A camera goes to the one of its own name. Of those that are left, the only fixed one goes to the only fixed one, and
    likewise for the cameras on wrists.
    """
    by_name = {short_name(camera): camera for camera in offered}
    by_name |= {short_name(name): by_name.get(short_name(own), "") for name, own in (aliases or {}).items()}
    found = {camera: by_name.get(short_name(camera), "") for camera in wanted}
    for on_wrist in (False, True):
        lacking = [camera for camera in wanted if not found[camera] and is_wrist_camera(camera) == on_wrist]
        spare = [camera for camera in offered if camera not in found.values() and is_wrist_camera(camera) == on_wrist]
        if len(lacking) == len(spare) == 1:
            found[lacking[0]] = spare[0]
    cameras = tuple(found.values())
    return cameras if all(cameras) and len(set(cameras)) == len(wanted) else None
