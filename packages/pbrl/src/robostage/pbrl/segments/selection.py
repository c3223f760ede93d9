"""Which pairs are clear enough to keep, and how often their labels are right. Scores are (pairs, 2) arrays."""

import math
from dataclasses import dataclass

import numpy as np

from robostage.core.pairs import TIE
from robostage.pbrl.segments.sampling import exact_share


@dataclass(frozen=True)
class Agreement:
    """How labels compare with the truth. Pairs that the truth ties are counted apart."""

    right: int
    wrong: int
    ties: int

    @property
    def percent(self) -> float:
        """NaN when the truth decides no pair."""
        return 100 * self.right / (self.right + self.wrong) if self.right + self.wrong else math.nan

    def __str__(self) -> str:
        if math.isnan(self.percent):
            return f"unknown (the rewards tie all {self.ties:,} pairs)"
        return f"{self.percent:.1f}% of {self.right + self.wrong:,} pairs (true ties left out: {self.ties:,})"


def gaps(scores: np.ndarray) -> np.ndarray:
    return np.abs(scores[:, 1] - scores[:, 0])


def labels(scores: np.ndarray) -> np.ndarray:
    """0 where the first segment is preferred, 1 where the second is, else TIE. Compared in float32, as saved."""
    first, second = scores.astype(np.float32).T
    return np.where(first == second, TIE, second > first).astype(np.int8)


def clearest_first(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-gaps(scores), kind="stable")


def select(
    scores: np.ndarray, *, keep: float | None = None, margin: float | None = None, floor: float | None = None
) -> np.ndarray:
    """A mask of the pairs to keep. A tie is never kept, so there may be fewer than the share `keep`."""
    kept = labels(scores) != TIE
    if floor is not None:
        kept &= scores.max(axis=1) >= floor
    if margin is not None:
        kept &= gaps(scores) > margin
    if keep is not None:
        order = clearest_first(scores)
        kept[order[kept[order]][max(math.floor(len(scores) * exact_share(keep)), 1) :]] = False
    return kept


def agreement(scores: np.ndarray, truth: np.ndarray) -> Agreement:
    true_labels = labels(truth)
    right, ties = int(np.sum((labels(scores) == true_labels) & (true_labels != TIE))), int(np.sum(true_labels == TIE))
    return Agreement(right, len(scores) - right - ties, ties)


def explain_none_kept(scores: np.ndarray, *, margin: float | None, floor: float | None) -> tuple[str, str]:
    """Why no pair was kept, and a setting that keeps some."""
    spread = "smallest {:.2g}, median {:.2g}, 90th percentile {:.2g}, largest {:.2g}".format(
        *np.quantile(gaps(scores), [0, 0.5, 0.9, 1])
    )
    problem = f"None of the {len(scores):,} pairs was kept. The gaps between their two scores: {spread}."
    decided = scores[labels(scores) != TIE]
    if not len(decided):
        return problem, (
            "Every pair is a tie, so no margin or share would help. Check that the episodes differ, and try a longer "
            "--sequence-length, more --num-queries, --target level or another --scorer."
        )
    if floor is not None and not select(decided, floor=floor).any():
        workable = _round_down(np.median(decided.max(axis=1)))
        return f"{problem} No score reaches the least progress, {floor:g}.", (
            f"Use --min-progress {workable:.2g} with --keep 0.5 (min_progress={workable:.2g}, keep=0.5 in Python)."
        )
    workable = _round_down(0.999 * np.median(gaps(decided[select(decided, floor=floor)])))
    return f"{problem} None exceeds the margin, {margin:g}.", (
        f"Use --keep 0.5 in place of the margin to keep the clearest half, or --seg-margin {workable:.2g} "
        f"(keep=0.5 or seg_margin={workable:.2g} in Python)."
    )


def _round_down(value: float) -> float:
    """To two digits, so that the printed setting still keeps what the exact one would."""
    if value == 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    return (math.ceil(value / unit) - 1) * unit
