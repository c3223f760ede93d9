"""ORCA's ordered coverage, as PGPG uses it: the chance that every reference frame has been met, in order."""

from collections.abc import Sequence

import numpy as np

from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.distances import Distances, ReferenceFrames, row_blocks, unit_and_padded

_TEMPERATURE_RANGE = (0.05, 0.30)
_MAX_COST = 2 / _TEMPERATURE_RANGE[0]
_MOST_CELLS = 8_000_000  # of the one product of all references and a few episodes


class Orca(Scorer):
    episodes_at_once = 4  # with fewer, the matrix product is too narrow to be fast; more overflow the CPU's cache

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._references, self._context = ReferenceFrames(references, context), context
        lengths, starts = self._references.lengths, self._references.starts
        # Longest first, so that the references that still have a frame j are always the leading ones.
        self._order = np.argsort(-lengths, kind="stable")
        starts, lengths = starts[self._order], lengths[self._order]
        self._rows = [starts[lengths - 1 > frame] + frame for frame in range(lengths[0] - 1)]
        self._last_rows = starts + lengths - 1

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        return self.curves_of_each([(episode, without)])[0]

    def curves_of_each(self, episodes: Sequence[tuple[Features, int | None]]) -> list[np.ndarray]:
        curves = []
        for logs, (_, without) in zip(self.log_coverage([episode for episode, _ in episodes]), episodes, strict=True):
            coverage = np.zeros((len(logs), 1 + logs.shape[1]))
            np.exp(logs, out=coverage[:, 1:])
            curves.append(coverage if without is None else np.delete(coverage, without, axis=0))
        return curves

    def log_coverage(self, episodes: Sequence[Features]) -> list[np.ndarray]:
        """Each episode's log coverage, as (references, frames). Coverage is a long product, and would underflow."""
        lengths = [len(episode) for episode in episodes]
        if sum(lengths) * len(self._references.frames) > _MOST_CELLS:
            return [self._in_blocks(episode) for episode in episodes]
        cuts = np.cumsum(lengths)[:-1]
        # The episodes are concatenated, since threads that make many small numpy calls mostly wait for the GIL.
        costs = np.empty((self._last_rows.max() + 1, sum(lengths)), np.float32)
        for distances, own in zip(self._references.distances(episodes), np.split(costs, cuts, axis=1), strict=True):
            np.divide(distances, _temperatures(distances), out=own)
        # Each episode is offset below the one before by more than any total, so the running minimum restarts there.
        offsets = np.repeat(np.arange(len(episodes))[::-1] * _MAX_COST * (len(self._rows) + 1), lengths)
        total = np.tile(offsets, (len(self._order), 1))
        # Floats that are not negative sort as their bits do, and numpy's running minimum is twice as fast on integers.
        bits = total.view(np.int64)
        for rows in self._rows:
            total[: len(rows)] += costs[rows]
            np.minimum.accumulate(bits[: len(rows)], axis=1, out=bits[: len(rows)])
        logs = offsets - total - costs[self._last_rows]
        return np.split(logs[np.argsort(self._order)], cuts, axis=1)

    def _in_blocks(self, episode: Features) -> np.ndarray:
        """The same for long videos, in bounded memory."""
        frames, logs = unit_and_padded(episode, self._context), []
        for reference in self._references.each():
            distances, total = Distances(reference, frames, self._context), np.zeros(len(episode))
            for rows in row_blocks(distances.shape):
                block = distances[rows]
                for costs in block / _temperatures(block):
                    total = np.minimum.accumulate(total) + costs
            logs.append(-total)
        return np.stack(logs)


def _temperatures(distances: np.ndarray) -> np.ndarray:
    return np.clip(2 * distances.min(axis=1, keepdims=True), *_TEMPERATURE_RANGE)
