"""How the chance of a failure grows with each phase's speed, fitted to replays at random speeds.

One replay says little, since a small change can turn its outcome. A fit draws on all of them for every phase.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

_POWER = 3  # a phase is safe up to some speed, and then soon stops being so
_USUAL_TOLERANCE, _PRIOR_SPREAD = 8.0, 1.0  # the spread is of its logarithm
_SPEED_LEVELS = 60
_LEAST_BASE = 0.01


@dataclass(frozen=True, eq=False)
class Hazards:
    """A replay succeeds with the chance `exp(-base - sum(((speeds - 1) / tolerances) ** 3))`."""

    tolerances: np.ndarray

    @classmethod
    def fitted(cls, speeds: np.ndarray, succeeded: np.ndarray, failing_at_1x: float) -> Self:
        """`speeds` has a row for each replay, and a column for each phase."""
        base = _LEAST_BASE - np.log1p(-failing_at_1x)

        def surprise(logs: np.ndarray) -> float:
            hazards = base + cls(np.exp(logs)).of(speeds).sum(axis=1)
            misfit = hazards[succeeded].sum() - np.log(-np.expm1(-hazards[~succeeded])).sum()
            return misfit + (((logs - np.log(_USUAL_TOLERANCE)) / _PRIOR_SPREAD) ** 2).sum() / 2

        first = np.full(speeds.shape[1], np.log(_USUAL_TOLERANCE))
        return cls(np.exp(minimize(surprise, first, method="L-BFGS-B", bounds=[(-7, 7)] * len(first)).x))

    def of(self, speeds: np.ndarray) -> np.ndarray:
        return ((speeds - 1) / self.tolerances) ** _POWER

    def fastest(self, lengths: np.ndarray, ceiling: float, risk: float) -> np.ndarray:
        """The speeds that take least time over phases of these `lengths`, and add at most `risk` of failing."""
        levels = np.geomspace(1, ceiling, _SPEED_LEVELS)[:, None]
        for price in np.geomspace(1e-2, 1e6, 400):  # of one failure, in steps
            speeds = levels[(lengths / levels + price * self.of(levels)).argmin(axis=0), 0]
            if -np.expm1(-self.of(speeds).sum()) <= risk:
                return speeds
        return np.ones(len(lengths))
