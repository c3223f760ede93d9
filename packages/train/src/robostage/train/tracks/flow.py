"""Follows a grid of points through a video by dense optical flow (OpenCV's DIS), dropping those it cannot trust."""

from collections.abc import Iterable

import cv2
import numpy as np

from robostage.train.tracks.columns import grid_points

WORKING_SIZE = 256  # frames are scaled until their longer side is this, so `max_error` suits any image size
_SHORTEST_SIDE = 64


def _prepare(frame: np.ndarray) -> np.ndarray:
    scale = WORKING_SIZE / max(frame.shape[:2])
    size = [max(_SHORTEST_SIDE, round(side * scale)) for side in frame.shape[1::-1]]
    gray = cv2.cvtColor(np.ascontiguousarray(frame), cv2.COLOR_RGB2GRAY)
    return cv2.resize(gray, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def _flow_at(flow: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return cv2.remap(flow, pixels.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def track_grid(
    frames: Iterable[np.ndarray], length: int, window: int, max_error: float
) -> tuple[np.ndarray, np.ndarray]:
    """Launch the grid at each of `length` RGB frames and follow it for `window` steps, the launch included.

    Returns points (length, window, 25, 2) and whether each is still followed (length, window, 25). A point is lost
    for good when it leaves the image, or when flowing it forwards and back misses by more than `max_error` pixels,
    as happens where something covers it. Lost points, and all points past the last frame, stay where they were.
    """
    grid = grid_points()
    points = np.tile(grid, (length, window, 1, 1))
    followed = np.zeros(points.shape[:-1], bool)
    followed[:, 0] = True
    # The flow between two frames is computed once and moves the grids of all launches, so a longer window is no slower.
    estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(1)
    before = None
    for now, after in zip(range(length), map(_prepare, frames), strict=True):
        if before is not None:
            size = np.array(after.shape[::-1])
            launches = np.arange(max(0, now - window + 1), now)
            ages = now - launches
            last = points[launches, ages - 1]
            forward = _flow_at(estimator.calc(before, after, None), last * size - 0.5)
            moved = last + forward / size
            backward = _flow_at(estimator.calc(after, before, None), moved * size - 0.5)
            trusted = (np.linalg.norm(forward + backward, axis=-1) <= max_error) & in_image(moved)
            followed[launches, ages] = trusted = trusted & followed[launches, ages - 1]
            points[launches, ages] = np.where(trusted[..., None], moved, last)
        before = after
    for launch in range(max(0, length - window + 1), length):
        points[launch, length - launch :] = points[launch, length - launch - 1]
    return points, followed


def in_image(points: np.ndarray) -> np.ndarray:
    return (points.min(axis=-1) >= 0) & (points.max(axis=-1) <= 1)
