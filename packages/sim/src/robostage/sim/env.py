"""The one interface to every task, in the conventions of LIBERO's training data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from robostage.core.errors import DatasetError, SettingsError, choices_hint
from robostage.sim.controller import ARM, FINGERS, GRIP_SITE, Controller
from robostage.sim.errors import SimulatorError
from robostage.sim.rendering import Renderer
from robostage.sim.runtime import mujoco
from robostage.sim.starts import Start
from robostage.sim.tasks import Task, action_limit

_CAMERA_NAMES = {"agent": "agentview", "wrist": "robot0_eye_in_hand"}
_NO_OP = np.array([0, 0, 0, 0, 0, 0, -1.0])
_FAULTS = ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL", "CONTACTFULL", "CNSTRFULL")


def axis_angle(wxyz: np.ndarray) -> np.ndarray:
    """The angle runs up to 2 pi. scipy's rotation vector would flip its sign at pi, where a hand points down."""
    sine = np.linalg.norm(wxyz[1:])
    return wxyz[1:] * (2 * np.arctan2(sine, wxyz[0]) / max(sine, 1e-12))


class Env(ABC):
    """One task. Make it once and reset it for each episode; use it from one thread.

    `model` and `data` are MuJoCo's own, for reading. A subclass takes `(task, controller, image_size, assets)`, builds
    a model around robosuite's Panda, and gives `start` and `success`. `objects` move freely; `fixtures` have no joints.
    """

    scene: str  # the name under which `robostage train tracks` knows this scene's cameras
    fast_rendering = False  # leaves out shadows, reflections and anti-aliasing
    settles_from_rest = False  # whether a start's first settling step aims at the pose of `_rest_posture`

    def __init__(
        self,
        task: Task,
        controller: str,
        image_size: int,
        model: Any,
        data: Any,
        *,
        objects: Sequence[str],
        fixtures: Sequence[str],
    ) -> None:
        self.task, self.controller, self.image_size = task, controller, image_size
        self.action_limit = action_limit(controller)
        self.model, self.data = model, data
        self.object_names = (*objects, *fixtures)
        self._fixtures = {name: model.body(name) for name in fixtures}
        self._default_fixtures = self._fixture_poses()
        self._grip, self._hand = data.site(GRIP_SITE), data.body("robot0_right_hand")
        self._arm = Controller(model, data, self.action_limit)
        self._renderer = Renderer(model, data, fast=self.fast_rendering)
        self._faults = [int(getattr(mujoco.mjtWarning, f"mjWARN_{name}")) for name in _FAULTS]
        self._running = False
        # Nothing reads the wrist's force sensor, which costs a pass over the bodies at every substep.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._renderer.close()

    @abstractmethod
    def start(self, number: int, seed: int = 7) -> Start:
        """The initial state of an evaluation's episode `number`. It may move the scene, so `reset` after it."""

    @abstractmethod
    def success(self) -> bool:
        """Whether the goal holds now."""

    def reward(self) -> float:
        """Progress from 0 to 1 as the scene stands now."""
        return float(self.success())

    def reset(self, start: Start) -> None:
        model = self.model
        state = np.asarray(start.state, dtype=np.float64)
        if state.shape != (1 + model.nq + model.nv,) or not np.isfinite(state).all():
            raise DatasetError(
                f"A start of {self.task.name} is {1 + model.nq + model.nv} finite numbers; this one has "
                f"{np.isfinite(state).sum()} of {state.size}.",
                "Use a start from the same task.",
            )
        for name, body in self._fixtures.items():
            pose = np.asarray(start.fixtures.get(name, self._default_fixtures[name]))
            body.pos, body.quat = pose[:3], pose[3:]
        self._load(start, state)
        self._running = True
        self._after_motion()
        for _ in range(start.settle_steps):
            self.step(_NO_OP)

    def step(self, action: Sequence[float] | np.ndarray) -> bool:
        """Act for a twentieth of a second, draw nothing, and return `success()`.

        An action is a translation (3), a rotation (3), each clipped to `action_limit`, and the gripper (-1 opens).
        """
        action = np.asarray(action, dtype=np.float64)
        if action.shape != (7,) or not np.isfinite(action).all():
            raise SettingsError(f"An action must be 7 finite numbers, not {action}.", "Check the policy or dataset.")
        if not self._running:
            raise RuntimeError("call reset() before step()")
        self._running = False
        try:
            self._act(action)
        except mujoco.FatalError as error:
            raise SimulatorError(f"MuJoCo failed in {self.task.name}: {error}.") from error
        # After a blow-up MuJoCo puts the scene back to its default and carries on, which would pass for a failed task.
        counts = self.data.warning.number[self._faults]
        if counts.any():
            raise SimulatorError(f"The physics of {self.task.name} broke down (mjWARN_{_FAULTS[counts.argmax()]}).")
        self._running = True
        self._after_motion()
        return self.success()

    def state(self) -> np.ndarray:
        """The grip point (3), the hand's axis-angle (3) and the two finger joints."""
        rotation = axis_angle(self._hand.xquat)
        return np.concatenate([self._grip.xpos, rotation, self.data.qpos[FINGERS]], dtype=np.float32)

    def joint_state(self) -> np.ndarray:
        return self.data.qpos[ARM].astype(np.float32)

    def object_poses(self) -> np.ndarray:
        """A position and a quaternion (w first) for each of `object_names`, in one flat array."""
        bodies = [self.data.body(name) for name in self.object_names]
        return np.concatenate([part for body in bodies for part in (body.xpos, body.xquat)], dtype=np.float32)

    def render(self, camera: str = "agent", size: int | None = None) -> np.ndarray:
        """The `agent` or `wrist` view as uint8 (size, size, 3), turned by 180 degrees as in LIBERO's training data."""
        return self._renderer.render(self._camera_id(camera), self.image_size if size is None else size)

    def observe(self) -> dict[str, Any]:
        """Both views, the state and the task's text, under the keys of a request to the policy."""
        return {
            "observation/image": self.render("agent"),
            "observation/wrist_image": self.render("wrist"),
            "observation/state": self.state(),
            "prompt": self.task.text,
        }

    def camera_matrix(self, camera: str) -> np.ndarray:
        """The (3, 4) projection from the world to `render`'s image as it is now, with x and y from 0 to 1."""
        index = self._camera_id(camera)
        focal = 0.5 / np.tan(np.radians(self.model.cam_fovy[index]) / 2)
        to_camera = self.data.cam_xmat[index].reshape(3, 3).T
        # MuJoCo's cameras look along -z with y up, and the image is mirrored.
        intrinsics = np.array([[-focal, 0, -0.5], [0, -focal, -0.5], [0, 0, -1]])
        return intrinsics @ np.column_stack([to_camera, -to_camera @ self.data.cam_xpos[index]])

    def _camera_id(self, camera: str) -> int:
        if camera not in _CAMERA_NAMES:
            raise SettingsError(f"There is no camera {camera!r}.", choices_hint(camera, _CAMERA_NAMES))
        return self.model.camera(_CAMERA_NAMES[camera]).id

    def _fixture_poses(self) -> dict[str, tuple[float, ...]]:
        return {name: (*body.pos.tolist(), *body.quat.tolist()) for name, body in self._fixtures.items()}

    def _load(self, start: Start, state: np.ndarray) -> None:
        model, data = self.model, self.data
        mujoco.mj_resetData(model, data)
        data.qpos[ARM] = self._rest_posture(state[1:][ARM])
        mujoco.mj_kinematics(model, data)
        self._arm.hold(start.opening, stale=self.settles_from_rest and start.settle_steps > 0)
        data.time, data.qpos, data.qvel = state[0], state[1 : 1 + model.nq], state[1 + model.nq :]
        mujoco.mj_step1(model, data)

    def _act(self, action: np.ndarray) -> None:
        self._arm.run(action)

    def _rest_posture(self, joints: np.ndarray) -> np.ndarray:
        """The joint angles that the controller's null-space term pulls towards, given those of the start."""
        return joints

    def _after_motion(self) -> None:  # noqa: B027
        """Update whatever the scene derives from its state."""
