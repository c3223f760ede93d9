"""DROID's poses: the flange of a Franka Panda in its base frame, as a position and Euler xyz angles."""

import numpy as np
from scipy.spatial.transform import Rotation

from robostage.preprocess.reading.states import euler_xyz

# Franka's Denavit-Hartenberg parameters, in Craig's convention: a, d and alpha for each joint.
_LINKS = (
    (0, 0.333, 0),
    (0, 0, -np.pi / 2),
    (0, 0.316, np.pi / 2),
    (0.0825, 0, np.pi / 2),
    (-0.0825, 0.384, -np.pi / 2),
    (0, 0, np.pi / 2),
    (0.088, 0, np.pi / 2),
)
_FLANGE = 0.107  # metres along the last joint's axis
# The error that is allowed for the sensors' lag: a fixed part in metres, and a share of how far the hand travels.
_SLACK, _SLACK_SHARE = 0.003, 0.1


def _flange(joints: np.ndarray) -> tuple[np.ndarray, Rotation]:
    position, rotation = np.zeros((len(joints), 3)), Rotation.identity(len(joints))
    for (a, d, alpha), angle in zip(_LINKS, joints.T, strict=True):
        rotation = rotation * Rotation.from_rotvec([alpha, 0, 0])
        position += rotation.apply([a, 0, d])
        rotation = rotation * Rotation.from_rotvec(np.outer(angle, [0, 0, 1]))
    return position + rotation.apply([0, 0, _FLANGE]), rotation


def with_flange_poses(states: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """The (T, 7) `states` with the poses of the (T, 7) `joints`, which hold wherever a scene puts the base."""
    position, rotation = _flange(joints)
    return np.column_stack([position, euler_xyz(rotation), states[:, 6]])


def moves_like_a_panda(states: np.ndarray, joints: np.ndarray) -> bool:
    """Whether the positions in `states` are those of a tool on a Panda's flange, with its base moved but not turned.

    Other arms have seven joints too, and a Panda's kinematics would turn theirs into plausible, wrong poses.
    """
    position, rotation = _flange(joints)

    def centred(points: np.ndarray) -> np.ndarray:
        return (points - points.mean(axis=0)).ravel()  # centring removes the base's unknown position

    offset, axis = centred(states[:, :3] - position), centred(rotation.apply([0, 0, 1]))
    tool = np.linalg.lstsq(axis[:, None], offset)[0]
    travel, error = np.linalg.norm([centred(states[:, :3]), offset - tool * axis], axis=1) / np.sqrt(len(states))
    return bool(error <= _SLACK + _SLACK_SHARE * travel)
