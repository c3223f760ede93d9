"""Two baselines that align an episode with each reference: dynamic time warping, and temporal optimal transport."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.distances import Distances, row_blocks, unit_and_padded
from robostage.pbrl.segments.sampling import with_initial_value

# The settings of TemporalOT (Fu et al., 2024) in PGPG's code.
_BAND_FRAMES, _ENTROPY, _SINKHORN_ROUNDS = 10, 0.01, 100

type Costs = np.ndarray | Distances  # (episode frames, reference frames)


def warping_path(cost: Costs) -> tuple[np.ndarray, np.ndarray]:
    """The reference frame of each episode frame on the cheapest path, and its cost.

    Each step stays, or moves on by one or two frames. Both ends are free, since an episode may be cut or may fail.
    Only each block's first totals are kept, and the others are computed again on the way back.
    """
    blocks = row_blocks(cost.shape)
    firsts = [np.zeros(cost.shape[1])]
    for rows in blocks[:-1]:
        firsts.append(_totals(cost[rows], firsts[-1])[-1].copy())
    path, paid = np.empty(cost.shape[0], np.int64), np.empty(cost.shape[0])
    low, high = 0, cost.shape[1]
    for rows, first in zip(blocks[::-1], firsts[::-1], strict=True):
        block = cost[rows]
        for step, totals in reversed(list(enumerate(_totals(block, first)))):
            frame = low + int(totals[low:high].argmin())
            path[rows.start + step], paid[rows.start + step] = frame, block[step, frame]
            low, high = max(frame - 2, 0), frame + 1
    return path, paid


def _totals(cost: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The cheapest path's cost to each cell, given that to the row before these."""
    totals = np.full((len(cost) + 1, cost.shape[1] + 2), np.inf)
    totals[0, 2:] = before
    for step, row in enumerate(totals[:-1]):
        totals[step + 1, 2:] = cost[step] + np.minimum(np.minimum(row[2:], row[1:-1]), row[:-2])
    return totals[1:, 2:]


def transport_plan(cost: Costs) -> tuple[sparse.coo_array, np.ndarray]:
    """The entropic plan between even weights, within a band about the diagonal, and the cost of each of its entries.

    Each row sums to one.
    """
    steps, frames = cost.shape
    parts = []
    for block in row_blocks(cost.shape):
        offset = (np.arange(steps)[block, None] + 0.5) * frames / steps - (np.arange(frames) + 0.5)
        # The band widens for a very short episode, or some reference frames could receive nothing.
        row, column = np.nonzero(np.abs(offset) <= max(_BAND_FRAMES, frames / steps))
        parts.append((block.start + row, column, cost[block][row, column].astype(np.float64)))
    rows, columns, costs = map(np.concatenate, zip(*parts, strict=True))
    weights = np.exp(-costs / _ENTROPY)
    kernel = sparse.csr_array((weights, (rows, columns)), (steps, frames))
    transposed, scale = kernel.T, np.ones(frames)
    for _ in range(_SINKHORN_ROUNDS):
        scale = steps / frames / (transposed @ (1 / (kernel @ scale)))
    return sparse.coo_array((weights * scale[columns] / (kernel @ scale)[rows], (rows, columns)), kernel.shape), costs


class _Aligner(Scorer):
    """A frame's progress is the phase of the reference frame that it is matched with, times their cosine."""

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._references, self._context = references, context

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        frames, context = unit_and_padded(episode, self._context), self._context
        curves = [
            self._progress(Distances(frames, unit_and_padded(reference, context), context))
            for number, reference in enumerate(self._references)
            if number != without
        ]
        return with_initial_value(np.stack(curves))

    @abstractmethod
    def _progress(self, cost: Costs) -> np.ndarray: ...


class Dtw(_Aligner):
    def _progress(self, cost: Costs) -> np.ndarray:
        path, paid = warping_path(cost)
        return (1 - paid) * np.linspace(0, 1, cost.shape[1])[path]


class TemporalOt(_Aligner):
    def _progress(self, cost: Costs) -> np.ndarray:
        plan, paid = transport_plan(cost)
        return np.bincount(plan.row, plan.data * (1 - paid) * np.linspace(0, 1, cost.shape[1])[plan.col])
