"""From episodes to figures: success and realised speed, each with its 95% interval."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

type Interval = tuple[float, float]

_UPPER_TAIL = 0.975


@dataclass(frozen=True)
class Outcome:
    """One episode of one task, from one start, at one commanded speed.

    `steps` were taken, up to success or the cap, and `clipped_steps` of them asked for more than the controller's
    range. `crash` is the cause if the simulator failed; the other figures then mean nothing.
    """

    task: str
    start: int
    speed: float
    success: bool = False
    steps: int = 0
    clipped_steps: int = 0
    crash: str | None = None


@dataclass(frozen=True)
class Score:
    """The figures at one commanded speed; each is None where no episode gives it.

    Crashed episodes count in `crashes` and nowhere else. `realised_speed` is the steps to success at 1x over the steps
    at this speed, each summed over the `paired_starts` that succeed at both.
    """

    speed: float
    episodes: int
    successes: int
    crashes: int
    success_rate: float | None
    success_interval: Interval | None
    mean_steps_to_success: float | None
    realised_speed: float | None
    realised_interval: Interval | None
    paired_starts: int
    clipped_share: float | None


def score(outcomes: Iterable[Outcome]) -> list[Score]:
    """A `Score` for each speed among `outcomes`, slowest first."""
    by_speed: dict[float, list[Outcome]] = {}
    for outcome in outcomes:
        by_speed.setdefault(outcome.speed, []).append(outcome)
    steps_at_1x = {(one.task, one.start): one.steps for one in by_speed.get(1.0, ()) if one.success}
    return [_score(speed, by_speed[speed], steps_at_1x) for speed in sorted(by_speed)]


def _score(speed: float, outcomes: Sequence[Outcome], steps_at_1x: Mapping[tuple[str, int], int]) -> Score:
    finished = sorted((one for one in outcomes if one.crash is None), key=lambda one: (one.task, one.start))
    successes = [one for one in finished if one.success]
    paired = [one for one in successes if (one.task, one.start) in steps_at_1x]
    realised, interval = ratio_of_sums([steps_at_1x[one.task, one.start] for one in paired], [o.steps for o in paired])
    steps = sum(one.steps for one in finished)
    return Score(
        speed=speed,
        episodes=len(finished),
        successes=len(successes),
        crashes=len(outcomes) - len(finished),
        success_rate=len(successes) / len(finished) if finished else None,
        success_interval=wilson_interval(len(successes), len(finished)) if finished else None,
        mean_steps_to_success=sum(one.steps for one in successes) / len(successes) if successes else None,
        realised_speed=realised,
        realised_interval=interval,
        paired_starts=len(paired),
        clipped_share=sum(one.clipped_steps for one in finished) / steps if steps else None,
    )


def wilson_interval(successes: int, trials: int) -> Interval:
    """Wilson's score interval, which unlike the usual one keeps its width at 0% and 100%."""
    z = NormalDist().inv_cdf(_UPPER_TAIL)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return centre - half if successes else 0.0, centre + half if successes < trials else 1.0


def ratio_of_sums(tops: Sequence[float], bottoms: Sequence[float]) -> tuple[float | None, Interval | None]:
    """sum(tops) / sum(bottoms) for paired values, and its interval by the delta method with Student's t."""
    if not len(bottoms):
        return None, None
    ratio, count = sum(tops) / sum(bottoms), len(bottoms)
    if count < 2:
        return ratio, None
    from scipy.special import stdtrit

    residuals = np.asarray(tops) - ratio * np.asarray(bottoms)
    half = float(stdtrit(count - 1, _UPPER_TAIL) * residuals.std(ddof=1) / math.sqrt(count) / np.mean(bottoms))
    return ratio, (max(ratio - half, 0.0), ratio + half)
