"""Comparing pictures patch by patch, so that a small object in the wrong place is not outweighed by all the rest."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_WORST_CELLS = 4
_REACH = 1 / 8  # of a side: how far from a cell its match may lie


def patches(grid: np.ndarray) -> np.ndarray:
    """Overlapping 4x4 patches of (..., side, side, 3) pictures, on a grid of half the side."""
    padded = np.pad(grid, [(0, 0)] * (grid.ndim - 3) + [(1, 1), (1, 1), (0, 0)], mode="edge")
    # numpy documents a tuple of axes, which its stubs leave out.
    windows = sliding_window_view(padded, (4, 4), axis=(-3, -2))[..., ::2, ::2, :, :, :]  # type: ignore[call-overload]
    return windows.reshape(*windows.shape[:-3], -1)


def evenly_lit_patches(pictures: np.ndarray) -> np.ndarray:
    """`patches` of (frames, side, side, 3) pictures, whatever their exposure and white balance."""
    levels = pictures.astype(np.float32) + 1
    return patches(np.sqrt(levels / np.median(levels, axis=(1, 2), keepdims=True)))


def cell_distances(frames: np.ndarray, bank: np.ndarray) -> np.ndarray:
    """Each cell's squared distance to its nearest match in each group, as (frames, cells, groups).

    `frames` is (frames, side, side, channels), and `bank` is (groups, frames, side, side, channels).
    """
    side = frames.shape[1]
    reach = round(_REACH * side)
    known = np.concatenate([-2 * bank, (bank**2).sum(axis=-1, keepdims=True)], axis=-1)
    known = np.ascontiguousarray(known.transpose(2, 3, 1, 0, 4))
    # With a 1 appended to the query, one product gives the squared distance less the query's own norm.
    queries = np.ascontiguousarray(np.concatenate([frames, np.ones_like(frames[..., :1])], -1).transpose(1, 2, 3, 0))
    near = [slice(max(place - reach, 0), place + reach + 1) for place in range(side)]
    found = np.empty((side, side, len(bank), len(frames)), np.float32)
    for row, column in np.ndindex(side, side):
        products = known[near[row], near[column]].reshape(-1, known.shape[-1]) @ queries[row, column]
        products.reshape(-1, len(bank), len(frames)).min(axis=0, out=found[row, column])
    norms = (frames**2).sum(axis=-1).reshape(len(frames), -1, 1)
    return np.maximum(found.reshape(side**2, len(bank), -1).transpose(2, 0, 1) + norms, 0)


def worst_cells(distances: np.ndarray) -> np.ndarray:
    """The mean of the largest few along the last axis."""
    return np.partition(distances, -_WORST_CELLS, axis=-1)[..., -_WORST_CELLS:].mean(axis=-1)
