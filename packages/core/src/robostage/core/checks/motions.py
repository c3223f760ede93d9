"""Checks of an episode's states and actions. They need no description of the robot: other episodes are the standard."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from robostage.core.checks.flags import Flag, Kind, runs_of

FEWEST_TO_COMPARE = 8
_STARTED = 0.15  # of a number's spread
_SWITCHING = 0.6  # of a number's range: a step this large in most episodes is how that number moves
_WELL_PREDICTED = 0.4  # the share of a change's variance that the commands may leave unexplained
_LEAST_IDLE_SECONDS = 1.5
_ODD_LENGTH = 1.8
_TINY = 1e-9

type Motion = tuple[np.ndarray, np.ndarray]  # states and actions, each (steps, width)


class Extreme(NamedTuple):
    """The worst that a measure gets in an episode, and where."""

    value: float
    start: int = 0
    end: int = 0
    column: int = 0


@dataclass(frozen=True)
class MotionMeasures:
    idle_steps: int
    jump: Extreme
    jerk: Extreme
    disagreement: Extreme
    last_state: np.ndarray  # in the state's usual spreads, as is the next
    travel: np.ndarray  # the range that each of its numbers covers


class MotionNorms:
    """What is usual in some episodes of a dataset, against which each episode is then measured."""

    def __init__(self, episodes: Sequence[Motion], rate: float) -> None:
        self._window = max(round(rate / 3), 2)
        joined = [np.hstack(each) for each in episodes]
        low, high = np.quantile(np.concatenate(joined), [0.02, 0.98], axis=0)
        self._state_width = width = episodes[0][0].shape[1]
        spans = high - low
        # A joint that only trembles is measured on the others' scale, or its noise would look like motion.
        for own in (spans[:width], spans[width:]):
            own[:] = np.maximum(own, 0.1 * np.median(own[own > 0]) if own.any() else 1)
        self._middle, self._spans = (low + high) / 2, spans
        self.state_spread = spans[:width] / 4
        largest = [_steps(each).max(axis=0, initial=0) / spans for each in joined]
        self._largest_steps = np.maximum(np.quantile(largest, 0.8, axis=0), 0.05)
        self._is_smooth = self._largest_steps < _SWITCHING
        self._fit_following([each for each in episodes if len(each[0]) > 3 * self._window])

    def measure(self, states: np.ndarray, actions: np.ndarray) -> MotionMeasures:
        joined = np.hstack([states, actions])
        has_moved = (np.abs(states - states[0]) > _STARTED * self.state_spread).any(axis=1)
        steps = _steps(joined) / self._spans
        jumps = np.where(self._is_smooth, steps / self._largest_steps, 0)
        shaking = np.abs(np.diff(joined / self._spans, 3, axis=0))[:, self._is_smooth]
        return MotionMeasures(
            int(has_moved.argmax()) if has_moved.any() else len(states),
            _extreme(jumps, 2),
            self._jerk(shaking),
            self._disagreement(states, actions),
            states[-1] / self.state_spread,
            np.ptp(states, axis=0) / self.state_spread,
        )

    def _jerk(self, shaking: np.ndarray) -> Extreme:
        if not shaking.size:
            return Extreme(0)
        # A median over a second or so, so that one jump is not also taken for jerk.
        size = min(3 * self._window, len(shaking))
        typical = np.median(np.lib.stride_tricks.sliding_window_view(shaking.mean(axis=1), size), axis=1)
        return _extreme(typical[:, None], size + 3)

    def _windows(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each window: the state at its start with the commands before and in it, and how the state changed."""
        scaled, size = (np.hstack([states, actions]) - self._middle) / self._spans, self._window
        now, commands = np.hsplit(scaled, [self._state_width])
        sums = np.cumsum(np.vstack([np.zeros_like(commands[:1]), commands]), axis=0) / size
        rows, half = np.arange(size, len(now) - size), size // 2
        edges = [sums[rows + offset] for offset in (-size, 0, half, size)]
        causes = np.hstack([np.ones((len(rows), 1)), now[rows], *np.diff(edges, axis=0)])
        return causes, now[rows + size] - now[rows]

    def _fit_following(self, episodes: Sequence[Motion]) -> None:
        """Targets and deltas alike make the state's change nearly a linear function of the state and the commands."""
        self._followers: np.ndarray = np.zeros(0, np.intp)
        if not episodes or not episodes[0][1].size:
            return
        causes, changes = (
            np.concatenate(each) for each in zip(*(self._windows(*one) for one in episodes), strict=True)
        )
        stride = len(causes) // 20_000 + 1
        causes, changes = causes[::stride], changes[::stride]
        kept = np.ones(len(causes), bool)
        for _ in range(2):  # the second time without the rows that fit worst, which may be the very faults
            ridge = 1e-6 * len(causes) * np.eye(causes.shape[1])
            self._weights = np.linalg.solve(causes[kept].T @ causes[kept] + ridge, causes[kept].T @ changes[kept])
            errors = changes - causes @ self._weights
            kept = (worst := np.abs(errors).max(axis=1)) <= np.quantile(worst, 0.95)
        self._followers = np.flatnonzero(errors[kept].var(axis=0) < _WELL_PREDICTED * changes[kept].var(axis=0))
        self._usual_errors = np.maximum(np.quantile(np.abs(errors), 0.9, axis=0), 0.1 * changes.std(axis=0) + 1e-3)

    def _disagreement(self, states: np.ndarray, actions: np.ndarray) -> Extreme:
        if not len(self._followers) or len(states) <= 3 * self._window:
            return Extreme(0)
        causes, changes = self._windows(states, actions)
        errors = (np.abs(changes - causes @ self._weights) / self._usual_errors)[:, self._followers]
        worst = _extreme(uniform_filter1d(errors, 2 * self._window, axis=0, mode="constant"), self._window)
        span = worst.start + self._window, worst.end + self._window
        return Extreme(worst.value, *span, int(self._followers[worst.column]))


