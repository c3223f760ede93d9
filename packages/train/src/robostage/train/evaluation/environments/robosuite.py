"""The Panda of `robostage.sim`: our own tasks and LIBERO's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from robostage.core.errors import MissingDependencyError, SettingsError
from robostage.core.progress import say
from robostage.core.roles import is_wrist_camera
from robostage.train import tracks
from robostage.train.data.config import IMAGE_KEYS
from robostage.train.evaluation.environments.base import Environment, StepResult, Supervisor, Task, TaskOptions
from robostage.train.evaluation.results import OWN_SUITE, comparison_note
from robostage.train.evaluation.simulator import ACTION_WIDTH, CONTROL_HZ, EnvSpec, sim_package, simulator_versions
from robostage.train.policy.info import PolicyInfo

if TYPE_CHECKING:
    from robostage import sim

_LIBERO_IMAGE_SIZE = 256
_STATE_WIDTHS = {"state": 8, "joint_state": 7, "joint_states": 7}
_BENCHMARK_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
_NAME_TASKS = "Name the tasks with --tasks, such as lift, pick_place, libero_10 or libero_10:2."
_REMEDY = "The simulator needs a policy in LIBERO's conventions. For another robot, use a gym: task or `open-loop`."
_CAMERA_COLUMNS = {"agent": "observation.images.image", "wrist": "observation.images.wrist_image"}
# A policy misjudges where things lie on the table more than how high the table is. A full push in height spoils most
# grasps, by closing the hand above the object or pressing it on the table, and teaches little.
_PUSH_BY_AXIS = np.array([1, 1, 0.25])
# How to read each state column of a recording from the live simulator.
_STATE_READERS: dict[str, Callable[["sim.Env"], np.ndarray]] = {
    "state": lambda env: env.state(),
    "joint_state": lambda env: env.joint_state(),
    "joint_states": lambda env: env.joint_state(),
    "object_poses": lambda env: env.object_poses(),
    "state_with_objects": lambda env: np.concatenate([env.state(), env.object_poses()]),
}


@dataclass(frozen=True, kw_only=True)
class SimulatorTask(Task):
    spec: EnvSpec
    cameras: tuple[str, ...]
    """The simulator's camera behind each image of a request."""
    state: str | None
    """The state that the policy reads: one of `_STATE_READERS`, or "query_points"."""
    recorded_states: tuple[str, ...]

    def open(self) -> Environment:
        return _Panda(self)

    def protocol(self) -> dict[str, Any]:
        return {"simulator": simulator_versions()}

    def check(self) -> str:
        return f", rendered with {sim_package().check_renderer()}"


class _Panda(Environment):
    def __init__(self, task: SimulatorTask) -> None:
        self._task, self._env = task, task.spec.open()
        self._views: dict[str, np.ndarray] = {}
        self.prompt = self._env.task.text

    def reset(self, start: int, seed: int) -> None:
        self._start = self._env.start(start, seed)
        self._env.reset(self._start)
        self._views.clear()

    def observe(self) -> dict[str, Any]:
        env, state = self._env, self._task.state
        request = dict(zip(IMAGE_KEYS, map(self._view, self._task.cameras), strict=False))
        if state == "query_points":
            points = tracks.query_points(env.state(), tracks.scene_calibration(env.scene))
            request["observation/query_state"] = points.ravel()
        elif state is not None:
            request["observation/state"] = _STATE_READERS[state](env)
        return request

    def step(self, action: np.ndarray) -> StepResult:
        self._views.clear()
        return StepResult(bool(self._env.step(action)), bool(np.abs(action[:-1]).max() > self._env.action_limit))

    def reward(self) -> float:
        return self._env.reward()

    def picture(self, size: int) -> np.ndarray:
        return self._env.render("agent", size)

    def columns(self) -> dict[str, np.ndarray]:
        states = {f"observation.{name}": _STATE_READERS[name](self._env) for name in self._task.recorded_states}
        return states | {column: self._view(camera) for camera, column in _CAMERA_COLUMNS.items()}

    def as_executed(self, action: np.ndarray, push: np.ndarray) -> np.ndarray:
        action, limit = action.astype(np.float32), self._env.action_limit
        action[:3] += _PUSH_BY_AXIS * push
        return np.append(action[:-1].clip(-limit, limit), np.sign(action[-1]))  # the gripper reads only the sign

    def episode_metadata(self) -> dict[str, Any]:
        return {"scene": self._env.scene, "controller": self._env.controller, "start": self._start.to_json()}

    def close(self) -> None:
        self._env.close()

    def supervisor(self, rng: np.random.Generator) -> Supervisor:
        return sim_package().Supervisor(self._env, rng)

    def _view(self, camera: str) -> np.ndarray:
        if camera not in self._views:
            self._views[camera] = self._env.render(camera, self._task.image_size)
        return self._views[camera]


