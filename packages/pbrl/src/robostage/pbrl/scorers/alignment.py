"""Two baselines that align an episode with each reference: dynamic time warping, and temporal optimal transport."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from robostage.pbrl.sampling import with_initial_value
from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.distances import ReferenceFrames

# The settings of TemporalOT (Fu et al., 2024) in PGPG's code.
_BAND_FRAMES, _ENTROPY, _SINKHORN_ROUNDS = 10, 0.01, 100


def warping_path(cost: np.ndarray) -> np.ndarray:
    """The reference frame of each episode frame on the cheapest path through (episode, reference) costs.

    Each step stays, or moves on by one or two frames. Both ends are free, since an episode may be cut or may fail.
    """
    total = np.full((len(cost), cost.shape[1] + 2), np.inf)
    total[0, 2:] = cost[0]
    for step in range(1, len(cost)):
        before = total[step - 1]
        total[step, 2:] = cost[step] + np.minimum(np.minimum(before[2:], before[1:-1]), before[:-2])
    path = [int(total[-1].argmin())]
    for before in total[-2::-1]:
        path.append(path[-1] - 2 + int(before[path[-1] - 2 : path[-1] + 1].argmin()))
    return np.array(path[::-1]) - 2


def transport_plan(cost: np.ndarray) -> np.ndarray:
    """The entropic plan between even weights, within a band about the diagonal. Each row sums to one."""
    steps, frames = cost.shape
    offset = (np.arange(steps)[:, None] + 0.5) * frames / steps - (np.arange(frames) + 0.5)
    # The band widens for a very short episode, or some reference frames could receive nothing.
    band = np.abs(offset) <= max(_BAND_FRAMES, frames / steps)
    kernel = band * np.exp(-cost.astype(np.float64) / _ENTROPY)
    scale = np.ones(frames)
    for _ in range(_SINKHORN_ROUNDS):
        scale = steps / frames / ((1 / (kernel @ scale)) @ kernel)
    plan = kernel * scale
    return plan / plan.sum(axis=1, keepdims=True)


class _Aligner(Scorer):
    """A frame's progress is the phase of the reference frame that it is matched with, times their cosine."""

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._references = ReferenceFrames(references, context)

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        (distances,) = self._references.distances([episode])
        curves = []
        for number, (start, length) in enumerate(zip(self._references.starts, self._references.lengths, strict=True)):
            if number != without:
                cost = distances[start : start + length].T
                curves.append(self._matched(cost, (1 - cost) * np.linspace(0, 1, length)))
        return with_initial_value(np.stack(curves))

    @abstractmethod
    def _matched(self, cost: np.ndarray, value: np.ndarray) -> np.ndarray:
        """For each episode frame, the `value` of its match."""


class Dtw(_Aligner):
    def _matched(self, cost: np.ndarray, value: np.ndarray) -> np.ndarray:
        return value[np.arange(len(cost)), warping_path(cost)]


class TemporalOt(_Aligner):
    def _matched(self, cost: np.ndarray, value: np.ndarray) -> np.ndarray:
        return (transport_plan(cost) * value).sum(axis=1)
