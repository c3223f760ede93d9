"""Resamples an episode's actions at the source times that a scheme (`anchored` or `blocks`) chooses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robostage.core.errors import DatasetError, SettingsError
from robostage.train.retime.anchored import AnchoredSchedule
from robostage.train.retime.blocks import BlocksSchedule, find_cuts, zero_still_motion
from robostage.train.retime.settings import RetimeSettings, check_speed

type Seed = np.random.Generator | int

_ROUNDING = 1e-9
_MAX_CACHED_SPEEDS = 32


@dataclass(frozen=True, slots=True)
class Retimed:
    """N retimed steps.

    Attributes:
        actions: (N, width), in the source's float type. Padding stands still and keeps the last gripper command.
        valid: (N,), false for the padding past the episode's end.
        times: (N + 1,). Step k runs from source time `times[k]` to `times[k + 1]`, where frame i is at time i and an
            episode of T steps ends at time T. Padding stays at T.
    """

    actions: np.ndarray
    valid: np.ndarray
    times: np.ndarray

    @property
    def start(self) -> int:
        """The frame that these actions follow. With `blocks` it can lie before the frame that was asked for."""
        return int(self.times[0])


class Retimer:
    """One episode's actions, ready to be retimed many times. A loader keeps one for each episode."""

    def __init__(self, actions: ArrayLike, settings: RetimeSettings | None = None) -> None:
        self.settings = settings = settings or RetimeSettings()
        self._source = source = _checked(actions)
        self.length, width = source.shape
        self._is_gripper = is_gripper = _gripper_mask(settings.gripper_columns, width)
        self._absolute = settings.action_space == "absolute"

        values = source.astype(np.float64)
        jumps = np.abs(np.diff(values[:, is_gripper], axis=0)) > settings.switch_threshold
        self._switches = np.flatnonzero(jumps.any(axis=1)) + 1
        # Target i is reached at time i + 1. The pose before the first target is unknown, and taken to be that target.
        motion = np.diff(values, axis=0, prepend=values[:1]) if self._absolute else values
        if settings.scheme == "blocks":
            cleaned = zero_still_motion(motion[:, ~is_gripper])
            self._cuts = find_cuts(cleaned, self._switches)
            if not self._absolute:
                motion[:, ~is_gripper] = cleaned

        # The limit in the actions' own precision, so that a source step exactly at the limit is within it.
        limited = settings.scheme == "anchored" and settings.action_limit is not None
        self._limit = float(source.dtype.type(settings.action_limit)) if limited else None
        self._effort = np.abs(motion[:, ~is_gripper]).max(axis=1, initial=0) / (self._limit or np.inf)
        self._unchanged_at_1x = settings.scheme == "anchored" and self._effort.max() <= 1

        origin = values[:1] if self._absolute else np.zeros((1, width))
        self._path = np.concatenate([origin, values if self._absolute else np.cumsum(motion, axis=0)])
        self._schedules: dict[float, AnchoredSchedule | BlocksSchedule] = {}

    def episode(self, speed: float, rng: Seed = 0) -> Retimed:
        """The whole episode at `speed`. `rng`, a generator or a seed, draws the offsets of `blocks`."""
        return self._retime(0, speed, None, rng)

    def chunk(self, start: int, speed: float, horizon: int, rng: Seed = 0) -> Retimed:
        """`horizon` steps at `speed`. Pair them with the observation at the result's `start`."""
        if not 0 <= start < self.length:
            raise SettingsError(
                f"A chunk cannot start at frame {start}.", f"The episode has frames 0 to {self.length - 1}."
            )
        if horizon < 1:
            raise SettingsError(f"The horizon is {horizon}.", "A chunk needs at least one step.")
        return self._retime(int(start), speed, int(horizon), rng)

    def _retime(self, start: int, speed: float, horizon: int | None, rng: Seed) -> Retimed:
        unchanged = speed == 1 and self._unchanged_at_1x
        if unchanged:
            end = self.length if horizon is None else min(start + horizon, self.length)
            times = np.arange(start, end + 1, dtype=np.float64)
        elif isinstance(schedule := self._schedule(float(speed)), BlocksSchedule):
            times = schedule.times(start, horizon, np.random.default_rng(rng))
        else:
            times = schedule.times(start, horizon)

        steps = len(times) - 1
        if horizon is not None and steps < horizon:
            times = np.concatenate([times, np.full(horizon - steps, times[-1])])
        actions = self._actions_between(times)
        if unchanged:
            actions[:steps] = self._source[start : start + steps]  # differences of a running sum would be rounded
        return Retimed(actions, times[:-1] < self.length, times)

    def _schedule(self, speed: float) -> AnchoredSchedule | BlocksSchedule:
        schedule = self._schedules.get(speed)
        if schedule is None:
            check_speed(speed)
            if self.settings.scheme == "blocks":
                schedule = BlocksSchedule(self._cuts, speed)
            else:
                schedule = AnchoredSchedule(self._effort, self._switches, speed, self.settings)
            if len(self._schedules) < _MAX_CACHED_SPEEDS:
                self._schedules[speed] = schedule
        return schedule

    def _actions_between(self, times: np.ndarray) -> np.ndarray:
        frames = np.minimum((times + _ROUNDING).astype(np.intp), self.length - 1)
        before = self._path.take(frames, axis=0)
        poses = before + (self._path.take(frames + 1, axis=0) - before) * (times - frames)[:, None]
        motion = poses[1:] if self._absolute else poses[1:] - poses[:-1]
        if self._limit is not None and not self._absolute:
            motion = np.minimum(np.maximum(motion, -self._limit), self._limit)  # removes rounding error, nothing more
        actions = motion.astype(self._source.dtype)
        np.copyto(actions, self._source.take(frames[:-1], axis=0), where=self._is_gripper)
        return actions


