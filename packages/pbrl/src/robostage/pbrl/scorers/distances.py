"""Cosine distances between an episode's frames and the references', each over a context of a few frames."""

from collections.abc import Iterator, Sequence

import numpy as np

from robostage.pbrl.scorers.base import Features

_CELLS_AT_ONCE = 2_000_000


class Distances:
    """The (first's frames, second's frames) distances of two videos, which are computed a slice of rows at a time."""

    def __init__(self, first: np.ndarray, second: np.ndarray, context: int) -> None:
        """Both are from `unit_and_padded`."""
        self._first, self._second, self._context = first, second, context
        self.shape = len(first) - context + 1, len(second) - context + 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        first = self._first[rows.start : rows.stop + self._context - 1] * np.float32(-1 / self._context)
        return _over_context(first @ self._second.T, self._context)


def row_blocks(shape: tuple[int, ...]) -> list[slice]:
    """Slices of a matrix's rows, each small enough to hold, however long the videos are."""
    rows = max(_CELLS_AT_ONCE // shape[1], 1)
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


class ReferenceFrames:
    """The references end to end: frame j of reference r is row `starts[r] + j` of `distances`."""

    def __init__(self, references: Sequence[Features], context: int) -> None:
        self._context = context
        self.lengths = np.array([len(reference) for reference in references])
        self.starts = np.cumsum([0, *(self.lengths[:-1] + context - 1)])
        self.frames = np.concatenate([unit_and_padded(reference, context) for reference in references])

    def each(self) -> list[np.ndarray]:
        return np.split(self.frames, self.starts[1:])

    def distances(self, episodes: Sequence[Features]) -> Iterator[np.ndarray]:
        """For each episode, (rows, episode frames), from one matrix product."""
        padded = [unit_and_padded(episode, self._context) for episode in episodes]
        products = self.frames @ (np.concatenate(padded) * np.float32(-1 / self._context)).T
        parts = np.split(products, np.cumsum([len(part) for part in padded[:-1]], dtype=int), 1)
        return (_over_context(part, self._context) for part in parts)


def unit_and_padded(features: Features, context: int) -> np.ndarray:
    """Repeating the last frame lets a context run past the end with no special case."""
    steps = np.minimum(np.arange(len(features) + context - 1), len(features) - 1)
    frames = features.pooled[steps].astype(np.float32, copy=False)
    frames /= np.sqrt(np.maximum(np.einsum("td,td->t", frames, frames), 1e-30))[:, None]
    return frames


def _over_context(products: np.ndarray, context: int) -> np.ndarray:
    """One less the mean cosine, from cosines that were divided by minus the context."""
    rows, steps = (side - context + 1 for side in products.shape)
    total = products[:rows, :steps] + np.float32(1)
    for ahead in range(1, context):
        total += products[ahead : ahead + rows, ahead : ahead + steps]
    return np.clip(total, 0, 2, out=total)
