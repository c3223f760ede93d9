"""What stands between any of the plugin's policies and an arm: the checks of speed and state, and each step's limit."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from lerobot_policy_robostage.rollout import guard_rollouts, is_loaded_for_a_simulator
from robostage.core.client.guard import ESTIMATE_NOTICE, ArmGuard, served_robot
from robostage.core.client.request_values import GUARDED, SIMULATED, joint_order, request_speed
from robostage.core.progress import say
from robostage.core.robot.speeds import Speed, SpeedCheck

type Command = Callable[[np.ndarray | None, Callable[[], np.ndarray | None]], np.ndarray | None]
"""From the measured state and the queue of actions to this tick's command."""
type States = list[np.ndarray | None]  # one for each row of a batch, in the robot's own units


class DrivingFlags(Protocol):
    speed: float | str
    max_speed: float | None
    max_step: float | None
    limits: bool | None
    resample: bool


class ArmLink:
    def __init__(self, flags: DrivingFlags, metadata: Mapping[str, Any]) -> None:
        self._flags, self.metadata = flags, metadata
        self._names: dict[str, Any] | None = None  # the robot's, once lerobot-rollout has connected it
        self._check_speed = SpeedCheck(metadata)
        self._has_limits = not is_loaded_for_a_simulator() if flags.limits is None else flags.limits
        # lerobot connects the robot after this, so a mistake stops it before anything can move.
        self.checked_speed()
        if self._has_limits and served_robot(metadata).is_estimate and flags.max_step is None:
            say(ESTIMATE_NOTICE)
        self._guards: list[ArmGuard] = []  # one for each row of a batch
        guard_rollouts()
        self.reset()

    def reset(self) -> None:
        self.starts: dict[int, np.ndarray | None] = {}  # where each row's next step starts
        for guard in self._guards:
            guard.reset()

    def checked_speed(self) -> Speed:
        return self._check_speed(request_speed(self.request(None)), drives_an_arm=self._has_limits)

    def request(self, state: np.ndarray | None) -> dict[str, Any]:
        """All of a request but its pictures and its task."""
        settings: dict[str, Any] = {name: getattr(self._flags, name) for name in ("speed", "max_speed", "max_step")}
        settings[GUARDED if self._has_limits else SIMULATED] = True
        return settings | (self._names or {}) | {self.metadata["state_column"]: state}

    def attach(self, rate: float, state_names: list[str] | None, action_names: list[str]) -> Command:
        """Take a robot's own order of joints, and return what must stand between the queue and that robot."""
        self._names = {"state_names": state_names, "action_names": action_names}
        joint_order(served_robot(self.metadata), self._names)
        if not self._has_limits:
            return lambda _, next_action: next_action()
        self._guards = [ArmGuard(self.metadata, rate, resample=self._flags.resample)]
        return functools.partial(self._command, 0)

    @property
    def limits_here(self) -> bool:
        """Under lerobot-rollout the limits come later, after its engine."""
        return self._has_limits and self._names is None

    def actions(self, states: Callable[[], States], next_actions: Callable[[], np.ndarray]) -> np.ndarray:
        """This tick's action for each row."""
        if not self.limits_here:
            actions = next_actions()
            if not self._has_limits:
                self.starts = dict(enumerate(actions))
            return actions.copy()
        rows, from_queue = states(), functools.cache(next_actions)
        self._guards += [ArmGuard(self.metadata) for _ in rows[len(self._guards) :]]
        # The first row's command may ask for the chunks of all, so every row's start is needed before it.
        for row, state in enumerate(rows[1:], 1):
            self._command(row, state, lambda: None)
        return np.stack(
            [self._command(row, state, lambda row=row: from_queue()[row]) for row, state in enumerate(rows)]
        )

    def limited_chunk(self, state: np.ndarray | None, chunk: np.ndarray, running: np.ndarray | None) -> np.ndarray:
        """For a caller with a queue of its own, which no guard follows."""
        return ArmGuard(self.metadata).limited_chunk(self.request(state), chunk, running) if self.limits_here else chunk

    def _command(self, row: int, state: np.ndarray | None, next_action: Callable[..., np.ndarray | None]) -> Any:
        def take(start: np.ndarray | None) -> np.ndarray | None:
            self.starts[row] = start
            return next_action()

        return self._guards[row].command(self.request(state), take)


def stack_chunks(chunks: list[np.ndarray]) -> np.ndarray:
    """Resampled chunks differ in length, and a batch runs for as long as its shortest."""
    steps = min(map(len, chunks))
    return np.stack([chunk[:steps] for chunk in chunks])
