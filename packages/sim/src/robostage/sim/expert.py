"""A scripted policy for our tasks, with optional noise, grasp errors and failures.

Within a stage its action is a smooth function of the hand's and the objects' poses, which cameras show, so a policy
can learn it. It slows before each gripper switch as a person does, holds still for 8 steps after it, and goes on for
about 15 steps past success. In `insert` it carries and inserts the cube at one steady pace, so its own speed does not
show where the task needs care.
"""

from enum import Enum, auto

import numpy as np
from scipy.spatial.transform import Rotation

from robostage.sim.envs.insert import SEATED
from robostage.sim.envs.lift import LIFT_HEIGHT
from robostage.sim.envs.tabletop_model import CUBE_HALF, TABLE_HEIGHT

_PEAK = 0.9375  # the largest action in LIBERO's data; here it bounds the whole translation
_PEAK_TURN = 0.2
_GAIN = 7.5  # action units a metre
_TURN_GAIN = 0.8  # action units a radian
_ACCELERATION = 0.15  # action units a step
_FINGER_STEPS = 8  # how long the fingers take to close or open
_NOISE_MEMORY = 0.8  # the correlation between one step's noise and the next
_CARRY_HEIGHT = 0.09
_STEADY_PACE = 0.45  # action units
_RESTING = TABLE_HEIGHT + CUBE_HALF
_DOWN = Rotation.from_rotvec([np.pi, 0, 0])


class _Stage(Enum):
    REACH = auto()
    GRIP = auto()
    CARRY = auto()
    RELEASE = auto()
    RETREAT = auto()
    DONE = auto()


