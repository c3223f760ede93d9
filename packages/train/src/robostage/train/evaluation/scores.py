"""From episodes to figures: success and realised speed, each with its 95% interval."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # loads the slow scipy.stats on first use, so simulator workers never do

from robostage.core.robot.speeds import Speed, speed_order, spell_speed

type Interval = tuple[float, float]

_Z_95 = 1.96


@dataclass(frozen=True)
class Outcome:
    """One episode of one task, from one start, at one commanded speed.

    `steps` were taken, up to success or the cap, and `clipped_steps` of them asked for more than the controller's
    range. `crash` is the cause if the simulator failed; the other figures then mean nothing. `acceleration` is
    the root mean square of the commanded one, where the action's parts are known.
    """

    task: str
    start: int
    speed: Speed
    success: bool = False
    steps: int = 0
    clipped_steps: int = 0
    crash: str | None = None
    acceleration: float | None = None


@dataclass(frozen=True, kw_only=True)
class RewardedOutcome(Outcome):
    best_reward: float


@dataclass(frozen=True)
class BestReward:
    """The mean over the episodes at one speed of each one's highest reward, which lerobot calls `avg_max_reward`."""

    speed: Speed
    mean: float
    standard_error: float | None

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" (standard error {self.standard_error:.2g})"
        return f"{self.mean:.3g}{error} at {spell_speed(self.speed)}"


@dataclass(frozen=True)
class Score:
    """The figures at one commanded speed; each is None where no episode gives it.

    Crashed episodes count in `crashes` and nowhere else. `realised_speed` is the steps to success at 1x over the steps
    at this speed, each summed over the `paired_starts` that succeed at both.
    """

    speed: Speed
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
    acceleration: float | None = None  # the mean over the successes


def score(outcomes: Iterable[Outcome]) -> list[Score]:
    """A `Score` for each speed among `outcomes`, slowest first."""
    by_speed: dict[Speed, list[Outcome]] = {}
    for outcome in outcomes:
        by_speed.setdefault(outcome.speed, []).append(outcome)
    steps_at_1x = {(one.task, one.start): one.steps for one in by_speed.get(1.0, ()) if one.success}
    return [_score(speed, by_speed[speed], steps_at_1x) for speed in sorted(by_speed, key=speed_order)]


def best_rewards(outcomes: Iterable[Outcome]) -> list[BestReward]:
    by_speed: dict[Speed, list[float]] = {}
    for outcome in outcomes:
        if isinstance(outcome, RewardedOutcome):
            by_speed.setdefault(outcome.speed, []).append(outcome.best_reward)
    return [
        BestReward(speed, float(np.mean(rewards)), float(scipy.stats.sem(rewards)) if rewards[1:] else None)
        for speed, rewards in sorted(by_speed.items(), key=lambda item: speed_order(item[0]))
    ]


def _score(speed: Speed, outcomes: Sequence[Outcome], steps_at_1x: Mapping[tuple[str, int], int]) -> Score:
    finished = sorted((one for one in outcomes if one.crash is None), key=lambda one: (one.task, one.start))
    successes = [one for one in finished if one.success]
    paired = [one for one in successes if (one.task, one.start) in steps_at_1x]
    realised, interval = ratio_of_sums([steps_at_1x[one.task, one.start] for one in paired], [o.steps for o in paired])
    steps = sum(one.steps for one in finished)
    accelerations = [one.acceleration for one in successes if one.acceleration is not None]
    wilson = scipy.stats.binomtest(len(successes), len(finished)).proportion_ci(method="wilson") if finished else None
    return Score(
        speed=speed,
        episodes=len(finished),
        successes=len(successes),
        crashes=len(outcomes) - len(finished),
        success_rate=len(successes) / len(finished) if finished else None,
        success_interval=(float(wilson.low), float(wilson.high)) if wilson else None,
        mean_steps_to_success=sum(one.steps for one in successes) / len(successes) if successes else None,
        realised_speed=realised,
        realised_interval=interval,
        paired_starts=len(paired),
        clipped_share=sum(one.clipped_steps for one in finished) / steps if steps else None,
        acceleration=float(np.mean(accelerations)) if accelerations else None,
    )


@dataclass(frozen=True)
class Difference:
    """One policy's figure less another's on the same starts, in points, with its 95% interval."""

    points: float
    interval: Interval

    def __str__(self) -> str:
        return f"{self.points:+z.0f} points ({self.interval[0]:+z.0f} to {self.interval[1]:+z.0f})"


def paired_difference(first: list[Outcome], second: list[Outcome]) -> Difference | None:
    """The interval is Agresti and Min's (2005): Wald's, with half a start added to each of the four outcomes."""
    others = {(one.task, one.start): one.success for one in second if one.crash is None}
    both = [
        (one.success, others[key]) for one in first if one.crash is None and (key := (one.task, one.start)) in others
    ]
    if not both:
        return None
    gained, lost, count = both.count((True, False)) + 0.5, both.count((False, True)) + 0.5, len(both) + 2
    centre, half = (gained - lost) / count, _Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return Difference(100 * (gained - lost) / len(both), (100 * max(centre - half, -1), 100 * min(centre + half, 1)))


def ratio_of_sums(numerators: Sequence[float], denominators: Sequence[float]) -> tuple[float | None, Interval | None]:
    """The ratio of the sums of paired values, and its 95% interval by the delta method with Student's t."""
    count = len(denominators)
    ratio = sum(numerators) / sum(denominators) if count else None
    if ratio is None or count < 2:
        return ratio, None
    residuals = np.asarray(numerators) - ratio * np.asarray(denominators)
    half = float(scipy.stats.t.ppf(0.975, count - 1) * scipy.stats.sem(residuals) / np.mean(denominators))
    return ratio, (max(ratio - half, 0.0), ratio + half)
