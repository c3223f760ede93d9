"""Any gymnasium environment with continuous actions, named as in `gym:gym_pusht/PushT-v0`."""

import importlib
import importlib.metadata
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from robostage.core.errors import SettingsError, import_extra
from robostage.core.robot.names import match_cameras, short_name
from robostage.train.data.config import IMAGE_KEYS
from robostage.train.data.images import pad_to_square, resize_to_fit
from robostage.train.evaluation.environments.base import Environment, StepResult, Task, TaskOptions
from robostage.train.policy.info import PolicyInfo

_PREFIX = "gym:"
_SUCCESS_KEYS = ("is_success", "success")
_RENDERED = "render"


@dataclass(frozen=True, kw_only=True)
class GymTask(Task):
    arguments: str
    """Of `gymnasium.make`, as JSON."""
    cameras: tuple[str, ...]
    """The observation's key for each image of a request."""
    state: str | None
    prompt: str
    package: str

    def open(self) -> Environment:
        return _Gym(self)

    def protocol(self) -> dict[str, Any]:
        names = ["gymnasium", *importlib.metadata.packages_distributions().get(self.package, ())]
        versions = {name: importlib.metadata.version(name) for name in names}
        return {"simulator": versions, "env_args": json.loads(self.arguments), "prompt": self.prompt, "rate": self.rate}