class Expert:
    """Call `act` until `done`. `mistake` is None, `miss`, `stall` or `drop`; `pace` scales the top speed.

    The grasp is off by `twist` radians of yaw and `off_centre` metres in x and y. `intended_action` is the last action
    with those errors corrected and without the noise. With `holds`, it starts with the cube in its fingers.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        *,
        noise: float = 0.0,
        pace: float = 1.0,
        twist: float = 0.0,
        off_centre: tuple[float, float] = (0.0, 0.0),
        mistake: str | None = None,
        inserts: bool = False,
        holds: bool = False,
    ) -> None:
        self._inserts = inserts
        self._rng, self._noise, self._pace, self._mistake = rng, noise, pace, mistake
        self._twist, self._off_centre = twist, np.array([*off_centre, 0])
        self._stage, self._steps_in_stage = _Stage.CARRY if holds else _Stage.REACH, 0
        self._motion, self._tremor = np.zeros(6), np.zeros(6)
        self.intended_action: np.ndarray = np.zeros(7, np.float32)
        self._yaw = 0.0
        self._dropped, self._closed = False, holds
        self._stalled_steps = 0
        self._tolerance = 0.006 + 0.025 * noise  # metres; with noise, a tighter one would never be met
        self._mistake_time = rng.uniform()  # 0 is as early as the mistake can come, and 1 as late
        self._stall_length = int(rng.integers(35, 60))
        # A miss aims to one side along x, where the open fingers pass the cube without touching it.
        self._aim = np.array([rng.choice([-1, 1]) * rng.uniform(0.055, 0.08) if mistake == "miss" else 0, 0, 0])

    @property
    def done(self) -> bool:
        return self._stage is _Stage.DONE or self._stalled_steps >= self._stall_length

    def act(self, state: np.ndarray, object_poses: np.ndarray, progress: float) -> np.ndarray:
        """The next action, from the environment's `state()`, `object_poses()` and `reward()`."""
        hand, cube, tray = state[:3], object_poses[:7], object_poses[7:10] if object_poses[7:].any() else None
        if self._stalled_steps or (self._mistake == "stall" and progress > 0.2 + 0.5 * self._mistake_time):
            self._stalled_steps += 1
            offset = np.zeros(3)
        else:
            self._steps_in_stage += 1
            offset = self._offset(hand, cube, tray)
            if self._inserts and self._stage is not _Stage.REACH:
                # A clumsy grip leaves the cube turned in the fingers, and it is the cube that must fit.
                hand_yaw = (Rotation.from_rotvec(state[3:6]) * _DOWN.inv()).as_rotvec()[2]
                self._yaw = hand_yaw - (_yaw_of(cube) if self._stage is _Stage.CARRY else 0)
            self._dropped |= self._mistake == "drop" and self._is_time_to_drop(cube, tray)

        turn = (Rotation.from_rotvec([0, 0, self._yaw]) * _DOWN * Rotation.from_rotvec(state[3:6]).inv()).as_rotvec()
        wanted = np.concatenate([_limit(_GAIN * offset, _PEAK * self._pace), _limit(_TURN_GAIN * turn, _PEAK_TURN)])
        self._motion += _limit(wanted - self._motion, _ACCELERATION)
        shake = self._noise * np.sqrt(1 - _NOISE_MEMORY**2) * self._rng.standard_normal(6)
        self._tremor = _NOISE_MEMORY * self._tremor + shake * (1, 1, 1, 0.1, 0.1, 0.1)
        # The noise shrinks as the hand slows down, or it could never grip.
        noise_scale = 0.25 + 0.75 * np.abs(self._motion[:3]).max() / _PEAK
        gripper = 1 if self._closed and not self._dropped else -1
        self.intended_action = np.append(self._motion + self._correction(), gripper).astype(np.float32)
        return np.append((self._motion + noise_scale * self._tremor).clip(-1, 1), gripper).astype(np.float32)

    def _correction(self) -> np.ndarray:
        """The motion that would cancel `twist` and `off_centre`; zero once the fingers have started to close."""
        if self._stage is not _Stage.REACH:
            return np.zeros(6)
        return -np.append(_GAIN * self._off_centre, [0, 0, _TURN_GAIN * self._twist])

    def _offset(self, hand: np.ndarray, cube: np.ndarray, tray: np.ndarray | None) -> np.ndarray:
        """The vector from the hand to its present target. On arrival, this advances to the next stage."""
        if self._stage is _Stage.REACH:
            self._yaw = _yaw_of(cube) + self._twist
            offset = cube[:3] + self._aim + self._off_centre - hand
            self._advance_if(np.linalg.norm(offset) < self._tolerance, _Stage.GRIP)
            return _from_above(offset, 0.08)
        if self._stage in (_Stage.GRIP, _Stage.RELEASE):
            following = _Stage.CARRY if self._stage is _Stage.GRIP else _Stage.RETREAT
            self._advance_if(self._steps_in_stage >= _FINGER_STEPS - 1, following)
            return np.zeros(3)
        if self._stage is _Stage.CARRY and tray is None:
            rise = _RESTING + LIFT_HEIGHT + 0.06 - hand[2]
            self._advance_if(rise < 0.012, _Stage.DONE)
            return np.array([0, 0, rise])
        if self._stage is _Stage.CARRY and tray is not None:
            self._yaw = 0.0
            if self._inserts:
                return self._into_socket(cube, tray)
            offset = np.array([tray[0], tray[1], _RESTING + 0.012]) - hand
            self._advance_if(np.linalg.norm(offset) < self._tolerance + 0.002, _Stage.RELEASE)
            # Sideways motion starts as the cube clears the table, and lasts while it comes down into the tray.
            clearance = max((hand[2] - _RESTING - 0.01) / 0.06, 1 - float(np.linalg.norm(offset[:2])) / 0.05, 0)
            offset = _from_above(offset, _CARRY_HEIGHT)
            return np.append(_limit(offset[:2], min(clearance, 1) * _PEAK / _GAIN), offset[2])
        rise = _RESTING + 0.12 - hand[2]
        self._advance_if(rise < 0.04, _Stage.DONE)
        return np.array([0, 0, rise])

    def _into_socket(self, cube: np.ndarray, socket: np.ndarray) -> np.ndarray:
        across, height = socket[:2] - cube[:2], cube[2] - _RESTING
        aside = float(np.linalg.norm(across))
        self._advance_if(height < SEATED and aside < 0.01, _Stage.RELEASE)
        # It aims below the table once it is centred, so it does not slow down as it arrives.
        wanted_height = -0.02 + 0.09 * np.tanh(max(aside - 0.0015, 0) / 0.008)
        clearance = min(max((height - 0.005) / 0.04, 1 - aside / 0.05, 0), 1)
        direction = np.append(_limit(3 * across, 0.1 * clearance), wanted_height - height)
        return direction / max(float(np.linalg.norm(direction)), 0.02) * _STEADY_PACE / _GAIN

    def _advance_if(self, arrived: bool | np.bool_, stage: _Stage) -> None:
        if arrived:
            self._stage, self._steps_in_stage = stage, 0
            self._closed ^= stage in (_Stage.GRIP, _Stage.RELEASE)

    def _is_time_to_drop(self, cube: np.ndarray, tray: np.ndarray | None) -> bool:
        # Early enough that the cube, which leaves the fingers a few steps later, falls short of the goal.
        return bool(cube[2] - _RESTING > 0.02 + self._mistake_time * (0.08 if tray is None else 0.045))


def _yaw_of(cube: np.ndarray) -> float:
    """The least turn that is between the cube's faces and the table's axes."""
    return (2 * np.arctan2(cube[6], cube[3]) + np.pi / 4) % (np.pi / 2) - np.pi / 4


def _limit(vector: np.ndarray, peak: float) -> np.ndarray:
    """`vector`, shortened to a length of `peak` if it is longer."""
    return vector * min(1.0, peak / max(float(np.linalg.norm(vector)), 1e-12))


def _from_above(offset: np.ndarray, height: float) -> np.ndarray:
    """Aim above a target while still to one side of it, so that the hand comes down a funnel."""
    aside = max(float(np.linalg.norm(offset[:2])) - 0.004, 0)
    return offset + np.array([0, 0, height * np.tanh(aside / 0.03)])