def _steps(values: np.ndarray) -> np.ndarray:
    """The size of each step. One of nearly a whole turn is an angle that wrapped."""
    steps = np.abs(np.diff(values, axis=0))
    for turn in (2 * np.pi, 360):
        steps = np.where(np.abs(steps - turn) < 0.05 * turn, np.abs(steps - turn), steps)
    return steps


def _extreme(values: np.ndarray, reach: int) -> Extreme:
    """The largest of (rows, columns), with the rows around it that are at least half as large."""
    if not values.size:
        return Extreme(0)
    row, column = np.unravel_index(values.argmax(), values.shape)
    start, end = next(run for run in runs_of(values[:, column] >= values[row, column] / 2) if run[1] > row)
    return Extreme(float(values[row, column]), start, end - 1 + reach, int(column))


def motion_flags(measures: Mapping[int, MotionMeasures], names: Sequence[str], rate: float) -> dict[int, list[Flag]]:
    """`names` are those of the state's numbers, and then of the action's."""
    flags = defaultdict[int, list[Flag]](list)
    if len(measures) < FEWEST_TO_COMPARE:
        return flags
    checks: list[tuple[Kind, float, str]] = [
        ("jump", 2.5, "{name} jumps, by {times:.1f} times the largest step of most episodes"),
        ("jerk", 2.5, "the motion is {times:.1f} times as jerky as in most episodes"),
        (
            "disagreement",
            2.5,
            "{name} does not follow the commands, and is {times:.1f} times as far off as in most episodes",
        ),
    ]
    for kind, least, reason in checks:
        extremes = {number: getattr(each, kind) for number, each in measures.items()}
        usual = max(float(np.quantile([each.value for each in extremes.values()], 0.7)), 1e-3 if kind == "jerk" else 1)
        for number, (value, start, end, column) in extremes.items():
            if value > least * usual:
                flags[number].append(Flag(kind, reason.format(name=names[column], times=value / usual), start, end))
    idle = np.array([each.idle_steps for each in measures.values()])
    longest = np.median(idle) + max(_LEAST_IDLE_SECONDS * rate, 5 * _deviation(idle))
    for number, each in measures.items():
        if each.idle_steps > longest:
            reason = f"the robot stands still for the first {each.idle_steps / rate:.1f} s"
            flags[number].append(Flag("idle start", reason, 0, each.idle_steps))
    return flags


def length_flags(lengths: Mapping[int, int]) -> Iterator[tuple[int, Flag]]:
    """For the episodes of one task."""
    if len(lengths) < FEWEST_TO_COMPARE:
        return
    logs = np.log(list(lengths.values()))
    middle, most = np.median(logs), max(np.log(_ODD_LENGTH), 3.5 * _deviation(logs))
    for (number, length), log in zip(lengths.items(), logs, strict=True):
        if abs(log - middle) > most:
            reason = f"it has {length} frames, and most of its task have about {np.exp(middle):.0f}"
            yield number, Flag("odd length", reason, 0, length)


def ending_flags(
    measures: Mapping[int, MotionMeasures], lengths: Mapping[int, int], names: Sequence[str]
) -> Iterator[tuple[int, Flag]]:
    """For the episodes of one task: those that leave a number of the state where the others never do."""
    if len(measures) < FEWEST_TO_COMPARE:
        return
    states = np.array([each.last_state for each in measures.values()])
    # The narrowest range that holds most of the endings, which a large minority of failures cannot widen.
    ordered, most = np.sort(states, axis=0), int(0.6 * len(states)) + 1
    widths = ordered[most - 1 :] - ordered[: len(states) - most + 1]
    columns, narrowest = np.arange(states.shape[1]), widths.argmin(axis=0)
    low, width = ordered[narrowest, columns], widths[narrowest, columns]
    beyond = np.maximum(low - states, states - low - width) / np.maximum(5 * width, 1)
    # A joint that the task does not use may rest anywhere.
    beyond *= np.median([each.travel for each in measures.values()], axis=0) > 1
    for number, own in zip(measures, beyond, strict=True):
        if own.max() > 1:
            reason = f"{names[own.argmax()]} ends far from where it does in most episodes of its task"
            yield number, Flag("odd ending", reason, lengths[number] - 1, lengths[number])


def _deviation(values: np.ndarray) -> float:
    """A standard deviation that outliers do not inflate."""
    return 1.48 * float(np.median(np.abs(values - np.median(values))))