class _Gym(Environment):
    def __init__(self, task: GymTask) -> None:
        self._task, self._env, self.prompt = task, _make(task.name, task.arguments), task.prompt

    def reset(self, start: int, seed: int) -> None:
        self._seed = seed + start  # as lerobot-eval numbers its episodes
        self._seen = dict(_entries(self._env.reset(seed=self._seed)[0]))

    def observe(self) -> dict[str, Any]:
        images = dict(zip(IMAGE_KEYS, map(self._image, self._task.cameras), strict=False))
        return images | ({"observation/state": self._seen[self._task.state]} if self._task.state else {})

    def step(self, action: np.ndarray) -> StepResult:
        executed = self.as_executed(action, np.zeros(3))
        observation, self._reward, terminated, truncated, info = self._env.step(executed)
        self._seen = dict(_entries(observation))
        if not (said := [bool(info[key]) for key in _SUCCESS_KEYS if key in info]):
            raise SettingsError(
                f"{self._task.name} does not say whether it has succeeded.",
                'Wrap it so that the info of each step has "is_success", and register that.',
            )
        return StepResult(said[0], not np.allclose(executed, action), terminated or truncated)

    def reward(self) -> float:
        return float(self._reward)

    def picture(self, size: int) -> np.ndarray:
        return pad_to_square(resize_to_fit(self._image(self._task.cameras[0]), size), size)

    def columns(self) -> dict[str, np.ndarray]:
        images = {f"observation.images.{short_name(key)}": self._image(key) for key in self._task.cameras}
        return images | ({"observation.state": self._seen[key].astype(np.float32)} if (key := self._task.state) else {})

    def as_executed(self, action: np.ndarray, push: np.ndarray) -> np.ndarray:
        space = self._env.action_space
        if action.shape != space.shape:
            problem = f"The policy's actions have {len(action)} numbers, and {self._task.name} takes {space.shape[0]}."
            raise SettingsError(problem, "Choose a policy for this environment.")
        return action.clip(space.low, space.high).astype(space.dtype)

    def episode_metadata(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def close(self) -> None:
        self._env.close()

    def _image(self, key: str) -> np.ndarray:
        return np.array(self._env.render() if key == _RENDERED else self._seen[key])


def find_tasks(options: TaskOptions, policy: PolicyInfo) -> list[Task]:
    for name in ("controller", "image_size", "noise"):
        if getattr(options, name, None):
            options.require(name, False, "left out for a gym: task, which takes --env-args")
    return [_task(name, options, policy) for name in dict.fromkeys(options.tasks or ())]


def _task(name: str, options: TaskOptions, policy: PolicyInfo) -> GymTask:
    with closing(_make(name, options.env_args or "{}")) as env:
        entries, inner = dict(_entries(env.reset(seed=0)[0])), env.unwrapped
        cap = _spec(name).max_episode_steps or options.step_cap
        rate, shape = env.metadata.get("render_fps"), getattr(env.action_space, "low", np.zeros(())).shape
    if len(shape) != 1 or (policy.action_dim and shape != (policy.action_dim,)):
        problem = f"{name} takes the actions {inner.action_space}, and {policy.run} gives {policy.action_dim} numbers."
        raise SettingsError(problem, "Choose a policy for this environment.")
    if not (cap and rate):
        raise SettingsError(
            f"{name} does not state its {'rate' if cap else 'step cap'}.",
            'Register it with max_episode_steps, and give its metadata a "render_fps" that is its control rate.',
        )
    prompt = options.prompt or (
        policy.prompts[0] if len(policy.prompts) == 1 else getattr(inner, "task_description", None)
    )
    if prompt is None:
        raise SettingsError(f"Neither {name} nor the policy says what the task is.", "Give its text with --prompt.")
    return GymTask(
        name=name,
        controller="gym",
        rate=rate,
        max_steps=cap,
        scores_reward=True,
        arguments=options.env_args or "{}",
        cameras=_cameras(name, entries, policy),
        state=_state(name, entries, policy) if policy.reads_state else None,
        prompt=prompt,
        package=type(inner).__module__.partition(".")[0],
    )


def _cameras(name: str, entries: Mapping[str, np.ndarray], policy: PolicyInfo) -> tuple[str, ...]:
    """One camera is the policy's one camera. Several are matched by name."""
    offered = [key for key, value in entries.items() if value.ndim == 3 and value.dtype == np.uint8] or [_RENDERED]
    wanted = policy.data.cameras
    if wanted is None or len(offered) == len(wanted) == 1:
        return tuple(offered[: len(IMAGE_KEYS)])
    if (matches := match_cameras(wanted, offered)) is None:
        raise SettingsError(
            f"{policy.run} looks through {', '.join(wanted)}, and the images of {name} are {', '.join(offered)}.",
            "Choose them with --env-args, or wrap the environment so that they have the dataset's names.",
        )
    return matches


def _state(name: str, entries: Mapping[str, np.ndarray], policy: PolicyInfo) -> str:
    """The vector with the dataset's name, or lerobot's name for the robot's state, or else the only one."""
    vectors, robot = {key: len(value) for key, value in entries.items() if value.ndim == 1}, policy.data.robot
    named = [
        key for word in (short_name(policy.data.state_column or ""), "agent_pos") for key in vectors if key == word
    ]
    widths = (policy.state_dim, robot and robot.dataset_state_width)
    if (named or len(vectors) == 1) and (policy.state_dim is None or vectors[(named or [*vectors])[0]] in widths):
        return (named or [*vectors])[0]
    raise SettingsError(
        f"{policy.run} reads a state of {policy.state_dim or 'some'} numbers, and the vectors of {name} are {vectors}.",
        'Choose it with --env-args, or wrap the environment so that it is called "agent_pos".',
    )


def _entries(observation: Any, key: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if not isinstance(observation, Mapping):
        yield key or "observation", np.asarray(observation)
        return
    for name, value in observation.items():
        yield from _entries(value, f"{key}/{name}".lstrip("/"))


def _spec(name: str) -> Any:
    """An id may start with the module that registers it, as in `my_envs:Reach-v0`. Otherwise its namespace is tried."""
    gymnasium = import_extra("gymnasium", "train[gym]", "Running a gymnasium environment")
    module, _, identifier = name.removeprefix(_PREFIX).rpartition(":")
    try:
        if identifier not in gymnasium.registry and (module or "/" in identifier):
            importlib.import_module(module or identifier.partition("/")[0])
        return gymnasium.spec(identifier)
    except (ImportError, gymnasium.error.Error) as error:
        raise SettingsError(f"{name} cannot be found: {error}", "Check the id, and install its package.") from error


def _make(name: str, arguments: str) -> Any:
    spec, gymnasium = _spec(name), importlib.import_module("gymnasium")
    # The loop has its own step cap, which is longer for a slow speed.
    usual: dict[str, Any] = {"render_mode": "rgb_array", "max_episode_steps": -1}
    load = gymnasium.envs.registration.load_env_creator
    creator = spec.entry_point if callable(spec.entry_point) else load(spec.entry_point)
    if "obs_type" in inspect.signature(creator).parameters:
        usual["obs_type"] = "pixels_agent_pos"  # lerobot's environments show no image unless they are asked
    try:
        return gymnasium.make(spec.id, **usual | json.loads(arguments))
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{name} cannot be made: {error}", "Check --env-args, which is a JSON object.") from error
