"""A dataset's state as the numbers on which Ctrl-World is conditioned."""

import warnings

import numpy as np
from scipy.spatial import transform

from robostage.preprocess.layout import POSE_WIDTH
from robostage.preprocess.settings import Rotation

PANDA_GRIPPER_RANGE = (0.08, 0.0)  # metres between the fingers: open, closed


def pose_width(rotation: Rotation) -> int:
    return 7 if rotation == "quaternion" else 6


def ctrl_world_states(raw: np.ndarray, rotation: Rotation | None) -> np.ndarray:
    """Position, orientation and gripper as (T, 7). Two fingers give their gap; a narrower state is zero-filled.

    Angles pass through unwrapped: LIBERO's axis-angle norms cross pi, and wrapping would make them jump. With no
    `rotation`, the state is not a pose, and is returned whole.
    """
    if rotation is None:
        return raw
    pose, fingers = np.split(raw, [pose_width(rotation)], axis=1)
    if not fingers.shape[1]:
        return np.pad(raw, ((0, 0), (0, POSE_WIDTH - raw.shape[1])))
    gripper = fingers[:, 0] - fingers[:, 1] if fingers.shape[1] == 2 else fingers[:, 0]
    angles = _continuous_axis_angles(pose[:, 3:]) if rotation == "quaternion" else pose[:, 3:]
    return np.column_stack([pose[:, :3], angles, gripper])


def euler_xyz(rotations: transform.Rotation) -> np.ndarray:
    with warnings.catch_warnings():
        # At gimbal lock SciPy picks one of the many triples that give the rotation, which is all that is needed.
        warnings.filterwarnings("ignore", "Gimbal lock")
        return rotations.as_euler("xyz")


def droid_states(states: np.ndarray, rotation: Rotation | None, gripper_range: tuple[float, ...]) -> np.ndarray:
    """The (T, 7) `states` with Euler xyz angles, and a gripper that runs from 0 open to 1 closed."""
    angles = states[:, 3:6] if rotation == "euler" else euler_xyz(transform.Rotation.from_rotvec(states[:, 3:6]))
    opened, closed = gripper_range
    closure = np.clip((states[:, 6] - opened) / (closed - opened), 0, 1)
    return np.column_stack([states[:, :3], angles, closure])


def holds_quaternions(raw: np.ndarray) -> bool:
    """Whether the four numbers after the position have unit length at every step."""
    return raw.shape[1] > POSE_WIDTH and bool(np.allclose(np.linalg.norm(raw[:, 3:7], axis=1), 1, atol=1e-3))


def mirror_each_other(pairs: np.ndarray, tolerance: float = 0.5) -> bool:
    """Whether the two columns are about equal and opposite, as the fingers of a parallel gripper are."""
    first, second = pairs.T
    return bool(np.abs(first + second).mean() <= tolerance * np.abs(first - second).mean())


def _continuous_axis_angles(xyzw: np.ndarray) -> np.ndarray:
    # q and -q are the same rotation. In the first step, choose the sign that makes the largest component positive.
    # Unlike w > 0, that is stable for a gripper that points down. Later steps take the sign nearer the step before.
    flips = np.concatenate([[xyzw[0, np.abs(xyzw[0]).argmax()] < 0], (xyzw[1:] * xyzw[:-1]).sum(axis=1) < 0])
    xyzw = np.where(np.cumsum(flips)[:, None] % 2, -xyzw, xyzw)
    sine = np.linalg.norm(xyzw[:, :3], axis=1, keepdims=True)
    return xyzw[:, :3] / np.maximum(sine, 1e-12) * 2 * np.arctan2(sine, xyzw[:, 3:])
