"""Cosine distances between an episode's frames and all the references' frames, in one matrix product."""

from collections.abc import Iterator, Sequence

import numpy as np

from robostage.pbrl.scorers.base import Features


class ReferenceFrames:
    """The references end to end: frame j of reference r is row `starts[r] + j` of `distances`."""

    def __init__(self, references: Sequence[Features], context: int) -> None:
        self._context = context
        self.lengths = np.array([len(reference) for reference in references])
        padded = [self._unit_and_padded(reference) for reference in references]
        self.starts = np.cumsum([0, *map(len, padded[:-1])])
        self._frames = np.concatenate(padded) * np.float32(-1 / context)

    def distances(self, episodes: Sequence[Features]) -> Iterator[np.ndarray]:
        """For each episode, one less the mean cosine over a context of frames, as (rows, episode frames)."""
        padded = [self._unit_and_padded(episode) for episode in episodes]
        products = self._frames @ np.concatenate(padded).T
        return map(self._over_context, np.split(products, np.cumsum([len(part) for part in padded[:-1]], dtype=int), 1))

    def _over_context(self, products: np.ndarray) -> np.ndarray:
        rows, steps = (side - self._context + 1 for side in products.shape)
        total = products[:rows, :steps] + np.float32(1)
        for ahead in range(1, self._context):
            total += products[ahead : ahead + rows, ahead : ahead + steps]
        return np.clip(total, 0, 2, out=total)

    def _unit_and_padded(self, features: Features) -> np.ndarray:
        """Repeating the last frame lets a context run past the end with no special case."""
        steps = np.minimum(np.arange(len(features) + self._context - 1), len(features) - 1)
        frames = features.pooled[steps].astype(np.float32, copy=False)
        frames /= np.sqrt(np.maximum(np.einsum("td,td->t", frames, frames), 1e-30))[:, None]
        return frames
