"""robosuite's OSC_POSE controller and Panda gripper at their default gains, with the inner loop compiled.

robosuite solves the whole physics three times for each 2 ms step and spends longer still in Python. Splitting
MuJoCo's step around the control law gives the same torques from one solve. The law is Khatib's operational-space
control, with position and orientation uncoupled and a posture spring in the null space.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from robostage.sim.runtime import mujoco
from robostage.sim.tasks import CONTROL_HZ

METRES_PER_UNIT = 0.05
RADIANS_PER_UNIT = 0.5
ARM = slice(0, 7)  # the robot comes first in qpos, qvel and ctrl
FINGERS = slice(7, 9)
GRIP_SITE = "gripper0_grip_site"

_STIFFNESS = 150.0
_POSTURE_STIFFNESS = 10.0
_FINGER_TRAVEL = 0.04
_OPENING_PER_SUBSTEP = 0.01  # of a range from -1 to 1


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, error_model="numpy")(function)
    except RuntimeError:  # there is nowhere to write the cache, as in a read-only container
        return numba.njit(error_model="numpy")(function)


@_compiled
def _solve(matrix: np.ndarray, vector: np.ndarray, first: int, end: int) -> None:
    """Solve, in place, the positive definite system in rows and columns `first:end`. LAPACK is slower at this size."""
    work = matrix.copy()
    for i in range(first, end):
        work[i, i] = max(work[i, i], 1e-12)  # the matrix is singular when the arm is outstretched
        for j in range(i + 1, end):
            factor = work[j, i] / work[i, i]
            vector[j] -= factor * vector[i]
            for k in range(i + 1, end):
                work[j, k] -= factor * work[i, k]
    for i in range(end - 1, first - 1, -1):
        for j in range(i + 1, end):
            vector[i] -= work[i, j] * vector[j]
        vector[i] /= work[i, i]


@_compiled
def _arm_torques(
    goal_position: np.ndarray,
    goal_rotation: np.ndarray,
    posture: np.ndarray,
    position: np.ndarray,
    rotation: np.ndarray,
    jacobian: np.ndarray,
    mass: np.ndarray,
    qpos: np.ndarray,
    qvel: np.ndarray,
    bias: np.ndarray,
    torques: np.ndarray,
) -> None:
    """Write the arm's seven joint torques into `torques`."""
    inverse_inertia = np.zeros((6, 6))  # J M^-1 J^T
    column = np.empty(7)
    for i in range(6):
        for k in range(7):
            column[k] = jacobian[i, k]
        _solve(mass, column, 0, 7)
        for j in range(6):
            for k in range(7):
                inverse_inertia[j, i] += jacobian[j, k] * column[k]

    wrench = np.zeros(6)
    for i in range(3):
        wrench[i] = _STIFFNESS * (goal_position[i] - position[i])
        j, k = (i + 1) % 3, (i + 2) % 3
        for axis in range(3):
            turn = rotation[j, axis] * goal_rotation[k, axis] - rotation[k, axis] * goal_rotation[j, axis]
            wrench[3 + i] += 0.5 * _STIFFNESS * turn

    spring = np.empty(7)
    spring_at_hand = np.zeros(6)
    for k in range(7):
        spring[k] = _POSTURE_STIFFNESS * (posture[k] - qpos[k]) - 2 * _POSTURE_STIFFNESS**0.5 * qvel[k]
        for i in range(6):
            wrench[i] -= 2 * _STIFFNESS**0.5 * jacobian[i, k] * qvel[k]
            spring_at_hand[i] += jacobian[i, k] * spring[k]
    _solve(inverse_inertia, wrench, 0, 3)
    _solve(inverse_inertia, wrench, 3, 6)
    _solve(inverse_inertia, spring_at_hand, 0, 6)

    for k in range(7):
        torques[k] = bias[k]
        for j in range(7):
            torques[k] += mass[k, j] * spring[j]
        for i in range(6):
            torques[k] += jacobian[i, k] * (wrench[i] - spring_at_hand[i])


class Controller:
    """Drives the Panda in `data`. Between calls, positions, contacts and velocities in `data` are up to date."""

    def __init__(self, model: Any, data: Any, limit: float) -> None:
        self._model, self._data, self._limit = model, data, limit
        self._substeps = round(1 / (CONTROL_HZ * model.opt.timestep))
        self._site = model.site(GRIP_SITE).id
        self._position, self._rotation = data.site_xpos[self._site], data.site_xmat[self._site].reshape(3, 3)
        self._jacobian, self._mass = np.zeros((6, model.nv)), np.zeros((model.nv, model.nv))
        self._goal_position, self._goal_rotation, self._posture = np.zeros(3), np.eye(3), np.zeros(7)
        self._opening = 0.0
        self._stale_torques: np.ndarray | None = None

    def hold(self, opening: float, *, stale: bool = False) -> None:
        """Take the present pose as the one to keep. `opening` is the fingers' set point, from -1 (shut) to 1.

        With `stale`, the next action, which must be no motion, aims at this pose even if the arm is put elsewhere
        first. This imitates robosuite's controller, which reads the arm again only after its first substep.
        """
        self._stale_torques = None
        if stale:
            mujoco.mj_step1(self._model, self._data)
            self._goal_position[:], self._stale_torques = self._position, self._data.qfrc_bias[ARM].copy()
        self._goal_rotation[:] = self._rotation
        self._posture[:] = self._data.qpos[ARM]
        self._opening = opening

    def run(self, action: np.ndarray) -> None:
        """Advance one control period."""
        if self._stale_torques is None:
            self._set_goal(np.clip(action[:6], -self._limit, self._limit))
        model, data, site, mass = self._model, self._data, self._site, self._mass
        linear, angular, ctrl, sparse_mass = self._jacobian[:3], self._jacobian[3:], data.ctrl, data.qM
        goal = (self._goal_position, self._goal_rotation, self._posture)
        arguments = (*goal, self._position, self._rotation, self._jacobian, mass, data.qpos, data.qvel, data.qfrc_bias)
        change = -_OPENING_PER_SUBSTEP * float(np.sign(action[6]))
        for _ in range(self._substeps):
            mujoco.mj_jacSite(model, data, linear, angular, site)
            mujoco.mj_fullM(model, mass, sparse_mass)
            _arm_torques(*arguments, ctrl)  # MuJoCo clamps them to the motors' range
            if self._stale_torques is not None:
                ctrl[ARM], self._stale_torques = self._stale_torques, None
            self._opening = min(1.0, max(-1.0, self._opening + change))
            ctrl[7] = finger = _FINGER_TRAVEL * (self._opening + 1) / 2
            ctrl[8] = -finger
            mujoco.mj_step2(model, data)
            mujoco.mj_step1(model, data)

    def _set_goal(self, motion: np.ndarray) -> None:
        self._goal_position[:] = self._position + METRES_PER_UNIT * motion[:3]
        angle = float(np.linalg.norm(motion[3:]))
        # As in robosuite, a rotation of zero keeps the last goal, and any other is relative to the present pose.
        if angle > 0:
            quaternion, turn = np.empty(4), np.empty(9)
            mujoco.mju_axisAngle2Quat(quaternion, motion[3:] / angle, RADIANS_PER_UNIT * angle)
            mujoco.mju_quat2Mat(turn, quaternion)
            self._goal_rotation[:] = turn.reshape(3, 3) @ self._rotation
