"""Resamples an episode's actions at the source times that a scheme (`anchored` or `blocks`) chooses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.retime.anchored import AnchoredSchedule
from robostage.core.retime.blocks import BlocksSchedule, find_cuts, zero_still_motion
from robostage.core.retime.motion_limits import PartPath
from robostage.core.retime.settings import RetimeSettings
from robostage.core.robot import rotations
from robostage.core.robot.grippers import grip_changes, gripper_part
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.speeds import check_speed

type Speeds = float | np.ndarray  # one speed, or one for each source step
type Seed = np.random.Generator | int

_ROUNDING = 1e-9
_MAX_CACHED_SPEEDS = 10  # a set of speeds fits, and a continuous range wastes little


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
        parts = (
            _checked_parts(settings.parts, width) if settings.parts else _plain_parts(source.astype(float), settings)
        )
        self._is_delta = _mask(parts, width, "delta")
        if not settings.tracking_lag:
            # Each row holds where the robot already is, so the command that moves it on is in the next row.
            self._source = source = np.where(self._is_delta, source, np.concatenate([source[1:], source[-1:]]))
        values = source.astype(np.float64)
        self._is_copied = _mask(parts, width, "binary_gripper", "flag")
        self._rotations = [part for part in parts if part.is_rotation]
        self._switches, self._grips = _events(values, parts, settings.raw_threshold)

        # Target i is reached at time i + 1. The pose before the first target is unknown, and taken to be that target.
        earlier = np.concatenate([values[:1], values[:-1]])
        motion = np.where(self._is_delta, values, values - earlier)
        for part in self._rotations:
            motion[:, part.columns] = _turns(part, earlier[:, part.columns], values[:, part.columns])
        moves = ~(self._is_copied | _mask(parts, width, "gripper"))
        self._is_lagging = moves & ~self._is_delta & (settings.tracking_lag > 1)
        if settings.scheme == "blocks":
            motion[:, moves] = zero_still_motion(motion[:, moves])
            self._cuts = find_cuts(motion[:, moves], self._switches)

        # The limit in the actions' own precision, so that a source step exactly at the limit is within it.
        limited = settings.scheme == "anchored" and settings.action_limit is not None
        self._limit = float(source.dtype.type(settings.action_limit)) if limited else None
        self._effort = np.abs(motion[:, moves]).max(axis=1, initial=0) / (self._limit or np.inf)
        self._paths = [PartPath.of(part, values) for part in parts if part.has_limits]
        is_slow_enough = all(path.lengths.max() <= (path.part.max_velocity or np.inf) for path in self._paths)
        self._unchanged_at_1x = settings.scheme == "anchored" and self._effort.max() <= 1 and is_slow_enough

        origin = np.where(self._is_delta, 0.0, values[:1])
        self._path = np.concatenate([origin, np.where(self._is_delta, np.cumsum(motion, axis=0), values)])
        self._schedules: dict[float, AnchoredSchedule | BlocksSchedule] = {}

    def episode(self, speed: Speeds, rng: Seed = 0, *, phase: float = 0) -> Retimed:
        """The whole episode at `speed`. `rng`, a generator or a seed, draws the offsets of `blocks`.

        With a `phase`, every step begins that share of a step later, and so falls on other frames.
        """
        return self._retime(0, speed, None, rng, phase)

    def chunk(self, start: int, speed: Speeds, horizon: int, rng: Seed = 0) -> Retimed:
        """`horizon` steps at `speed`. Pair them with the observation at the result's `start`."""
        if not 0 <= start < self.length:
            raise SettingsError(
                f"A chunk cannot start at frame {start}.", f"The episode has frames 0 to {self.length - 1}."
            )
        if horizon < 1:
            raise SettingsError(f"The horizon is {horizon}.", "A chunk needs at least one step.")
        return self._retime(int(start), speed, int(horizon), rng)

    def _retime(self, start: int, speed: Speeds, horizon: int | None, rng: Seed, phase: float = 0) -> Retimed:
        unchanged = not (np.ndim(speed) or phase) and speed == 1 and self._unchanged_at_1x
        if unchanged:
            end = self.length if horizon is None else min(start + horizon, self.length)
            times: np.ndarray = np.arange(start, end + 1, dtype=np.float64)
        elif isinstance(schedule := self._schedule(speed), BlocksSchedule):
            times = schedule.times(start, horizon, np.random.default_rng(rng))
        else:
            times = schedule.times(start, horizon)

        steps = len(times) - 1
        if phase:
            times = np.interp(np.arange(steps + 1) + phase, np.arange(steps + 1), times)
        if horizon is not None and steps < horizon:
            times = np.concatenate([times, np.full(horizon - steps, times[-1])])
        actions = self._actions_between(times)
        if unchanged:
            actions[:steps] = self._source[start : start + steps]  # differences of a running sum would be rounded
        elif self._is_lagging.any():
            assert isinstance(schedule, AnchoredSchedule)
            leading = self._actions_between(self._lead_times(start, schedule, len(actions), phase))
            np.copyto(actions, leading, where=self._is_lagging)
        return Retimed(actions, times[:-1] < self.length, times)

    def _lead_times(self, start: int, schedule: AnchoredSchedule, steps: int, phase: float) -> np.ndarray:
        """The source times of the targets that put a lagging robot where the retimed steps should have it.

        A target leads the robot by the lag, in steps, at any speed. So at half speed it must lead by half the distance.
        """
        extra = self.settings.tracking_lag - 1
        wanted = steps + math.ceil(extra + phase)
        times = schedule.times(start, wanted)
        times = np.concatenate([times, times[-1] + np.arange(1, wanted + 2 - len(times))])  # it settles at 1x
        return (np.interp(np.arange(steps + 1) + extra + phase, np.arange(len(times)), times) - extra).clip(
            0, self.length
        )

    def _schedule(self, speed: Speeds) -> AnchoredSchedule | BlocksSchedule:
        if np.ndim(speed):
            return self._anchored(self._checked_speeds(np.asarray(speed, np.float64)))
        schedule = self._schedules.get(speed := float(speed))
        if schedule is None:
            check_speed(speed)
            schedule = BlocksSchedule(self._cuts, speed) if self.settings.scheme == "blocks" else self._anchored(speed)
            if len(self._schedules) < _MAX_CACHED_SPEEDS:
                self._schedules[speed] = schedule
        return schedule

    def _anchored(self, speed: Speeds) -> AnchoredSchedule:
        return AnchoredSchedule(self._effort, self._switches, self._grips, speed, self.settings, self._paths)

    def _checked_speeds(self, speeds: np.ndarray) -> np.ndarray:
        if self.settings.scheme == "blocks" or speeds.shape != (self.length,):
            raise SettingsError(
                f"Speeds of shape {speeds.shape} cannot retime {self.length} steps by {self.settings.scheme}.",
                "Give one speed or, with the anchored scheme, one for each step.",
            )
        check_speed(speeds.min())
        check_speed(speeds.max())
        return speeds

    def _actions_between(self, times: np.ndarray) -> np.ndarray:
        frames = np.minimum((times + _ROUNDING).astype(np.intp), self.length - 1)
        before, after, share = self._path.take(frames, axis=0), self._path.take(frames + 1, axis=0), times - frames
        poses = before + (after - before) * share[:, None]
        if self._rotations and len(rows := np.flatnonzero((share > _ROUNDING) & (share < 1 - _ROUNDING))):
            for part in self._rotations:
                own = np.ix_(rows, np.array(part.columns))
                poses[own] = rotations.between(part, before[own], after[own], share[rows])
        deltas = poses[1:] - poses[:-1]
        if self._limit is not None:
            deltas = np.minimum(np.maximum(deltas, -self._limit), self._limit)  # removes rounding error, nothing more
        actions = np.where(self._is_delta, deltas, poses[1:]).astype(self._source.dtype)
        np.copyto(actions, self._source.take(frames[:-1], axis=0), where=self._is_copied)
        return actions


