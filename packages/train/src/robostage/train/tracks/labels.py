"""One episode's labels, and the columns that they fill."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from robostage.train.tracks import columns
from robostage.train.tracks.calibration import Calibration
from robostage.train.tracks.flow import in_image, track_grid
from robostage.train.tracks.gripper import query_points


class Labels(NamedTuple):
    points: np.ndarray  # float32 (steps, window, 39, 2)
    visible: np.ndarray  # bool (steps, window, 39)

    def as_columns(self) -> dict[str, np.ndarray]:
        now = self.points[:, 0]
        return {
            columns.AGENT_GRIPPER_COLUMN: now[:, columns.AGENT_GRIPPER_POINTS],
            columns.WRIST_GRIPPER_COLUMN: now[:, columns.WRIST_GRIPPER_POINTS],
            columns.WRIST_TRACKS_COLUMN: now[:, columns.WRIST_POINTS],
            columns.TARGETS_COLUMN: self.points[:, : columns.PUBLISHED_WINDOW],
            columns.LONG_TARGETS_COLUMN: self.points,
            columns.VISIBILITY_COLUMN: self.visible,
        }


def empty_columns(window: int) -> dict[str, np.ndarray]:
    """Every column with no rows, for its shape and type."""
    shape = (0, window, columns.NUM_POINTS)
    return Labels(np.empty((*shape, 2), np.float32), np.empty(shape, bool)).as_columns()


def label_episode(
    states: np.ndarray, wrist_frames: Iterable[np.ndarray], calibration: Calibration, window: int, max_error: float
) -> Labels:
    length = len(states)
    steps = np.arange(length)[:, None] + np.arange(window)
    points = query_points(states, calibration)[np.minimum(steps, length - 1)]
    visible = in_image(points) & (steps < length)[..., None]
    grid = columns.WRIST_GRID_POINTS
    points[:, :, grid], visible[:, :, grid] = track_grid(wrist_frames, length, window, max_error)
    return Labels(points, visible)
