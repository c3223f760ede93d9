"""`progress`, lowered wherever a frame leaves more undone than the references did when they were as far along."""

from collections.abc import Sequence

import numpy as np

from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.leftovers import Leftovers
from robostage.pbrl.scorers.progress import ProgressScorer
from robostage.pbrl.segments.sampling import with_initial_value

_PHASES = np.linspace(0, 1, 9)
_UNDONE = 0.15  # a frame that leaves this much more than usual, in cosines, loses all that it can
_MOST_GAINED = 0.1  # so that ends which are better than the median one do not all tie
_NEVER_LOST = 0.3  # reaching for the object counts, though it moves nothing


class LearnedScorer(Scorer):
    uses_detail = reads_objects = learns = True
    wrist_trust = 0.3

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._references, self._progress = references, ProgressScorer(references, context)
        self._leftovers: Leftovers | None = None
        self.learn((), ())

    def learn(self, successes: Sequence[Features], failures: Sequence[Features]) -> None:
        if len(self._references) < 2:  # with no other to compare it with, a reference cannot say what is usual
            return
        self._leftovers = leftovers = Leftovers(self._references, successes, failures)
        self._usual: np.ndarray = np.median(
            [leftovers.of(one.at(_PHASES), n) for n, one in enumerate(self._references)], axis=0
        )

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        curves = self._progress.curves(episode, without)
        if self._leftovers is None:
            return curves
        progress, left = curves[0, 1:], self._leftovers.of(episode, without)
        # The arm may hide an object for a moment, but if it is seen later, it was there.
        from_now_on = np.cumsum(left[::-1])[::-1] / np.arange(len(left), 0, -1)
        excess = np.maximum(left, from_now_on) - np.interp(progress, _PHASES, self._usual)
        lost = np.clip(excess / _UNDONE, -_MOST_GAINED, 1) * np.maximum(progress - _NEVER_LOST, 0)
        return with_initial_value((progress - lost)[None])
