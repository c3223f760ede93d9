"""Our scorer: a frame's phase among the references, judged from where things are in the picture."""

from collections.abc import Sequence

import numpy as np

from robostage.pbrl.sampling import with_opening
from robostage.pbrl.scorers.base import Features, Scorer

_PHASES = 20


class Progress(Scorer):
    uses_maps = True

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        keys = [reference[np.linspace(0, len(reference) - 1, _PHASES).round().astype(int)] for reference in references]
        self._keys = np.stack([key.maps["deep"].reshape(_PHASES, -1) for key in keys]).astype(np.float32)

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        keys = self._keys if without is None else np.delete(self._keys, without, axis=0)
        frames = episode.maps["deep"].reshape(len(episode), -1).astype(np.float32)
        distances = ((keys**2).sum(axis=-1, keepdims=True) - 2 * keys @ frames.T).min(axis=0)
        excess = distances - distances.min(axis=0)
        weights = np.exp(-10 * excess / np.maximum(excess.mean(axis=0), 1e-12))
        return with_opening((np.linspace(0, 1, _PHASES) @ weights / weights.sum(axis=0))[None])
