"""Undoing a small shift of the camera, found from the parts of the scene that never change."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from robostage.pbrl.scorers.patch_matching import as_grid

_REACH = 1 / 8  # of a side
_SHRINKS_TO = 0.6  # a shift counts only if it brings the mismatch below this share of what it was
_CAP = 30  # levels of 255, beyond which a pixel is just different: an arm or an object, and not the background


class Background:
    """Made from pictures of the references, as (frames, cells, 3)."""

    def __init__(self, pictures: np.ndarray) -> None:
        grid = as_grid(pictures)
        self.picture = np.median(grid, axis=0)
        change = np.minimum(np.abs(grid - self.picture).max(axis=-1), _CAP).mean(axis=0) / _CAP
        self._stillness = (1 - change) ** 8

    def shift_of(self, pictures: np.ndarray) -> tuple[float, float]:
        """How far down and right the scene lies in some frames of one video, as shares of a side."""
        picture, side = np.median(as_grid(pictures), axis=0), len(self.picture)
        picture = (picture + 1) / np.median((picture + 1) / (self.picture + 1), axis=(0, 1)) - 1
        reach = round(_REACH * side)
        inner = np.s_[reach : side - reach]

        def mismatch(moved: np.ndarray) -> float:
            difference = np.minimum(np.abs(moved - self.picture[inner, inner]), _CAP)
            return float(np.einsum("yxc,yx->", difference, self._stillness[inner, inner]))

        def at_whole(shift: Sequence[int]) -> float:
            return mismatch(picture[tuple(slice(reach + by, side - reach + by) for by in shift)])

        def at_any(shift: np.ndarray) -> float:
            return mismatch(moved_back(picture[None], shift / side, picture)[0, inner, inner])

        whole = min((np.array(place) - reach for place in np.ndindex(2 * reach + 1, 2 * reach + 1)), key=at_whole)
        best = min((whole + (np.array(place) - 2) / 4 for place in np.ndindex(5, 5)), key=at_any)
        before, after = at_whole((0, 0)), at_any(best)
        # A plain background cannot show a shift. A better fit there only means that the arm was moved out of view.
        can_explain = self._contrast(best / side)[inner, inner].sum() > (before - after) / 2
        if np.abs(best).max() < 0.5 or after >= _SHRINKS_TO * before or not can_explain:
            return 0.0, 0.0
        return float(best[0] / side), float(best[1] / side)

    def _contrast(self, shift: np.ndarray) -> np.ndarray:
        """The mismatch that a shift causes at each pixel by the still parts of the scene alone."""
        both = np.dstack([self.picture, self._stillness])
        moved = moved_back(both[None], -shift, both)[0]
        return np.minimum(np.abs(moved - both)[..., :3], _CAP).sum(axis=-1) * np.minimum(self._stillness, moved[..., 3])


def moved_back(grids: np.ndarray, shift: Sequence[float] | np.ndarray, fill: np.ndarray) -> np.ndarray:
    """(frames, side, side, channels) without their shift. What has left the view is taken from `fill`."""
    if not any(shift):
        return grids
    side = grids.shape[1]
    down, across = (
        ndimage.shift(np.eye(side, dtype=np.float32), (-by * side, 0), order=1, mode="grid-constant") for by in shift
    )
    moved = across @ (down @ grids.reshape(len(grids), side, -1)).reshape(grids.shape)
    return moved + (1 - np.outer(down.sum(axis=1), across.sum(axis=1)))[..., None] * fill
