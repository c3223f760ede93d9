"""Slowing a speed that changes along an episode, until each part is within its velocity and acceleration limits.

A part's velocity is the length of its step, and its acceleration is the length of the change between two steps.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import uniform_filter1d

from robostage.core.robot import rotations
from robostage.core.robot.parts import ActionPart

_SMOOTHED_STEPS = 5  # a tremor of the hand is no turn of its path
_USUAL_PEAK = 0.99  # the quantile that stands for the demonstrations' largest, which a single glitch cannot move
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class PartPath:
    """For each source step, how far the part moves, and how much that step differs from its neighbours."""

    part: ActionPart
    lengths: np.ndarray
    changes: np.ndarray
    turns: np.ndarray  # the share of those changes that is across the path, which only a lower speed can reduce

    @classmethod
    def of(cls, part: ActionPart, actions: np.ndarray) -> "PartPath":
        steps = _steps(part, actions)
        smooth = uniform_filter1d(steps, _SMOOTHED_STEPS, axis=0, mode="nearest")
        change = np.gradient(smooth, axis=0) if len(smooth) > 1 else np.zeros_like(smooth)
        direction = smooth / np.maximum(np.linalg.norm(smooth, axis=1, keepdims=True), _TINY)
        across = change - direction * (change * direction).sum(axis=1, keepdims=True)
        return cls(part, *(np.linalg.norm(each, axis=1) for each in (steps, change, across)))


def _steps(part: ActionPart, actions: np.ndarray) -> np.ndarray:
    own = actions[:, part.columns].astype(np.float64)
    earlier = np.concatenate([own[:1], own[:-1]])
    if part.is_rotation:
        return rotations.distances(part, earlier, own)
    return own if part.kind == "delta" else own - earlier


def rms_acceleration(parts: Iterable[ActionPart], actions: np.ndarray) -> float | None:
    """The root mean square of the change from one step's motion to the next's, in the actions' units."""
    changes = [np.diff(_steps(part, actions)[1:], axis=0) for part in moving_parts(parts)]
    return float(np.sqrt((np.hstack(changes) ** 2).sum(axis=1).mean())) if changes and len(actions) > 2 else None


def moving_parts(parts: Iterable[ActionPart]) -> list[ActionPart]:
    return [part for part in parts if part.is_pose or part.kind == "delta"]


def with_measured_limits(
    parts: Sequence[ActionPart], episodes: Sequence[np.ndarray], velocity: float, acceleration: float
) -> tuple[ActionPart, ...]:
    """`parts`, where each limit that is not set is a multiple of the largest in these episodes' actions."""
    limited = {}
    for part in moving_parts(parts):
        paths = [PartPath.of(part, actions) for actions in episodes]
        fastest = np.quantile(np.concatenate([path.lengths for path in paths]), _USUAL_PEAK)
        sharpest = np.quantile(np.concatenate([path.changes for path in paths]), _USUAL_PEAK)
        limited[part.name] = replace(
            part,
            max_velocity=part.max_velocity or float(velocity * fastest) or None,
            max_acceleration=part.max_acceleration or float(acceleration * sharpest) or None,
        )
    return tuple(limited.get(part.name, part) for part in parts)


def within_limits(speeds: np.ndarray, paths: Sequence[PartPath]) -> np.ndarray:
    """The highest speeds, up to those given, that keep every part within its limits.

    Only the velocity limit can hold a step below 1x, since the robot has already followed the demonstration itself.
    """
    least = np.minimum(speeds, 1)
    for path in paths:
        if path.part.max_velocity:
            speeds = np.minimum(speeds, path.part.max_velocity / np.maximum(path.lengths, _TINY))
        if path.part.max_acceleration:
            on_curves = np.sqrt(path.part.max_acceleration / np.maximum(path.turns, _TINY))
            speeds = np.minimum(speeds, np.maximum(on_curves, least))
    # Slowing down for one part can ask more of another, so with several there is a second pass.
    for path in list(paths) * min(len(paths), 2):
        if path.part.max_acceleration:
            speeds = np.minimum(speeds, np.maximum(_reachable(speeds, path, path.part.max_acceleration), least))
    return speeds


def _reachable(speeds: np.ndarray, path: PartPath, acceleration: float) -> np.ndarray:
    """Over a distance d, the square of the velocity can change by at most 2 a d, forwards and backwards."""
    squared = (speeds * path.lengths) ** 2
    allowance = 2 * acceleration * (np.cumsum(path.lengths) - path.lengths / 2)
    # The robot starts from rest.
    rising = np.minimum(np.minimum.accumulate(squared - allowance), 0) + allowance
    falling = np.minimum.accumulate((squared + allowance)[::-1])[::-1] - allowance
    velocities = np.sqrt(np.maximum(np.minimum(rising, falling), 0))
    return np.divide(velocities, path.lengths, out=speeds.astype(np.float64), where=path.lengths > _TINY)
