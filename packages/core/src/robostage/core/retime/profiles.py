"""A demonstration's speed profile: the most that each of its steps may be sped up.

From the data alone, it is 1x while the fingers move and rises with the time before and after. An *example* is an
episode with spans of known speed, which are copied to the other episodes of its task.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from robostage.core.retime.demonstration import Demonstration, EpisodeRetimer
from robostage.core.retime.motion_limits import with_measured_limits
from robostage.core.retime.settings import ProfileSettings, RetimeSettings
from robostage.core.retime.warping import MotionFeatures, matching_steps
from robostage.core.robot.description import Robot
from robostage.core.robot.grippers import grip_changes
from robostage.core.robot.recording import Recording
from robostage.core.robot.speeds import FASTEST

_STEPS_FOR_1X_BEFORE, _STEPS_FOR_1X_AFTER = 3, 1  # source steps over which the speed changes by 1x
_MOST_EXAMPLES = 5  # of one task, that an episode is compared with
_MEASURED_STRETCHES = 500
_FINGERS_SETTLED = 0.9
_FOLLOWS_GRIPPER = 0.7


class Span(NamedTuple):
    start: int
    end: int
    speed: float = 1.0


@dataclass(frozen=True, eq=False)
class Example:
    """The spans of a search replace the profile from the data. A person's spans only lower it."""

    task: str
    states: np.ndarray
    actions: np.ndarray
    spans: Sequence[Span]
    is_searched: bool = False

    def speeds(self) -> np.ndarray:
        speeds = np.full(len(self.actions), FASTEST)
        for start, end, speed in self.spans:
            speeds[start:end] = np.minimum(speeds[start:end], speed)
        return speeds


class Profiler:
    """Gives each episode of one dataset its profile. `retiming` then holds a retimer within the measured limits."""

    def __init__(
        self,
        robot: Robot,
        recording: Recording,
        retiming: RetimeSettings,
        settings: ProfileSettings,
        examples: Iterable[Example] = (),
    ) -> None:
        self._grippers = [part for part in robot.parts if part.is_gripper]
        self.features = MotionFeatures.of(robot, recording)
        cuts = np.flatnonzero(np.diff(recording.stretch)) + 1
        stride = len(cuts) // _MEASURED_STRETCHES + 1
        states, actions = (np.split(each, cuts)[::stride] for each in (recording.states, recording.actions))
        parts = with_measured_limits(robot.parts, actions, settings.velocity_limit, settings.acceleration_limit)
        self.retiming = replace(retiming, scheme="anchored", parts=parts, gripper_dwell=0, catch_up=0)
        self.finger_steps = self._finger_steps(recording, states, actions) or retiming.gripper_dwell
        self._examples: dict[str, list[tuple[Example, np.ndarray]]] = {}
        for example in examples:
            self._examples.setdefault(example.task, []).append(
                (example, self.features(example.states, example.actions))
            )

    def __call__(self, task: str, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        speeds, examples = self.from_data(actions), self._examples.get(task, [])
        for is_searched in (True, False):
            if alike := [each for each in examples if each[0].is_searched == is_searched]:
                copied = self._copied(states, actions, alike)
                speeds = copied if is_searched else np.minimum(speeds, copied)
        return speeds

    def retimer(self, episode: Demonstration) -> EpisodeRetimer:
        """For auto under any ceiling."""
        return EpisodeRetimer(episode, self.retiming, self(episode.prompt, episode.states, episode.actions))

    def from_data(self, actions: np.ndarray) -> np.ndarray:
        steps, speeds = np.arange(len(actions)), np.full(len(actions), FASTEST)
        for switch in self.switches(actions):
            before, after = switch - 1 - steps, steps + 1 - switch - self.finger_steps
            rise = np.maximum(before / _STEPS_FOR_1X_BEFORE, after / _STEPS_FOR_1X_AFTER)
            speeds = np.minimum(speeds, 1 + np.maximum(rise, 0))
        return speeds

    def switches(self, actions: np.ndarray) -> list[int]:
        return sorted({step for part in self._grippers for step in grip_changes(actions, part).tolist()})

    def _copied(
        self, states: np.ndarray, actions: np.ndarray, examples: Sequence[tuple[Example, np.ndarray]]
    ) -> np.ndarray:
        for example, _ in examples:
            if np.array_equal(example.actions, actions):
                return example.speeds()
        own = self.features(states, actions)
        matches = [(*matching_steps(own, features), example) for example, features in examples[:_MOST_EXAMPLES]]
        steps, _, example = min(matches, key=lambda match: match[1])
        return example.speeds()[steps]

    def _finger_steps(self, recording: Recording, states: list[np.ndarray], actions: list[np.ndarray]) -> int | None:
        """How long the fingers take to stop once they are told to move, if the state shows them."""
        times = []
        for part in self._grippers:
            commands = recording.actions[:, part.columns[0]]
            with np.errstate(invalid="ignore", divide="ignore"):
                closeness = np.nan_to_num([abs(np.corrcoef(commands, each)[0, 1]) for each in recording.states.T])
            if closeness.max() < _FOLLOWS_GRIPPER:
                return None
            for own_states, own_actions in zip(states, actions, strict=True):
                switches = grip_changes(own_actions, part)
                for fingers in np.split(own_states[:, closeness.argmax()], switches)[1:]:
                    moved = np.abs(fingers - fingers[0])
                    times.append(int(np.argmax(moved >= _FINGERS_SETTLED * np.median(moved[len(moved) // 2 :]))))
        return int(np.ceil(np.median(times))) if times else None
