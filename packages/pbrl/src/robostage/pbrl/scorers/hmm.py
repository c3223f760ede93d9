"""A hidden Markov model over a task's phases, in which a video may stall or fall back, but hardly skip ahead."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.pbrl.scorers.patch_matching import Match

_USUAL_QUANTILE = 0.95  # of the references' own worst-patch distances, which sets the usual one
_TOLERANCE = 1.5  # at this multiple of the usual worst-patch distance, a phase is as likely reached as not
_FALL = 1e-2  # the chance of falling back to any earlier phase, relative to that of advancing
_SKIP = 1e-6  # the chance, in a step, of jumping to any phase
_OUTLIER_CHANCE = 1e-3  # that a frame says nothing about the phase
_LOOKAHEAD = 1 / 5  # of the task
_EVEN_SHARE = 0.25  # this share of the weight is spread evenly over the phases, so that steady motion also counts
_TINY = 1e-9


@dataclass(frozen=True)
class UsualDistances:
    """The usual distances of one reference's frames from the others, by which an episode's `Match` is scaled."""

    overall: float
    worst: float
    novelty: float

    @classmethod
    def of(cls, match: Match, phases: np.ndarray) -> Self:
        """From reference frames whose `phases` are known."""
        worst = match.worst[np.arange(len(phases)), phases]
        usual = match.overall.min(axis=1).mean(), np.quantile(worst, _USUAL_QUANTILE), np.median(match.novelty)
        return cls(*(max(float(value), _TINY) for value in usual))

    def evidence(self, match: Match) -> tuple[np.ndarray, np.ndarray]:
        """As (frames, phases): the cost of each phase, and the chance that no patch rules it out."""
        # A video that is unfamiliar all over, through other lighting or compression, has its distances scaled down.
        slack = max(float(np.median(match.novelty)) / self.novelty, 1.0)
        cost = (match.overall - match.overall.min(axis=1, keepdims=True)) / (self.overall * slack)
        return cost, 1 / (1 + (match.worst / (_TOLERANCE * self.worst * slack)) ** 4)


def step_weights(worst: np.ndarray, usual: UsualDistances) -> np.ndarray:
    """Each phase step's share of progress, from the references' worst-patch distances as (true phase, phase).

    A step weighs more if the frame before it shows something that later phases never do, such as an object still on
    the table. Waiting, and moving through places that come again, weigh little.
    """
    phases = np.arange(len(worst) - 1)
    soon = np.minimum(phases + math.ceil(_LOOKAHEAD * len(worst)), len(phases))
    weights = np.log1p(worst[phases, soon] / usual.worst) + _TINY
    return (1 - _EVEN_SHARE) * weights / weights.sum() + _EVEN_SHARE / len(weights)


def transitions(phases: int, pace: float) -> np.ndarray:
    """The chance of going from one phase to another in a step, when experts advance `pace` phases a step."""
    pace = min(pace, 0.5)
    move = np.arange(phases) - np.arange(phases)[:, None]
    chances = np.select([move == 1, move == 2, move == -1], [pace, pace**2, pace / 4], 0.0)
    chances += np.where(move < 0, _FALL * pace / phases, 0.0) + _SKIP
    return chances + np.diag(1 - chances.sum(axis=1))


def forward_backward(cost: np.ndarray, allowed: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The chance of each phase at each frame, given all frames. A video may start and end in any phase."""
    likelihood = np.exp(cost.min(axis=1, keepdims=True) - cost)
    evidence = (likelihood / likelihood.sum(axis=1, keepdims=True) + _OUTLIER_CHANCE) * allowed**2 + _TINY
    chances, belief = np.empty_like(evidence), np.ones(len(moves))
    for frame, seen in enumerate(evidence):
        belief = belief * seen
        chances[frame] = belief / belief.sum()
        belief = chances[frame] @ moves
    belief = np.ones(len(moves))
    for frame in reversed(range(len(evidence))):
        chances[frame] *= belief
        belief = moves @ (belief * evidence[frame])
        belief /= belief.sum()
    return chances / chances.sum(axis=1, keepdims=True)