def retime_episode(
    actions: ArrayLike, speed: float, settings: RetimeSettings | None = None, *, rng: Seed = 0, **changes: Any
) -> np.ndarray:
    """The (T, width) `actions` of one episode at `speed`, as about T / speed steps.

    Any field of `RetimeSettings` can be given as a keyword, such as `action_limit=1.0` or `gripper_columns=()`.
    """
    return Retimer(actions, (settings or RetimeSettings()).updated(changes)).episode(speed, rng).actions


def retime_chunk(
    actions: ArrayLike,
    start: int,
    speed: float,
    horizon: int,
    settings: RetimeSettings | None = None,
    *,
    rng: Seed = 0,
    **changes: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """`horizon` steps at `speed` from frame `start` of an episode, and the mask of those that are not padding.

    Keywords are those of `retime_episode`. A `blocks` chunk may begin before `start`: `Retimer.chunk` says where.
    """
    chunk = Retimer(actions, (settings or RetimeSettings()).updated(changes)).chunk(start, speed, horizon, rng)
    return chunk.actions, chunk.valid


def _checked(actions: ArrayLike) -> np.ndarray:
    values = np.asarray(actions)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "fiu":
        raise DatasetError(
            f"The actions are {values.dtype} of shape {values.shape}.",
            "Retiming needs numbers of shape (steps, width), with at least one step.",
        )
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise DatasetError(
            f"The action at step {np.argmin(finite)} is NaN or infinite.", "Repair that episode, or leave it out."
        )
    return values.astype(values.dtype if values.dtype.kind == "f" else np.float64)


def _gripper_mask(columns: tuple[int, ...], width: int) -> np.ndarray:
    mask = np.zeros(width, dtype=bool)
    for column in columns:
        if not -width <= column < width:
            raise SettingsError(
                f"Gripper column {column} is outside actions that have {width} columns.",
                f"Name columns from 0 to {width - 1}, or none.",
            )
        mask[column] = True
    return mask