def retime_episode(
    actions: ArrayLike, speed: Speeds, settings: RetimeSettings | None = None, *, rng: Seed = 0, **changes: Any
) -> np.ndarray:
    """The (T, width) `actions` of one episode at `speed`, as about T / speed steps.

    Any field of `RetimeSettings` can be given as a keyword, such as `action_limit=1.0` or `gripper_columns=()`.
    """
    return Retimer(actions, (settings or RetimeSettings()).updated(changes)).episode(speed, rng).actions


def retime_chunk(
    actions: ArrayLike,
    start: int,
    speed: Speeds,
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


def _plain_parts(values: np.ndarray, settings: RetimeSettings) -> list[ActionPart]:
    """The parts that the action space and the gripper columns imply, with what this episode's numbers add."""
    width = values.shape[1]
    for column in settings.gripper_columns:
        if not -width <= column < width:
            raise SettingsError(
                f"Gripper column {column} is outside actions that have {width} columns.",
                f"Name columns from 0 to {width - 1}, or none.",
            )
    examined, absolute = settings.raw_threshold is None, settings.action_space == "absolute"
    kind = None if examined else "binary_gripper"
    parts = [gripper_part("gripper", values, (column % width,), kind) for column in settings.gripper_columns]

    def rest() -> tuple[int, ...]:
        return tuple(column for column in range(width) if all(column not in part.columns for part in parts))

    if absolute and examined:
        parts += rotations.find_rotations(values, rest())
        parts += rotations.find_wrapping_angles(values, rest())
    return [*parts, ActionPart("motion", "target" if absolute else "delta", rest())] if rest() else parts


def _checked_parts(parts: Sequence[ActionPart], width: int) -> Sequence[ActionPart]:
    if (columns := sorted(column for part in parts for column in part.columns)) != list(range(width)):
        raise SettingsError(
            f"The parts have the columns {columns}, and the actions have {width}.",
            f"Put each column from 0 to {width - 1} in exactly one part.",
        )
    return parts


def _mask(parts: Sequence[ActionPart], width: int, *kinds: str) -> np.ndarray:
    mask = np.zeros(width, dtype=bool)
    mask[[column for part in parts if part.kind in kinds for column in part.columns]] = True
    return mask


def _events(values: np.ndarray, parts: Sequence[ActionPart], threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which a copied command changes, and those at which a gripper opens or closes."""
    switches, grips = np.zeros((2, len(values)), dtype=bool)
    for part in parts:
        if part.kind == "flag" or (part.kind == "binary_gripper" and threshold is not None):
            steps = (
                np.flatnonzero((np.abs(np.diff(values[:, part.columns], axis=0)) > (threshold or 0)).any(axis=1)) + 1
            )
        elif part.is_gripper:
            steps = grip_changes(values, part)
        else:
            continue
        switches[steps] |= part.kind != "gripper"
        grips[steps] |= part.is_gripper
    return np.flatnonzero(switches), np.flatnonzero(grips)


def _turns(part: ActionPart, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(invalid="raise", divide="raise"):
            return rotations.distances(part, earlier, later)
    except (ValueError, FloatingPointError) as error:
        raise DatasetError(
            f"The action's columns {list(part.columns)} are described as a {part.kind}, and some steps hold none.",
            "Correct the description of that part, or leave out the episodes in which it is all zeros.",
        ) from error
