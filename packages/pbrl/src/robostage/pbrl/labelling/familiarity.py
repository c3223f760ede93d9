"""Whether episodes show the scene that the references show, from the encoder's map."""

from collections.abc import Sequence

import numpy as np

from robostage.pbrl.scorers import Features
from robostage.pbrl.scorers.patch_matching import as_grid

UNFAMILIAR = 0.2
_FRAMES, _WORST_CELLS = 8, 4


def unfamiliarity(episodes: Sequence[Features], references: Sequence[Features]) -> float:
    """0 if the episodes resemble the references as those resemble each other, and about 1 if they are unrelated.

    Only what one side always shows and the other never does is counted. A failure in the same scene therefore does not
    raise it, and neither does a layout that varies from episode to episode.
    """
    ours, theirs = (
        np.stack([as_grid(video.spread(_FRAMES).maps["deep"]) for video in videos]) for videos in (references, episodes)
    )
    cells = ours.reshape(-1, ours.shape[-1])
    unrelated = 2 * cells.var(axis=0).sum() + 1e-9
    within = _distances(ours, ours)
    within[np.diag_indices(len(ours))] = np.inf if len(ours) > 1 else 0
    usual = np.median(within.min(axis=1), axis=0)
    worst = 0.0
    for first, second in ((theirs, ours), (ours, theirs)):
        excess = np.median(_distances(first, second).min(axis=1), axis=0) - usual
        worst = max(worst, float(np.sort(excess, axis=None)[-_WORST_CELLS:].mean()))
    # A few references show few layouts, so more of an ordinary episode is new to them.
    return worst / float(unrelated) / max(2 - len(ours) / 6, 1)


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(first's videos, second's videos, side, side): the nearest that two videos come, within a cell of each place."""
    side = first.shape[2]
    found = np.empty((len(first), len(second), side, side))
    for row, column in np.ndindex(side, side):
        own = first[:, :, row, column]
        window = second[:, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
        near = window.reshape(len(second), -1, own.shape[-1])
        products = np.tensordot(own, near, (2, 2))
        squares = (own**2).sum(axis=2)[..., None, None] + (near**2).sum(axis=2) - 2 * products
        found[:, :, row, column] = squares.min(axis=(1, 3))
    return found
