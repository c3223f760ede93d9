"""The `anchored` scheme: steps that start at any frame and cover about `speed` source steps each.

Each source step is given a duration in retimed steps: 1/speed, or longer if it would exceed the action limit or is in
the dwell after a gripper switch. The running sum of these durations is the clock. No retimed step may span a cut (a
gripper switch, or either end of a dwell), and between two cuts the steps are evenly spaced on the clock.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from robostage.core.retime.motion_limits import PartPath, within_limits
from robostage.core.retime.settings import RetimeSettings

_ROUNDING = 1e-9


class AnchoredSchedule:
    """Where the steps of one episode fall at one speed, or at a speed for each of its steps.

    `effort` is each source step's largest motion as a share of the action limit, `switches` are the steps whose
    copied command differs from the one before, and `grips` are those at which a dwell starts.
    `paths` are those of the parts that have limits.
    """

    def __init__(
        self,
        effort: np.ndarray,
        switches: np.ndarray,
        grips: np.ndarray,
        speed: float | np.ndarray,
        settings: RetimeSettings,
        paths: Sequence[PartPath],
    ) -> None:
        length = len(effort)
        dwelling = np.zeros(length, dtype=bool)
        if np.max(speed) > 1:
            for grip in grips:
                dwelling[grip : grip + settings.gripper_dwell] = True
        shortest = np.maximum(effort, dwelling)
        for path in paths:
            shortest = np.maximum(shortest, path.lengths / (path.part.max_velocity or np.inf))
        if not isinstance(speed, np.ndarray):
            speed = _free_speed(speed, length, int(dwelling.sum()), settings.catch_up)
        durations = np.maximum(shortest, 1 / speed)
        if paths:
            durations = 1 / within_limits(1 / durations, paths)

        # A cut at both ends of a dwell keeps its steps exactly as they were recorded.
        dwell_ends = np.flatnonzero(dwelling[:-1] != dwelling[1:]) + 1
        self._cuts: list[int] = sorted({0, *switches.tolist(), *dwell_ends.tolist(), length})
        self._clock = np.concatenate([[0.0], np.cumsum(durations)])
        self._frames = np.arange(length + 1, dtype=np.float64)
        # How far the durations from each frame to the next cut may shrink: 1 is not at all, and 0.5 is to a half.
        self._min_scale = shortest / durations
        for first, end in pairwise(self._cuts):
            self._min_scale[first:end] = np.maximum.accumulate(self._min_scale[first:end][::-1])[::-1]

    def times(self, start: int, max_steps: int | None) -> np.ndarray:
        """The source times that bound the steps from frame `start` on: to the end, or `max_steps` of them."""
        wanted = math.inf if max_steps is None else max_steps + 1
        origin = self._clock.item(start)
        ticks: list[float] = []
        first = start
        for end in self._cuts[bisect_right(self._cuts, start) :]:
            begins, ends = self._clock.item(first), self._clock.item(end)
            # Steps are counted from the chunk's start, so that rounding errors do not add up from cut to cut.
            on_time = math.floor(ends - origin + 0.5 + _ROUNDING) - len(ticks)
            fewest = math.ceil((ends - begins) * self._min_scale.item(first) - _ROUNDING)
            count = max(on_time, fewest, 1)
            tick = (ends - begins) / count
            ticks += [begins + tick * step for step in range(int(min(count, wanted - len(ticks))))]
            if len(ticks) == wanted:
                break
            first = end
        else:
            ticks.append(self._clock.item(-1))
        return np.interp(ticks, self._clock, self._frames)


def _free_speed(speed: float, length: int, dwelling: int, catch_up: float) -> float:
    """The speed outside the dwells at which the whole episode takes length / speed, if `catch_up` allows it."""
    fastest = speed * (1 + catch_up)
    free, time_left = length - dwelling, length / speed - dwelling
    if not dwelling:
        return speed
    return fastest if time_left * fastest <= free else free / time_left
