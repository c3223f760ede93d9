"""Our two tasks: their random starts, their goals, and rewards that follow the true progress."""

from abc import abstractmethod

import numpy as np

from robostage.core.errors import SettingsError
from robostage.sim.controller import ARM, FINGERS
from robostage.sim.env import Env
from robostage.sim.runtime import mujoco
from robostage.sim.scene import CUBE_BODY, CUBE_HALF, TABLE_HEIGHT, TRAY_BODY, TRAY_FLOOR, TRAY_HALF, build_model
from robostage.sim.starts import Start
from robostage.sim.tasks import OWN_SUITE, Task

LIFT_HEIGHT = 0.18

_HOME = np.array([0, 0.09, 0, -2.53, 0, 2.62, np.pi / 4])  # the hand points down, about 23 cm above the table
_JOINT_NOISE = 0.03
_CUBE_YAW = 0.5  # under 45 degrees, so that one way of gripping is always the nearest
_REACH = 0.4  # the distance from which approaching counts as progress


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(1.0, max(0.0, float(value - zero_at) / (one_at - zero_at)))


class TabletopEnv(Env):
    scene = OWN_SUITE
    _plain_look = True
    _has_tray = False

    def __init__(self, task: Task, controller: str, image_size: int) -> None:
        model = build_model(tray=self._has_tray)
        fixtures = [TRAY_BODY] if self._has_tray else []
        super().__init__(
            task, controller, image_size, model, mujoco.MjData(model), objects=[CUBE_BODY], fixtures=fixtures
        )
        self._cube = self.data.body(CUBE_BODY)
        self._cube_geom = model.geom("cube_g0").id
        self._finger_geoms = [
            {model.geom(f"gripper0_finger{side}{part}_collision").id for part in ("", "_pad")} for side in (1, 2)
        ]

    def start(self, number: int, seed: int = 7) -> Start:
        if number < 0 or seed < 0:
            raise SettingsError(f"Start {number} with seed {seed} does not exist.", "Neither may be negative.")
        return self.draw_start(np.random.default_rng([seed, number]))

    def draw_start(self, rng: np.random.Generator) -> Start:
        qpos = np.zeros(self.model.nq)
        qpos[ARM] = _HOME + _JOINT_NOISE * rng.standard_normal(7).clip(-2, 2)
        qpos[FINGERS] = 0.04, -0.04
        (x, y), fixtures = self._draw_layout(rng)
        yaw = rng.uniform(-_CUBE_YAW, _CUBE_YAW)
        qpos[FINGERS.stop :] = x, y, TABLE_HEIGHT + CUBE_HALF, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
        return Start((0.0, *qpos.tolist(), *[0.0] * self.model.nv), fixtures)

    def object_poses(self) -> np.ndarray:
        """The cube's pose, then the tray's, which is zeros in a task without one so that tasks can share a dataset."""
        poses = super().object_poses()
        return poses if self._has_tray else np.concatenate([poses, np.zeros_like(poses)])

    @abstractmethod
    def _draw_layout(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, tuple[float, ...]]]:
        """Where the cube is on the table, and the poses of the fixtures."""

    def _fingers_on_cube(self) -> int:
        pairs = self.data.contact.geom
        touching = set(pairs[(pairs == self._cube_geom).any(axis=1)].ravel().tolist())
        return sum(not touching.isdisjoint(finger) for finger in self._finger_geoms)

    def _cube_height(self) -> float:
        return float(self._cube.xpos[2]) - TABLE_HEIGHT - CUBE_HALF

    def _approach(self) -> float:
        return _ramp(float(np.linalg.norm(self._grip.xpos - self._cube.xpos)), _REACH, 0)


class LiftEnv(TabletopEnv):
    def _draw_layout(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, tuple[float, ...]]]:
        return rng.uniform((-0.1, -0.12), (0.06, 0.12)), {}

    def success(self) -> bool:
        return self._cube_height() >= LIFT_HEIGHT and self._fingers_on_cube() == 2

    def reward(self) -> float:
        if self._fingers_on_cube() < 2:
            return 0.45 * self._approach()
        return 0.5 + 0.5 * _ramp(self._cube_height(), 0, LIFT_HEIGHT)


class PickPlaceEnv(TabletopEnv):
    _has_tray = True

    def _draw_layout(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, tuple[float, ...]]]:
        cube, tray = rng.uniform((-0.1, -0.15), (0.04, -0.04)), rng.uniform((-0.08, 0.13), (0.02, 0.18))
        return cube, {TRAY_BODY: (*tray.tolist(), TABLE_HEIGHT, 1.0, 0.0, 0.0, 0.0)}

    def success(self) -> bool:
        over_tray = bool(np.abs(self._from_tray()).max() < TRAY_HALF)
        return over_tray and self._cube_height() < TRAY_FLOOR + 0.003 and self._fingers_on_cube() == 0

    def reward(self) -> float:
        if self.success():
            return 1.0
        distance, height = float(np.linalg.norm(self._from_tray())), self._cube_height()
        over_tray = _ramp(distance, TRAY_HALF, TRAY_HALF / 2)
        if self._fingers_on_cube() < 2 and np.abs(self._from_tray()).max() >= TRAY_HALF:
            return 0.3 * self._approach()
        raised = max(_ramp(height, 0, 0.06), over_tray)
        lowered = over_tray * _ramp(height, 0.1, 0)
        return 0.35 + 0.1 * raised + 0.35 * raised * _ramp(distance, _REACH, 0) + 0.15 * lowered

    def _from_tray(self) -> np.ndarray:
        return self._cube.xpos[:2] - self._fixtures[TRAY_BODY].pos[:2]


TABLETOP_ENVS: dict[str, type[TabletopEnv]] = {"lift": LiftEnv, "pick_place": PickPlaceEnv}
