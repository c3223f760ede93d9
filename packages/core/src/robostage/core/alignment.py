"""Which frame of a video belongs to each row, where the two are not equally many.

If there are equally many, each row gets one frame and the timestamps are ignored, since GR00T's start at 1/fps and a
real arm's drift. For the same reason, timestamps are used only if they lie on the frame rate's grid or span the video.
"""

import numpy as np

_OFF_GRID = 0.1  # of a step
_RATE_TOLERANCE = 0.02


def frames_for_rows(
    seconds: np.ndarray, rows: int, fps: float, timestamps: np.ndarray | None, frame_numbers: np.ndarray | None
) -> np.ndarray | None:
    """For each row, its place in `seconds`, the times of the episode's frames. None if a row has no frame.

    `timestamps` and `frame_numbers` are the rows' own, where the dataset has them.
    """
    if len(seconds) == rows:
        return np.arange(rows)
    if len(seconds) < 2:
        return None
    # One extra frame is the picture after the last action, or that of a removed row. So the video's rate is ignored.
    times = np.arange(rows + 1.0) if len(seconds) == rows + 1 else (seconds - seconds[0]) * fps
    period = float(np.median(np.diff(times)))
    if abs(period - 1) < _RATE_TOLERANCE:
        times, period = times / period, 1.0
    ticks = None if timestamps is None else _if_increasing(timestamps * fps)
    steps = _row_steps(rows, ticks, _if_increasing(frame_numbers), times[-1] + period, same_rate=period == 1)
    if steps[0] < 0 or steps[-1] > times[-1] + 0.99 * period:
        steps = steps - steps[0]  # the clock did not start with this video
    # Half way between two frames, a row takes the earlier, which is the one that had been seen.
    nearest = ((times[:-1] + times[1:]) / 2 + 1e-3 * period).searchsorted(steps)
    return nearest if np.abs(times[nearest] - steps).max() < 0.99 * period else None


def _if_increasing(values: np.ndarray | None) -> np.ndarray | None:
    return values if values is not None and np.isfinite(values).all() and (np.diff(values) > 0).all() else None


def _row_steps(
    rows: int, ticks: np.ndarray | None, numbers: np.ndarray | None, duration: float, *, same_rate: bool
) -> np.ndarray:
    """When each row was recorded, in steps of 1/fps from the video's start."""
    in_a_row = np.arange(rows)
    on_grid = ticks is not None and np.abs(ticks - ticks[0] - np.rint(ticks - ticks[0])).max() < _OFF_GRID
    is_numbered = numbers is not None and not np.array_equal(numbers, in_a_row)
    if ticks is not None and on_grid:
        has_gaps = ticks[-1] - ticks[0] > rows - 0.5
        if has_gaps or ticks[0] > 1.5:
            # A first timestamp of 1/fps means a late clock if the row's frame_index is 0, and otherwise a removed row.
            starts_late = abs(ticks[0] - 1) < _OFF_GRID and numbers is not None and numbers[0] == 0
            return ticks - 1 if starts_late else ticks
    if numbers is not None and is_numbered and (same_rate or not on_grid):
        return numbers
    if ticks is not None and not on_grid and abs(duration - rows) > 1.5 and abs(ticks[-1] + 1 - duration) <= 1.5:
        return ticks
    return in_a_row
