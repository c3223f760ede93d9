"""What our own tasks share: a cube on a table, random starts, and the measures that their rewards are built from."""

from abc import abstractmethod
from xml.etree.ElementTree import Element

import numpy as np

from robostage.core.errors import SettingsError
from robostage.sim.controller import ARM, FINGERS
from robostage.sim.env import Env
from robostage.sim.envs.tabletop_model import CUBE_BODY, CUBE_HALF, TABLE_HEIGHT, build_model
from robostage.sim.runtime import mujoco
from robostage.sim.starts import Start
from robostage.sim.tasks import OWN_SUITE, Task

type Layout = tuple[np.ndarray, dict[str, tuple[float, ...]]]

REACH = 0.4  # metres; the distance from which approaching counts as progress
_HOME = np.array([0, 0.09, 0, -2.53, 0, 2.62, np.pi / 4])  # the hand points down, about 23 cm above the table
_JOINT_NOISE = 0.03
_CUBE_YAW = 0.5  # radians; under 45 degrees, so that the nearest grip is always on the same two faces


def ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(1.0, max(0.0, float(value - zero_at) / (one_at - zero_at)))


class TabletopEnv(Env):
    """A subclass gives `sample_layout` and `success`, and may give `build_fixtures` and `reward`."""

    scene = OWN_SUITE
    fast_rendering = True

    def __init__(self, task: Task, controller: str, image_size: int, assets: object = None) -> None:
        fixtures = self.build_fixtures()
        model, names = build_model(fixtures), [body.attrib["name"] for body in fixtures]
        super().__init__(task, controller, image_size, model, mujoco.MjData(model), objects=[CUBE_BODY], fixtures=names)
        self.cube = self.data.body(CUBE_BODY)
        self._cube_geom = model.geom("cube_g0").id
        self._finger_geoms = [
            {model.geom(f"gripper0_finger{side}{part}_collision").id for part in ("", "_pad")} for side in (1, 2)
        ]

    def build_fixtures(self) -> list[Element]:
        """The MJCF of the named bodies without joints that the task adds to the table."""
        return []

    @abstractmethod
    def sample_layout(self, rng: np.random.Generator) -> Layout:
        """The cube's x and y, and each fixture's position and quaternion by its name."""

    def start(self, number: int, seed: int = 7) -> Start:
        if number < 0 or seed < 0:
            raise SettingsError(f"Start {number} with seed {seed} does not exist.", "Neither may be negative.")
        return self.sample_start(np.random.default_rng([seed, number]))

    def sample_start(self, rng: np.random.Generator) -> Start:
        qpos = np.zeros(self.model.nq)
        qpos[ARM] = _HOME + _JOINT_NOISE * rng.standard_normal(7).clip(-2, 2)
        qpos[FINGERS] = 0.04, -0.04
        (x, y), fixtures = self.sample_layout(rng)
        yaw = rng.uniform(-_CUBE_YAW, _CUBE_YAW)
        qpos[FINGERS.stop :] = x, y, TABLE_HEIGHT + CUBE_HALF, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
        return Start((0.0, *qpos.tolist(), *[0.0] * self.model.nv), fixtures)

    def object_poses(self) -> np.ndarray:
        """The cube's pose, then the fixtures'. Zeros stand for a missing fixture, so that tasks can share a dataset."""
        poses = super().object_poses()
        return poses if len(self.object_names) > 1 else np.concatenate([poses, np.zeros_like(poses)])

    def fingers_on_cube(self) -> int:
        pairs = self.data.contact.geom
        touching = set(pairs[(pairs == self._cube_geom).any(axis=1)].ravel().tolist())
        return sum(not touching.isdisjoint(finger) for finger in self._finger_geoms)

    def cube_height(self) -> float:
        return float(self.cube.xpos[2]) - TABLE_HEIGHT - CUBE_HALF

    def reach_progress(self) -> float:
        """From 0 with the hand far from the cube to 1 with the grip point at its centre."""
        return ramp(float(np.linalg.norm(self._grip.xpos - self.cube.xpos)), REACH, 0)
