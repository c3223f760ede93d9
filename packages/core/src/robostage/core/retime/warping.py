"""Which step of one demonstration stands for each step of another, by dynamic time warping of their motions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.ndimage import uniform_filter1d

from robostage.core.episodes import evenly_spread
from robostage.core.robot.description import Robot
from robostage.core.robot.recording import Recording

_MOST_STEPS = 150
_LONGEST_STRIDE = 3
_STRIDE_COST = 0.05
_GRIPPER_WEIGHT = 3.0  # a gripper's switches are the surest landmarks


@dataclass(frozen=True, eq=False)
class MotionFeatures:
    """Turns an episode into rows that can be compared: its state, the direction of its motion and its grippers."""

    robot: Robot
    state_scale: np.ndarray

    @classmethod
    def of(cls, robot: Robot, recording: Recording) -> Self:
        spread = recording.states.std(axis=0)
        return cls(robot, np.divide(1, spread * np.sqrt(len(spread)), out=np.zeros_like(spread), where=spread > 0))

    def __call__(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        deltas, targets = self.robot.columns_of("delta"), self.robot.columns_of("target")
        steps = np.hstack([actions[:, deltas], np.diff(actions[:, targets], axis=0, prepend=actions[:1, targets])])
        steps = uniform_filter1d(steps, 3, axis=0, mode="nearest")
        lengths = np.linalg.norm(steps, axis=1, keepdims=True)
        directions = steps / np.maximum(lengths + 0.2 * lengths.mean(), 1e-12)
        grippers = list(self.robot.gripper_columns)
        spans = np.array([self.robot.motions[column].high - self.robot.motions[column].low for column in grippers])
        openings = actions[:, grippers] / np.where(spans > 0, spans, 1) / np.sqrt(max(len(grippers), 1))
        return np.hstack([states * self.state_scale, directions, _GRIPPER_WEIGHT * openings])


def matching_steps(features: np.ndarray, example: np.ndarray) -> tuple[np.ndarray, float]:
    """For each row of `features` the step of `example` that it stands for, and the mean cost of that match."""
    count = min(max(len(features), len(example)), _MOST_STEPS)
    own = np.linspace(0, len(features) - 1, count).round().astype(int)
    theirs = np.array(evenly_spread(len(example), count))
    costs = ((features[own, None] - example[theirs]) ** 2).sum(axis=2)
    penalties = _STRIDE_COST * np.abs(np.arange(_LONGEST_STRIDE, -1, -1) - 1)
    totals = np.full(_LONGEST_STRIDE + len(theirs), np.inf)
    totals[_LONGEST_STRIDE] = costs[0, 0]
    before = np.lib.stride_tricks.sliding_window_view(totals, _LONGEST_STRIDE + 1)
    strides = np.zeros(costs.shape, np.intp)
    for row in range(1, count):
        options = before + penalties
        strides[row] = _LONGEST_STRIDE - options.argmin(axis=1)
        totals[_LONGEST_STRIDE:] = options.min(axis=1) + costs[row]
    places = np.full(count, len(theirs) - 1)
    for row in range(count - 1, 0, -1):
        places[row - 1] = places[row] - strides[row, places[row]]
    steps = np.interp(np.arange(len(features)), own, theirs[places]).round().astype(np.intp)
    return steps, float(totals[-1] / count)
