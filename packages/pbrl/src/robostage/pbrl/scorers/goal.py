"""Progress as the closeness of a frame to the references' last frames, in the cells where those agree."""

import numpy as np

_ERROR_FLOOR = 0.1  # closeness says little far from the goal, so it is never trusted entirely
_TINY = 1e-9


class Goal:
    """Made from keyframes (references, phases, cells, channels) of two references or more."""

    def __init__(self, keyframes: np.ndarray) -> None:
        self._goal = keyframes[:, -1].mean(axis=0)
        at_end = keyframes[:, -1].var(axis=0, ddof=1).sum(axis=-1)
        on_the_way = ((keyframes - self._goal) ** 2).mean(axis=(0, 1)).sum(axis=-1)
        # A cell counts when it changes during the task and always ends the same: the object's place, not the arm's.
        self._weights = np.maximum(1 - at_end / (on_the_way + _TINY), 0) ** 4
        self._farthest = max(float(self._distance(keyframes).max(axis=1).mean()), _TINY)

    def closeness(self, frames: np.ndarray) -> np.ndarray:
        """1 at the goal, 0 as far from it as a reference usually gets, and never under -1."""
        return np.maximum(1 - self._distance(frames).astype(np.float64) / self._farthest, -1)

    def _distance(self, frames: np.ndarray) -> np.ndarray:
        return np.linalg.norm(frames - self._goal, axis=-1) @ self._weights


def goal_error(keyframes: np.ndarray) -> float:
    """The mean squared error of closeness on left-out references, where it should rise from below and end at 1."""
    goals = (Goal(np.delete(keyframes, left_out, axis=0)) for left_out in range(len(keyframes)))
    curves = np.stack([goal.closeness(own) for goal, own in zip(goals, keyframes, strict=True)])
    setbacks = np.maximum.accumulate(curves, axis=1) - curves
    if np.mean(curves[:, -1] - curves.min(axis=1)) < _TINY**0.5:
        return np.inf  # the references' endings have nothing in common
    return float(np.mean((1 - curves[:, -1]) ** 2) + np.mean(setbacks**2)) + _ERROR_FLOOR**2
