"""A camera that shows nothing, or nothing new, earns no progress, whatever a scorer makes of it."""

import numpy as np

from robostage.core.checks.cameras import BLANK_CONTRAST, DARK, STILL


def without_dead_progress(curves: np.ndarray, pixels: np.ndarray | None) -> np.ndarray:
    """Progress is 0 until the first live frame, and stays as it was through any later dead ones.

    `pixels` is a small copy of each frame, as (frames, cells, 3).
    """
    if pixels is None:
        return curves
    is_live = (np.ptp(pixels, axis=1).max(axis=1) > BLANK_CONTRAST) & (pixels.max(axis=(1, 2)) > DARK)
    if is_live.sum() > 1 and np.ptp(pixels[is_live], axis=0).max() <= 2 * STILL:
        is_live[:] = False  # frozen throughout
    if is_live.all():
        return curves
    # The value before the first frame is at place 0.
    latest = np.maximum.accumulate(np.where([is_live[0], *is_live], np.arange(curves.shape[1]), -1))
    return np.where(latest < 0, 0, curves[:, latest])
