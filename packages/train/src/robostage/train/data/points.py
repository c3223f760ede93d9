"""Point tracks as the loader needs them: the query points, and where they go over a retimed chunk."""

import math
import shlex
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.train.data.config import DataConfig
from robostage.train.tracks import columns
from robostage.train.tracks.columns import NUM_GRIPPER_POINTS, NUM_POINTS

POINT_DIM = 2 * NUM_POINTS
# The points that lie in each view, in the order of `DataConfig.cameras`.
POINTS_BY_VIEW = (columns.AGENT_GRIPPER_POINTS, columns.WRIST_POINTS)

_QUERY_SHAPES = {
    columns.AGENT_GRIPPER_COLUMN: (NUM_GRIPPER_POINTS, 2),
    columns.WRIST_TRACKS_COLUMN: (NUM_POINTS - NUM_GRIPPER_POINTS, 2),
}
_PLAUSIBLE_COORDINATE = 2.0
_ROUNDING = 1e-6


def require_columns(source: EpisodeSource, config: DataConfig) -> None:
    """Raise unless `source` has the views and the columns that a track stage reads."""
    shapes: dict[str, tuple[int, ...]] = dict(_QUERY_SHAPES)
    if config.include_track_targets:
        targets = _targets_column(source)
        stored = source.columns[targets].shape if targets in source.columns else ()
        window = stored[0] if len(stored) > 1 else columns.PUBLISHED_WINDOW
        shapes[targets] = (window, NUM_POINTS, 2)
        if columns.VISIBILITY_COLUMN in source.columns:
            shapes[columns.VISIBILITY_COLUMN] = (window, NUM_POINTS)
    if any(name not in source.columns for name in shapes):
        missing = [name for name in columns.PUBLISHED_COLUMNS if name not in source.columns]
        raise DatasetError(
            f"This config needs point tracks, and {source.path} lacks the columns {', '.join(missing)}.",
            f"Write a copy that has them with `robostage train tracks {shlex.quote(str(source.path))} OUT`, "
            "and use OUT as the dataset.",
        )
    for name, shape in shapes.items():
        stored = source.columns[name].shape
        if stored not in (shape, (*shape[:-2], math.prod(shape[-2:]))):
            raise DatasetError(
                f"Column {name!r} of {source.path} has the wrong shape: expected {shape}, actual {stored}.",
                "Label the dataset again with `robostage train tracks`.",
            )
    if len(config.cameras or ()) < len(POINTS_BY_VIEW):
        raise DatasetError(
            f"Point tracks lie in two views, and only the camera {', '.join(config.cameras or ())} is in use.",
            "Name the agent view and then the wrist view with --data.cameras.",
        )


def read_queries(episode: Episode) -> np.ndarray:
    """The 39 points of each frame as (T, 78) float32. NaN stays, to mark a point that has no position."""
    queries = np.hstack([episode.column(name).reshape(episode.length, -1) for name in _QUERY_SHAPES], dtype=np.float32)
    queries[~np.isfinite(queries)] = np.nan
    if np.mean(np.abs(queries) > _PLAUSIBLE_COORDINATE) > 0.5:
        raise DatasetError(
            f"The points of {episode} reach {np.nanmax(queries):.4g}, so they seem to be in pixels.",
            "Divide x by the image's width and y by its height, or label again with `robostage train tracks`.",
        )
    return queries


@dataclass(frozen=True)
class TrackWindows:
    """For each frame of an episode, its points over the next W source steps. Row 0 is the frame itself."""

    points: np.ndarray  # (T, W, 39, 2), finite
    visible: np.ndarray  # (T, W, 39), false where a point is lost or the episode is over

    @classmethod
    def read(cls, episode: Episode) -> Self:
        length = episode.length
        points = episode.column(_targets_column(episode.source)).astype(np.float32, copy=False)
        points = points.reshape(length, -1, NUM_POINTS, 2)
        if columns.VISIBILITY_COLUMN in episode.source.columns:
            usable = np.isfinite(points)
            visible = episode.column(columns.VISIBILITY_COLUMN).reshape(points.shape[:3]) > 0.5
        else:
            usable = (points >= 0) & (points <= 1)
            visible = np.ones(points.shape[:3], bool)
        visible &= usable[..., 0] & usable[..., 1]
        visible &= (np.arange(length)[:, None] + np.arange(points.shape[1]) < length)[..., None]
        return cls(np.nan_to_num(points, nan=0.0, posinf=0.0, neginf=0.0), visible)

    @staticmethod
    def bytes_per_frame(source: EpisodeSource) -> int:
        return math.prod(source.columns[_targets_column(source)].shape) * 9 // 2

    def at(self, frame: int, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points of `frame` at these source times after it, as (..., 39, 2), and which of them are known.

        Points move in straight lines between rows, and are known only where both rows are.
        """
        last = self.points.shape[1] - 1
        within = np.minimum(offsets, last)
        before, after = (within + _ROUNDING).astype(np.intp), np.ceil(within - _ROUNDING).astype(np.intp)
        points, visible = self.points[frame], self.visible[frame]
        share = (within - before)[..., None, None]
        known = visible[before] & visible[after] & (offsets <= last + _ROUNDING)[..., None]
        return points[before] + share * (points[after] - points[before]), known


def sample_displacements(episode: Episode, queries: np.ndarray) -> np.ndarray:
    """(T, 78): how far each frame's points move at 1x, or NaN where lost. Frames take the window's rows in turn."""
    windows = TrackWindows.read(episode)
    frames = np.arange(episode.length)
    rows = frames % min(windows.points.shape[1], columns.PUBLISHED_WINDOW)
    moved = np.where(windows.visible[frames, rows, :, None], windows.points[frames, rows], np.nan)
    return moved.reshape(queries.shape) - queries


def _targets_column(source: EpisodeSource) -> str:
    return columns.LONG_TARGETS_COLUMN if columns.LONG_TARGETS_COLUMN in source.columns else columns.TARGETS_COLUMN
