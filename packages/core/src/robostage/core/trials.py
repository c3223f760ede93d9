"""Trials on a real robot: recorded rollouts whose outcomes a person has marked, scored by policy and speed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import scipy

from robostage.core.episodes import EpisodeSource
from robostage.core.labels.matching import Labels, read_labels
from robostage.core.readers import open_dataset
from robostage.core.recorded_policy import POLICY_COLUMN, RecordedPolicy, interventions, recorded_speeds
from robostage.core.robot.speeds import spell_speed

HEADER = ("Task", "Policy", "Speed", "Successes", "95% interval", "Seconds to success", "Not marked", "Dropped")
_LEVEL = 0.05


@dataclass(frozen=True)
class Trial:
    task: str
    policy: str
    policy_id: int | None
    speed: str
    success: bool | None
    seconds: float | None
    is_dropped: bool


def read_trials(source: EpisodeSource, labels: Labels) -> list[Trial]:
    """A dataset that names no policy is taken for one policy's. A trial in which a person took over is a failure."""
    policies, trials = RecordedPolicy.read_all(source.path), []
    for episode in source:
        label = labels.of(episode.index)
        ids = np.unique(episode.column(POLICY_COLUMN)).tolist() if POLICY_COLUMN in source.columns else [None]
        names = [str(source.path) if one is None else str(policies.get(one, f"policy {one}")) for one in ids]
        speeds = " and ".join(map(spell_speed, recorded_speeds(episode))) or "not recorded"
        success, seconds = False if interventions(episode).any() else label.success, None
        if success and label.done_at is not None and source.fps:
            seconds = (label.done_at - (label.trim[0] if label.trim else 0)) / source.fps
        only = ids[0] if len(ids) == 1 else None
        trials.append(Trial(episode.task, " and ".join(names), only, speeds, success, seconds, label.keep is False))
    return trials


def read_all_trials(paths: Iterable[str | Path]) -> list[Trial]:
    """Those of each dataset once, with its own labels."""
    sources = {(source := open_dataset(path)).path.resolve(): source for path in paths}
    return [trial for source in sources.values() for trial in read_trials(source, read_labels(source))]


@dataclass(frozen=True)
class TrialScore:
    """The trials of one policy, at one speed, on one task."""

    task: str
    policy: str
    speed: str
    successes: int
    trials: int
    seconds: Sequence[float]
    unmarked: int
    dropped: int

    @classmethod
    def of(cls, task: str, policy: str, speed: str, trials: Sequence[Trial]) -> Self:
        kept = [trial for trial in trials if not trial.is_dropped]
        marks = [trial.success for trial in kept if trial.success is not None]
        seconds = [trial.seconds for trial in kept if trial.seconds is not None]
        return cls(
            task, policy, speed, sum(marks), len(marks), seconds, len(kept) - len(marks), len(trials) - len(kept)
        )

    @property
    def rate(self) -> float:
        return self.successes / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        wilson = scipy.stats.binomtest(self.successes, self.trials).proportion_ci(method="wilson")
        return float(wilson.low), float(wilson.high)

    def cells(self) -> tuple[str, ...]:
        """One row under `HEADER`."""
        success = interval = time = "-"
        if self.trials:
            success, interval = (
                f"{self.successes}/{self.trials} ({self.rate:.0%})",
                "{:.0%} to {:.0%}".format(*self.interval),
            )
        if count := len(self.seconds):
            mean = float(np.mean(self.seconds))
            half = scipy.stats.t.ppf(0.975, count - 1) * scipy.stats.sem(self.seconds) if count > 1 else None
            bounds = "" if half is None else f" ({max(mean - half, 0):.1f} to {mean + half:.1f})"
            time = f"{mean:.1f}{bounds}, of {count} timed"
        return self.task, self.policy, self.speed, success, interval, time, str(self.unmarked), str(self.dropped)


@dataclass(frozen=True)
class Comparison:
    """`difference` is the first's figure less the second's: in points of success, or in seconds."""

    first: TrialScore
    second: TrialScore
    is_of_time: bool
    difference: float
    interval: tuple[float, float]
    p_value: float

    def sentence(self, is_shown: bool) -> str:
        first, second = (f"{each.policy} at {each.speed}" for each in (self.first, self.second))
        digits, unit, what = (1, "s", "time") if self.is_of_time else (0, "points", "success")
        figures = "{0:+.{3}f} {4} (95% interval {1:+.{3}f} to {2:+.{3}f})".format(
            self.difference, *self.interval, digits, unit
        )
        verdict = "really differs from" if is_shown else "is not shown to differ from"
        return f"In {what}, {first} {verdict} {second}: {figures}, p = {self.p_value:.2g}."


def score_trials(trials: Iterable[Trial]) -> list[TrialScore]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.task, trial.policy, trial.policy_id or 0, trial.speed].append(trial)
    # Two runs may have one name.
    ids = {name: {key[2] for key in groups if key[1] == name} for _, name, _, _ in groups}
    return [
        TrialScore.of(task, f"{name} ({number})" if len(ids[name]) > 1 else name, speed, own)
        for (task, name, number, speed), own in sorted(groups.items())
    ]


def compare_success(first: TrialScore, second: TrialScore) -> Comparison:
    """Fisher's exact test, and Newcombe's interval from the two Wilson intervals."""
    table = [[each.successes, each.trials - each.successes] for each in (first, second)]
    (low_1, high_1), (low_2, high_2), gap = first.interval, second.interval, first.rate - second.rate
    below, above = (
        math.hypot(first.rate - low_1, high_2 - second.rate),
        math.hypot(high_1 - first.rate, second.rate - low_2),
    )
    interval = 100 * (gap - below), 100 * (gap + above)
    return Comparison(first, second, False, 100 * gap, interval, float(scipy.stats.fisher_exact(table).pvalue))


def _compare_times(first: TrialScore, second: TrialScore) -> Comparison:
    summaries = [(np.mean(each.seconds), np.std(each.seconds, ddof=1), len(each.seconds)) for each in (first, second)]
    gap, errors = float(summaries[0][0] - summaries[1][0]), [deviation**2 / count for _, deviation, count in summaries]
    # Welch's degrees of freedom.
    freedom = sum(errors) ** 2 / sum(error**2 / (each[2] - 1) for error, each in zip(errors, summaries, strict=True))
    spread = scipy.stats.t(freedom, scale=math.sqrt(sum(errors)))
    half = float(spread.ppf(0.975))
    return Comparison(first, second, True, gap, (gap - half, gap + half), float(2 * spread.sf(abs(gap))))


def verdicts(scores: Sequence[TrialScore]) -> list[str]:
    """A sentence for each two policies at one speed, and each two speeds of one policy, on the same task.

    Holm's correction keeps the chance of any false "really differs" within 5%.
    """
    found = []
    for first, second in itertools.combinations([score for score in scores if score.trials], 2):
        if first.task == second.task and (first.policy == second.policy or first.speed == second.speed):
            found.append(compare_success(first, second))
            if min(len(first.seconds), len(second.seconds)) > 1 and (np.ptp(first.seconds) or np.ptp(second.seconds)):
                found.append(_compare_times(first, second))
    ordered = sorted(each.p_value for each in found)
    passed = list(itertools.takewhile(lambda pair: pair[1] <= _LEVEL / (len(found) - pair[0]), enumerate(ordered)))
    has_several_tasks = len({score.task for score in scores}) > 1
    return [
        (f"{each.first.task}: " if has_several_tasks else "")
        + each.sentence(bool(passed) and each.p_value <= passed[-1][1])
        for each in found
    ]
