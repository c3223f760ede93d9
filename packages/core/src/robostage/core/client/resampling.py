"""A policy's actions at the rate of a loop that is faster or slower than its own."""

from collections.abc import Callable

import numpy as np

from robostage.core.robot import rotations
from robostage.core.robot.description import Robot

_ROUNDING = 1e-9


class Resampler:
    """Each tick of the loop lasts `pace` of the policy's steps."""

    def __init__(self, robot: Robot, pace: float) -> None:
        self._robot, self._pace = robot, pace
        self._summed = [column for column in robot.columns_of("delta") if column not in robot.velocity_columns]
        self._blended = robot.columns_of("target", "gripper")
        self.reset()

    def reset(self) -> None:
        self._steps: tuple[np.ndarray, np.ndarray] | None = None  # the action before, and the one under way
        self._done = 1.0  # how much of that one has run

    def __call__(self, next_action: Callable[[], np.ndarray | None]) -> np.ndarray | None:
        if self._pace == 1:
            return next_action()
        left, moved = self._pace, np.zeros(len(self._summed))
        while left > _ROUNDING:
            if self._steps is None or self._done > 1 - _ROUNDING:
                if (action := next_action()) is None:
                    self.reset()
                    return None
                self._steps, self._done = (self._steps[1] if self._steps else action, action), 0.0
            share = min(left, 1 - self._done)
            self._done, left, moved = self._done + share, left - share, moved + share * self._steps[1][self._summed]
        assert self._steps is not None
        before, now = self._steps
        action = now.copy()
        action[self._summed] = moved
        action[self._blended] = (before + self._done * (now - before))[self._blended]
        for part in (part for part in self._robot.parts if part.is_rotation):
            own = list(part.columns)
            action[own] = rotations.between(part, before[None, own], now[None, own], np.array([self._done]))[0]
        return action
