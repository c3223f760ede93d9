"""The interface between the loop that rolls a policy out and an environment."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from robostage.train.evaluation.settings import EvalSettings, RolloutSettings

type TaskOptions = EvalSettings | RolloutSettings


class StepResult(NamedTuple):
    success: bool
    clipped: bool
    """Whether the action asked for more than the environment's range."""
    ended: bool = False
    """Whether the environment can take no further step."""


class Supervisor(Protocol):
    """Watches one episode, and may take over."""

    @property
    def done(self) -> bool: ...

    def correct(self, action: np.ndarray) -> np.ndarray | None: ...


class Environment(ABC):
    """One open task. It lives in a worker process."""

    prompt: str

    @abstractmethod
    def reset(self, start: int, seed: int) -> None: ...

    @abstractmethod
    def observe(self) -> dict[str, Any]:
        """The images and the state that the policy reads, under the keys of a request."""

    @abstractmethod
    def step(self, action: np.ndarray) -> StepResult: ...

    @abstractmethod
    def reward(self) -> float:
        """Of the last step."""

    @abstractmethod
    def picture(self, size: int) -> np.ndarray:
        """A square frame for a video."""

    @abstractmethod
    def columns(self) -> dict[str, np.ndarray]:
        """What a recording keeps of this moment, by the dataset's names. Cameras are under `observation.images.`."""

    @abstractmethod
    def as_executed(self, action: np.ndarray, push: np.ndarray) -> np.ndarray:
        """`action` as a recording runs and keeps it: within range, and with the hand given a `push` in x, y and z."""

    @abstractmethod
    def episode_metadata(self) -> dict[str, Any]:
        """What a recording keeps of the episode, so that its start can be set up again."""

    @abstractmethod
    def close(self) -> None: ...

    def supervisor(self, rng: np.random.Generator) -> Supervisor:
        """For the episode that has just begun. Only a task with `has_expert` is asked."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """All that a worker needs to open an environment for one policy."""

    name: str
    controller: str
    rate: float
    max_steps: int
    """The step cap at 1x."""
    image_size: int | None = None
    num_starts: int | None = None
    """None where starts are drawn at random."""
    scores_reward: bool = False
    """Whether an evaluation also reports each episode's best reward."""
    has_expert: bool = False

    @abstractmethod
    def open(self) -> Environment: ...

    @abstractmethod
    def protocol(self) -> dict[str, Any]:
        """What decides an episode, such as packages' versions. Results that differ in it are never mixed."""

    def check(self) -> str:
        """Raise if this machine cannot run the task. Return a remark for the user, such as the renderer's name."""
        return ""