def find_tasks(options: TaskOptions, policy: PolicyInfo) -> list[Task]:
    options.require("env_args", not options.env_args, "left out, except for a gym: task")
    options.require("prompt", not options.prompt, "left out, except for a gym: task")
    cameras, state = _policy_inputs(policy)
    found = sim_package().expand_tasks(options.tasks) if options.tasks else _trained_tasks(policy)
    controller = options.controller or policy.controller or "widened"
    is_libero = any(task.suite != OWN_SUITE for task in found)
    if is_libero and not policy.stand_in:
        say(comparison_note(policy.batch_size, options.loop))
    for task in found:
        task.entry_point_for(options.loop)  # refuses a task that the loop cannot run
    # LIBERO's scenes differ in their objects, and one dataset's episodes must have the same columns.
    kinds = ["state", "joint_state", None if is_libero else "object_poses", state]
    # LIBERO's protocol fixes the size. Our tasks use the training data's, as other sizes alias edges differently.
    own_size = policy.camera_size or _LIBERO_IMAGE_SIZE
    return [
        SimulatorTask(
            name=task.name,
            controller=controller,
            rate=CONTROL_HZ,
            max_steps=task.max_steps,
            image_size=options.image_size or (own_size if task.suite == OWN_SUITE else _LIBERO_IMAGE_SIZE),
            num_starts=task.num_starts,
            has_expert=task.suite == OWN_SUITE,
            spec=EnvSpec(task.name, controller, options.libero_assets, options.loop),
            cameras=cameras,
            state=state,
            recorded_states=tuple(dict.fromkeys(kind for kind in kinds if kind in _STATE_READERS and kind)),
        )
        for task in found
    ]


def _policy_inputs(policy: PolicyInfo) -> tuple[tuple[str, ...], str | None]:
    """The cameras and the state to show this policy, or an error if it was not trained on this robot."""
    data = policy.data
    if policy.action_dim not in (None, ACTION_WIDTH) or data.action_space == "absolute":
        raise SettingsError(
            f"{policy.run} gives {data.action_space or 'unknown'} actions of {policy.action_dim} numbers, "
            f"and the simulator takes deltas of {ACTION_WIDTH}.",
            _REMEDY,
        )
    names = data.cameras or tuple(_CAMERA_COLUMNS)
    cameras = tuple("wrist" if is_wrist_camera(name) else "agent" for name in names)
    if len(set(cameras)) < len(cameras):
        raise SettingsError(
            f"{policy.run} looks through {', '.join(names)}; the simulator has one fixed and one wrist camera.", _REMEDY
        )
    if not policy.reads_state or data.query_points:
        return cameras, "query_points" if policy.reads_state else None
    column, width = data.state_column or "state", policy.state_dim
    kind = column.removeprefix("observation.")
    if kind not in _STATE_READERS or (width and _STATE_WIDTHS.get(kind, width) != width):
        raise SettingsError(
            f"{policy.run} reads the state {column!r} of {width} numbers, which the simulator does not give.", _REMEDY
        )
    return cameras, kind


def _trained_tasks(policy: PolicyInfo) -> tuple["sim.Task", ...]:
    """The simulator's tasks whose instructions the policy was trained on.

    A published policy lists none. If it has LIBERO's actions, they are the four suites that scores are given for.
    """
    package = sim_package()
    if not policy.prompts:
        if policy.is_published and policy.controller == "stock":
            return package.expand_tasks(_BENCHMARK_SUITES)
        raise SettingsError(f"{policy.run} does not record its tasks.", _NAME_TASKS)
    unmatched = {_normalised(prompt) for prompt in policy.prompts}
    suites = [package.expand_tasks(package.tasks.OWN_TASKS)]
    if not unmatched <= {_normalised(task.text) for task in suites[0]}:
        try:
            suites += [package.expand_tasks([suite]) for suite in package.tasks.LIBERO_STEP_CAPS]
        except MissingDependencyError as error:
            raise SettingsError(
                f"{policy.run} was not trained on robostage's own tasks alone. {error}", "Or name --tasks."
            ) from error
    found: list[sim.Task] = []
    # An instruction counts for the first suite that has it: libero_90, the last, repeats some in other scenes.
    for suite in suites:
        found += [task for task in suite if _normalised(task.text) in unmatched]
        unmatched -= {_normalised(task.text) for task in suite}
    if not found:
        raise SettingsError(
            f"None of the instructions that {policy.run} was trained on is that of a task in the simulator.",
            _NAME_TASKS,
        )
    return tuple(found)


def _normalised(instruction: str) -> str:
    return " ".join(instruction.lower().replace("_", " ").split())
