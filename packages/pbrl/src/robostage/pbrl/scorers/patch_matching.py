"""Matching each patch of a frame with the nearest patch that the references show near that place, phase by phase.

Patches are matched one by one, so a few references cover layouts that none of them has as a whole, and a small object
in the wrong place is not outweighed by a large arm in the right one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_COMPONENTS = 23  # PCA components; with the norm appended they are 24, which suits SIMD
_FRAMES_AT_ONCE = 96
# The penalty for matching a shifted patch, as a share of its squared norm at the largest shift. Without it, an object
# that only slides would fit several phases equally.
_SHIFT_COST = 0.02


@dataclass(frozen=True)
class Match:
    """How far a video's frames are from each phase. A patch's distance is counted above that to its best phase."""

    overall: np.ndarray  # (frames, phases): the root mean square over patches
    worst: np.ndarray  # (frames, phases): the largest, over patches, of the distance to this or any later phase
    novelty: np.ndarray  # (frames,): the mean of the patches' distances to their best phases

    @classmethod
    def joined(cls, matches: Sequence["Match"]) -> "Match":
        columns = zip(*((match.overall, match.worst, match.novelty) for match in matches), strict=True)
        return cls(*(np.concatenate(column, dtype=np.float64) for column in columns))


def as_grid(cells: np.ndarray) -> np.ndarray:
    """(..., cells, channels) as float32 (..., side, side, channels)."""
    side = math.isqrt(cells.shape[-2])
    return cells.astype(np.float32, copy=False).reshape(*cells.shape[:-2], side, side, -1)


class PatchBank:
    """Keyframes' patches, as (references, phases, side, side, channels). A match may shift by an eighth of a side."""

    def __init__(self, keyframes: np.ndarray) -> None:
        flat = keyframes.reshape(-1, keyframes.shape[-1])
        self._mean = flat.mean(axis=0)
        centred = flat - self._mean
        self._basis = np.ascontiguousarray(np.linalg.eigh(centred.T @ centred)[1][:, -_COMPONENTS:])
        reduced = self._reduce(keyframes).transpose(2, 3, 0, 1, 4)
        # With a 1 appended to the query, one product gives the squared distance less the query's own norm.
        self._bank = np.ascontiguousarray(np.concatenate([-2 * reduced, (reduced**2).sum(-1, keepdims=True)], axis=-1))
        self._reach = keyframes.shape[2] // 8

    def match(self, frames: np.ndarray, without: int | None = None) -> Match:
        bank = self._bank if without is None else np.ascontiguousarray(np.delete(self._bank, without, axis=2))
        found = []
        for chunk in np.array_split(frames, math.ceil(len(frames) / _FRAMES_AT_ONCE)):
            distances = self._distances(bank, chunk)
            best = distances.min(axis=1, keepdims=True)
            excess = distances - best
            overall = np.sqrt(np.mean(excess**2, axis=0))
            for phase in reversed(range(excess.shape[1] - 1)):
                np.minimum(excess[:, phase], excess[:, phase + 1], out=excess[:, phase])
            found.append(Match(overall.T, excess.max(axis=0).T, np.maximum(best, 0).mean(axis=(0, 1))))
        return Match.joined(found)

    def _reduce(self, frames: np.ndarray) -> np.ndarray:
        return ((frames - self._mean).reshape(-1, len(self._mean)) @ self._basis).reshape(*frames.shape[:-1], -1)

    def _distances(self, bank: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Each patch's squared distance to its nearest neighbour of each phase, as (patches, phases, frames)."""
        side, _, _, phases, width = bank.shape
        reduced = self._reduce(frames).transpose(1, 2, 3, 0)
        queries = np.ascontiguousarray(np.concatenate([reduced, np.ones_like(reduced[:, :, :1])], axis=2))
        distances = np.empty((side, side, phases, len(frames)), np.float32)
        contrast = (reduced**2).sum(axis=2)
        near = [slice(max(place - self._reach, 0), place + self._reach + 1) for place in range(side)]
        shifts = [((np.arange(side)[near[place]] - place) / max(self._reach, 1)) ** 2 for place in range(side)]
        for row, column in np.ndindex(side, side):
            window = bank[near[row], near[column]]
            products = window.reshape(len(window), -1, width) @ queries[row, column]
            shift = np.add.outer(shifts[row], shifts[column]).reshape(-1, 1, 1).astype(np.float32)
            nearest = products.reshape(len(shift), -1, phases, len(frames)).min(axis=1)
            nearest += (1 + _SHIFT_COST * shift) * contrast[row, column]
            nearest.min(axis=0, out=distances[row, column])
        return distances.reshape(-1, phases, len(frames))
