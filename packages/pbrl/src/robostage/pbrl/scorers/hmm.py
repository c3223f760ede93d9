"""Following a video through the phases of a task, which it may stall in or fall back from, but not skip."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.pbrl.scorers.parts import Match

_USUAL_OBJECTIONS = 0.95  # the share of an expert's frames that draw no more than the usual objection
_TOLERANCE = 1.5  # times the usual objection, at which a phase is as likely reached as not
_FALL, _SKIP = 1e-2, 1e-6  # the chances of falling back to any phase, for each advance, and of leaping, for each step
_DOUBT = 1e-3  # the chance that a frame says nothing about the phase
_SOON = 1 / 5  # of the task
_EVEN_SHARE = 0.25  # of the whole worth, so that a slow, steady motion also counts
_TINY = 1e-9


@dataclass(frozen=True)
class Calibration:
    """How well an expert's frames match the other references: the units in which an episode's match is read."""

    misfit: float
    objection: float
    novelty: float

    @classmethod
    def of(cls, match: Match, phases: np.ndarray) -> Self:
        """From reference frames whose `phases` are known."""
        objections = match.objection[np.arange(len(phases)), phases]
        usual = match.misfit.min(axis=1).mean(), np.quantile(objections, _USUAL_OBJECTIONS), np.median(match.novelty)
        return cls(*(max(float(value), _TINY) for value in usual))

    def read(self, match: Match) -> tuple[np.ndarray, np.ndarray]:
        """As (frames, phases): the cost of each phase, and the chance that no part rules it out."""
        # A video that is unfamiliar all over, through other lighting or compression, is given as much more slack.
        slack = max(float(np.median(match.novelty)) / self.novelty, 1.0)
        cost = (match.misfit - match.misfit.min(axis=1, keepdims=True)) / (self.misfit * slack)
        return cost, 1 / (1 + (match.objection / (_TOLERANCE * self.objection * slack)) ** 4)


def step_worths(objection: np.ndarray, calibration: Calibration) -> np.ndarray:
    """Each advance's share of the task, from the references' mean objections as (true phase, claimed phase).

    An advance is worth more the more it leaves behind for good, such as an object lying on the table. Waiting, and
    moving through places that come again, are worth little.
    """
    phases = np.arange(len(objection) - 1)
    soon = np.minimum(phases + math.ceil(_SOON * len(objection)), len(phases))
    worths = np.log1p(objection[phases, soon] / calibration.objection) + _TINY
    return (1 - _EVEN_SHARE) * worths / worths.sum() + _EVEN_SHARE / len(worths)


def transitions(phases: int, pace: float) -> np.ndarray:
    """The chance of going from one phase to another in a step, when experts advance `pace` phases a step."""
    pace = min(pace, 0.5)
    move = np.arange(phases) - np.arange(phases)[:, None]
    chances = np.select([move == 1, move == 2, move == -1], [pace, pace**2, pace / 4], 0.0)
    chances += (move < 0) * _FALL * pace / phases + _SKIP
    return chances + np.diag(1 - chances.sum(axis=1))


def follow(cost: np.ndarray, allowed: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The chance of each phase at each frame, given all frames. A video may start and end in any phase."""
    likelihood = np.exp(cost.min(axis=1, keepdims=True) - cost)
    evidence = (likelihood / likelihood.sum(axis=1, keepdims=True) + _DOUBT) * allowed**2 + _TINY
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
