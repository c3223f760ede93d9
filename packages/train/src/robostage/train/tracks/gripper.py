"""Seven points on the Panda's gripper, placed from the recorded state and projected into both cameras."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robostage.core.errors import SettingsError
from robostage.train.tracks.calibration import Calibration
from robostage.train.tracks.columns import grid_points

STATE_WIDTH = 8

# In metres from the grip point, with the fingers shut. z runs along the fingers, which slide along y, and x is
# towards the wrist camera. Each finger has its tip, the top of its pad and its knuckle, on the side that camera sees.
_FINGER = np.array([[0.008, 0.002, 0.008], [0.009, 0.002, -0.009], [0.010, 0.010, -0.024]])
_HAND = np.array([[0.015, 0, -0.035]])
_SHUT = np.concatenate([_FINGER, _FINGER * (1, -1, 1), _HAND])


def query_points(state: ArrayLike, calibration: Calibration) -> np.ndarray:
    """The 39 points at the present step, as float32 (..., 39, 2), from LIBERO's state (..., 8).

    They are the gripper in the agent view, the wrist view's grid, and the gripper in the wrist view.
    """
    state = np.array(state, dtype=np.float64)
    if state.shape[-1:] != (STATE_WIDTH,) or not np.isfinite(state).all():
        raise SettingsError(
            f"Gripper points need a state of {STATE_WIDTH} finite numbers, and this has the shape {state.shape}"
            f"{'' if np.isfinite(state).all() else ' and is not finite'}.",
            "Give the hand's position (3), its axis-angle (3) and the two finger joints.",
        )
    rows = state.reshape(-1, STATE_WIDTH)
    on_hand = np.tile(_SHUT, (len(rows), 1, 1))
    # robosuite gives the second finger's travel as a negative number, and a real Panda as a positive one.
    on_hand[:, :3, 1] += np.abs(rows[:, 6:7])
    on_hand[:, 3:6, 1] -= np.abs(rows[:, 7:8])
    in_world = on_hand @ Rotation.from_rotvec(rows[:, 3:6]).as_matrix().transpose(0, 2, 1) + rows[:, None, :3]
    grid = np.tile(grid_points(), (len(rows), 1, 1))
    parts = [calibration.agent.project(in_world), grid, calibration.wrist.project(on_hand)]
    return np.concatenate(parts, axis=1, dtype=np.float32).reshape(*state.shape[:-1], -1, 2)
