"""The names and the layout of the point-track columns. Points are (x, y) over the image's width and height."""

import numpy as np

AGENT_GRIPPER_COLUMN = "agentview_mesh_vertices_2d"  # (7, 2)
WRIST_GRIPPER_COLUMN = "wrist_mesh_vertices_2d"  # (7, 2)
WRIST_TRACKS_COLUMN = "wrist_tracks"  # (32, 2): the grid, then the gripper
TARGETS_COLUMN = "track_targets_raw"  # (16, 39, 2): steps t..t+15, the last row repeated past the episode's end
PUBLISHED_COLUMNS = (AGENT_GRIPPER_COLUMN, WRIST_GRIPPER_COLUMN, WRIST_TRACKS_COLUMN, TARGETS_COLUMN)

# Only our labeller writes these two. Their first 16 rows are those of TARGETS_COLUMN.
LONG_TARGETS_COLUMN = "track_targets_long"  # (window, 39, 2)
VISIBILITY_COLUMN = "track_visibility"  # (window, 39) bool: False when out of view, lost, or past the end

PUBLISHED_WINDOW = 16
DEFAULT_WINDOW = 40  # covers 16 steps at 2x, even where retiming goes 25% faster to make up for a gripper dwell

GRID_SIDE = 5
NUM_GRIPPER_POINTS = 7
NUM_POINTS = 39
AGENT_GRIPPER_POINTS = slice(0, 7)
WRIST_GRID_POINTS = slice(7, 32)
WRIST_GRIPPER_POINTS = slice(32, 39)
WRIST_POINTS = slice(7, 39)


def grid_points() -> np.ndarray:
    """Where the grid is launched in the wrist view, as (25, 2), with x varying slowest."""
    ticks = np.linspace(0.1, 0.9, GRID_SIDE)
    return np.stack(np.meshgrid(ticks, ticks, indexing="ij"), axis=-1).reshape(-1, 2).astype(np.float32)
