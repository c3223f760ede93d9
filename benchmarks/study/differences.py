"""How two policies differ on the same starts, with 95% intervals. They cover the starts, and not the training seed."""

import math
from collections.abc import Sequence

import numpy as np

from robostage.train.evaluation import Outcome, Score
from robostage.train.evaluation.scores import Difference

_RESAMPLES = 10_000
_FEWEST_STARTS = 5  # a bootstrap of fewer says nothing


def success_difference(one: Score, other: Score) -> Difference | None:
    """`one`'s success rate less `other`'s, by Newcombe's method, which joins their Wilson intervals.

    It treats the two as independent, which errs on the wide side where both find the same starts hard.
    """
    if one.success_rate is None or other.success_rate is None or not (one.success_interval and other.success_interval):
        return None
    value = one.success_rate - other.success_rate
    below = math.hypot(one.success_rate - one.success_interval[0], other.success_interval[1] - other.success_rate)
    above = math.hypot(one.success_interval[1] - one.success_rate, other.success_rate - other.success_interval[0])
    return Difference(100 * value, (100 * (value - below), 100 * (value + above)))


def speed_error_difference(one: Sequence[Outcome], other: Sequence[Outcome], speed: float) -> Difference | None:
    """How much further `one`'s realised speed is from `speed` than `other`'s, in percent of `speed`.

    The interval is a bootstrap that draws the same starts for both.
    """
    starts = sorted({outcome.start for outcome in one} & {outcome.start for outcome in other})
    steps = np.array([_paired_steps(outcomes, starts, speed) for outcomes in (one, other)])
    if np.count_nonzero(steps[:, 0], axis=-1).min() < _FEWEST_STARTS:
        return None

    def gap(counts: np.ndarray) -> np.ndarray:
        sums = steps @ counts.T
        with np.errstate(invalid="ignore"):  # a draw may hold no start that succeeded
            errors = np.abs(sums[:, 0] / sums[:, 1] / speed - 1)
        return errors[0] - errors[1]

    draws = np.random.default_rng(0).multinomial(len(starts), np.full(len(starts), 1 / len(starts)), _RESAMPLES)
    low, high = np.nanpercentile(gap(draws), [2.5, 97.5])
    return Difference(100 * float(gap(np.ones(len(starts)))), (100 * float(low), 100 * float(high)))


def _paired_steps(outcomes: Sequence[Outcome], starts: Sequence[int], speed: float) -> np.ndarray:
    """(2, starts): the steps to success at 1x and at `speed`, or zeros for a start that failed at either."""
    succeeded = {(outcome.speed, outcome.start): outcome.steps for outcome in outcomes if outcome.success}
    steps = np.array([[succeeded.get((at, start), 0) for start in starts] for at in (1.0, speed)], dtype=float)
    return steps * steps.all(axis=0)
