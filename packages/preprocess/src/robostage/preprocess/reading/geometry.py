"""Frames of any size to Ctrl-World's 320x192."""

import cv2
import numpy as np

from robostage.preprocess.settings import Fit

HEIGHT, WIDTH = 192, 320


def centred_window(height: int, width: int, shape: tuple[int, int]) -> tuple[slice, slice]:
    """The rows and columns of the largest centred window of a picture that has the proportions of `shape`."""
    rows = min(height, max(1, round(width * shape[0] / shape[1])))
    columns = width if rows < height else min(width, max(1, round(height * shape[1] / shape[0])))
    top, left = (height - rows) // 2, (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def fit_frame(frame: np.ndarray, fit: Fit, out: np.ndarray | None = None) -> np.ndarray:
    """A uint8 frame as (192, 320, 3): its centre with `crop`, or all of it between black bars with `pad`."""
    if out is None:
        out = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    height, width = frame.shape[:2]
    if fit == "crop":
        centre = frame[centred_window(height, width, (HEIGHT, WIDTH))]
        cv2.resize(centre, (WIDTH, HEIGHT), dst=out, interpolation=cv2.INTER_CUBIC)
    else:
        out[:] = 0
        picture = out[centred_window(HEIGHT, WIDTH, (height, width))]
        picture[:] = cv2.resize(frame, (picture.shape[1], picture.shape[0]), interpolation=cv2.INTER_CUBIC)
    return out
