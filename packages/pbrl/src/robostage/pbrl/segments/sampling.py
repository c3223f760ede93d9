"""Drawing pairs of segments, and what rewards say about them. Pure functions of arrays."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np


def exact_share(share: float) -> Fraction:
    """The fraction that `share` stands for: 1 - 0.9 is a tenth, though not in floating point."""
    return Fraction(float(share)).limit_denominator(10**6)


def training_count(episodes: int, val_ratio: float) -> int:
    return math.floor(episodes * (1 - exact_share(val_ratio)))


def draw_pairs(
    partners: Mapping[int, Sequence[int]],
    lengths_1: Sequence[int],
    lengths_2: Sequence[int],
    *,
    count: int,
    length: int,
    seed: int,
) -> np.ndarray:
    """Rows of [episode_1, start_1, episode_2, start_2].

    `partners` maps each episode of the first pool to its possible partners in the second. The order of the draws
    is what existing experiments were seeded with, so it must not change.
    """
    generator = random.Random(int(seed))
    firsts = list(partners)
    last_starts_1, last_starts_2 = ([max(int(steps) - length, 0) for steps in pool] for pool in (lengths_1, lengths_2))
    rows = np.empty((count, 4), np.int64)
    for row in range(count):
        first = firsts[generator.randrange(len(firsts))]
        second = partners[first][generator.randrange(len(partners[first]))]
        start_1 = generator.randint(0, last_starts_1[first])
        start_2 = generator.randint(0, last_starts_2[second])
        rows[row] = first, start_1, second, start_2
    return rows


def discounted_sums(values: np.ndarray, length: int, gamma: float) -> np.ndarray:
    """For each start, the sum of `gamma**t * values[start + t]` over a segment's real steps."""
    discounts = float(gamma) ** np.arange(min(length, len(values)))
    return np.correlate(values.astype(np.float64), discounts, "valid")


def gains(curve: np.ndarray, length: int) -> np.ndarray:
    """For each start, the value at a segment's last step less the value before its first.

    The last axis of `curve` has one entry more than the episode has steps: the first is the value before step 0.
    """
    span = min(length, curve.shape[-1] - 1)
    return curve[..., span:] - curve[..., :-span]


def with_initial_value(values: np.ndarray) -> np.ndarray:
    """`values` with its first entry repeated as the value before step 0, in float64."""
    return np.concatenate([values[..., :1], values], axis=-1, dtype=np.float64)


def segments(indices: np.ndarray, side: int) -> np.ndarray:
    """The [episode, start] columns of side 0 or 1."""
    return indices[:, 2 * side : 2 * side + 2]


def look_up(per_start: Callable[[int, int], np.ndarray], indices: np.ndarray) -> np.ndarray:
    """`per_start(side, episode)[start]` for both sides of each pair, as (pairs, 2). Each episode is asked for once."""
    found = np.empty((len(indices), 2))
    for side in (0, 1) if len(indices) else ():
        episodes, starts = segments(indices, side).T
        distinct, places = np.unique(episodes, return_inverse=True)
        tables = [per_start(side, episode) for episode in distinct.tolist()]
        offsets = np.cumsum([0, *map(len, tables)])
        found[:, side] = np.concatenate(tables)[offsets[places] + starts]
    return found
