"""Relabelling a try with the actions that would have led it onto the path of a better one from the same start.

Cloning good tries shows a policy only what to do where it is already right. The other tries have been where it goes
wrong. Until the gripper first switches, all of them see the same objects in the same places, and so do those that then
carry the same thing. So a try that got further can correct them, as an expert would in DAgger.

The gripper's switches cut an episode into legs, such as reaching and carrying. Each leg is steered by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.ndimage import median_filter

from robostage.train.data import Demonstrations
from robostage.train.data.demonstrations import Demonstration
from robostage.train.data.samples import Sample
from robostage.train.rollouts.dataset import RolloutDataset, Segment
from robostage.train.rollouts.selection import Lesson

_POSITION = slice(0, 3)  # of the hand, in both the state and the action
_LEAST_CORRELATION = 0.8
_REJOIN_SECONDS = 0.5
_LAST_MOMENT_SECONDS = 0.3  # a hand that is off the path joins it at least this long before the gripper switches
_FLUTTER_SECONDS = 0.4  # a gripper that switches back within this time has not switched
_AS_NEAR = 0.25  # of a usual step


@dataclass(frozen=True)
class Steering:
    gains: np.ndarray
    """How far the hand moves along each axis for an action of 1."""
    near: float
    """A usual step of the demonstrations, in the units of an action. A hand that is nearer than this is on the path."""
    grippers: list[int]
    thresholds: np.ndarray
    fps: float
    switches: int = 0
    """How often the gripper switches in a usual demonstration."""

    @classmethod
    def measure(cls, demos: Demonstrations, fps: float) -> Self | None:
        """None unless the robot has a gripper, and its first three actions move its first three states."""
        robot, grippers = demos.config.robot, list(demos.config.gripper_columns or ())
        if robot is None or not grippers or robot.columns_of("delta")[:3] != [0, 1, 2] or demos.state_dim < 3:
            return None
        stretches = [(one, *span) for one in demos.episodes for span in one.stretches()]
        actions = np.concatenate([one.actions[first : end - 1] for one, first, end in stretches]).astype(np.float64)
        moves = np.concatenate([np.diff(one.states[first:end, _POSITION], axis=0) for one, first, end in stretches])
        commands = actions[:, _POSITION]
        products, squares = (commands * moves).sum(axis=0), (commands**2).sum(axis=0)
        if not (products > _LEAST_CORRELATION * np.sqrt(squares * (moves**2).sum(axis=0))).all():
            return None
        thresholds = (actions[:, grippers].min(axis=0) + actions[:, grippers].max(axis=0)) / 2
        made = cls(products / squares, float(np.sqrt(squares.sum() / len(commands))), grippers, thresholds, fps)
        return replace(made, switches=int(np.median([len(made._switches(one)) for one in demos.episodes])))

    def lessons(self, dataset: RolloutDataset, best: Sequence[int], tries: Sequence[int]) -> Iterator[Lesson]:
        legs = {number: self._legs(dataset, number) for number in tries}
        for leg in range(self.switches):
            # Only a good try is known to hold what it should, and only a leg that ends in a switch was completed.
            followers = [number for number in (best if leg else tries) if leg < len(legs[number])]
            completed = [legs[number][leg] for number in best if leg + 1 < len(legs[number])]
            for own in (legs[number][leg] for number in followers):
                # In a later leg a try may lead itself, which cuts out any time that it spent waiting.
                if leaders := tuple(leader for leader in completed if leg or leader.episode != own.episode):
                    end = min(own.end + 1, len(dataset.episodes[own.episode].actions))
                    yield Lesson(replace(own, end=end), np.arange(own.start, end), leaders)

    def sample(self, lesson: Lesson, frame: int, speed: float, rng: np.random.Generator) -> Sample:
        """What the try saw at `frame`, with a leader's chunk from the nearest place, and the way over to it."""
        dataset, own = lesson.segment.dataset, lesson.segment.sample(frame, speed, rng)
        leg = lesson.leaders[rng.integers(len(lesson.leaders))]
        leader = dataset.episodes[leg.episode]
        offsets = (leader.states[:, _POSITION] - own.state[_POSITION]) / self.gains
        distances = np.linalg.norm(offsets, axis=1)
        # Of places that are about as near, the last is taken, so that the leader's waiting is not copied.
        on_leg = distances[leg.start : leg.end]
        place = leg.start + int(np.flatnonzero(on_leg <= on_leg.min() + _AS_NEAR * self.near)[-1])
        if distances[place] > self.near:
            place = min(place, max(leg.end - round(_LAST_MOMENT_SECONDS * self.fps), leg.start))
        [chunk] = replace(leg, end=len(leader.actions)).sample(place, speed, rng, False).chunks
        steps, actions = _REJOIN_SECONDS * self.fps / speed, chunk.actions.copy()
        shares = np.clip(steps - np.arange(len(actions)), 0, 1) / steps
        # A try that has strayed far must not be taught to rush back.
        way = offsets[chunk.start] * min(1, self.near * steps * speed / max(distances[chunk.start], self.near))
        actions[:, _POSITION] += shares[:, None] * way
        if (limit := dataset.loader.demos.config.action_limit) is not None:
            actions[:, _POSITION] = actions[:, _POSITION].clip(-limit, limit)
        own.chunks = [replace(chunk, actions=actions)]
        return own

    def _legs(self, dataset: RolloutDataset, number: int) -> list[Segment]:
        """The last one runs to the episode's end. After a grasp that the try had to repeat, no leg can be trusted."""
        episode, settle = dataset.episodes[number], round(_FLUTTER_SECONDS * self.fps)
        sides, switches, steps = self._sides(episode), self._switches(episode), len(episode.actions)
        first = int(np.argmax(np.append((sides != sides[0]).any(axis=1), True)))
        legs = [Segment(dataset, number, 0, first)]
        if not switches or len(switches) > self.switches:
            return legs
        ends = [*switches[1:], steps]
        return legs + [
            Segment(dataset, number, min(at + settle, end - 1), end) for at, end in zip(switches, ends, strict=True)
        ]

    def _switches(self, episode: Demonstration) -> list[int]:
        window = 2 * round(_FLUTTER_SECONDS * self.fps) + 1
        steady = median_filter(self._sides(episode).astype(np.uint8), (window, 1), mode="nearest")
        return (np.flatnonzero((steady[1:] != steady[:-1]).any(axis=1)) + 1).tolist()

    def _sides(self, episode: Demonstration) -> np.ndarray:
        return episode.actions[:, self.grippers] > self.thresholds
