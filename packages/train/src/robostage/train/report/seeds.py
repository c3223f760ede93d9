"""Runs that differ only in their seed, scored together."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from robostage.core.fingerprints import differences, to_jsonable
from robostage.core.robot.speeds import spell_speed
from robostage.train.evaluation.results import Evaluation, suite_of
from robostage.train.evaluation.runs import short_name
from robostage.train.evaluation.scores import Outcome, Score, score
from robostage.train.experiments import split_seed
from robostage.train.report.project import ProjectResults, Run

SEEDS_HEADER = (
    "Speed",
    "Success",
    "Lowest and highest seed",
    "Realised speed",
    "Lowest and highest seed",
    "Paired starts",
    "Acceleration",
)

_OF_THE_POLICY = ("weights", "statistics")  # a protocol's other entries say how it was evaluated


@dataclass(frozen=True)
class Spread:
    """Of one figure over the seeds that have it."""

    low: float
    high: float
    deviation: float | None

    @classmethod
    def of(cls, figures: Sequence[float | None]) -> "Spread | None":
        known = [figure for figure in figures if figure is not None]
        return cls(min(known), max(known), statistics.stdev(known) if len(known) > 1 else None) if known else None


@dataclass(frozen=True)
class PooledScore:
    """`score` is over all seeds' episodes. A start is paired with the same seed's at 1x."""

    score: Score
    seeds: int
    success: Spread | None
    realised: Spread | None

    def with_spread_as_interval(self) -> Score:
        success, realised = ((one.low, one.high) if one else None for one in (self.success, self.realised))
        return replace(self.score, success_interval=success, realised_interval=realised)

    def cells(self) -> tuple[str, ...]:
        pooled, success, realised = self.score, self.success, self.realised
        return (
            spell_speed(pooled.speed),
            f"{pooled.successes}/{pooled.episodes} ({pooled.success_rate:.0%})" if success else "-",
            f"{success.low:.0%} to {success.high:.0%}" if success else "-",
            f"{pooled.realised_speed:.2f}" if realised else "-",
            f"{realised.low:.2f} to {realised.high:.2f}" if realised else "-",
            str(pooled.paired_starts),
            "-" if pooled.acceleration is None else f"{pooled.acceleration:.3g}",
        )


@dataclass(frozen=True)
class SeedGroup:
    experiment: str
    suite: str
    members: Sequence[tuple[Run, Evaluation]]

    @property
    def label(self) -> str:
        run, evaluation = self.members[0]
        name = run.label.replace(short_name(run.name), self.experiment, 1)
        return replace(run, label=f"{name}, {len(self.members)} seeds").label_of(evaluation)

    @property
    def outcomes(self) -> list[Outcome]:
        """Each seed's tasks have names of their own, so that a start is paired only within a seed."""
        return [
            replace(outcome, task=f"{split_seed(run.name)[1]}/{outcome.task}")
            for run, evaluation in self.members
            for outcome in evaluation.outcomes
            if suite_of(outcome.task) == self.suite
        ]

    def scores(self) -> list[PooledScore]:
        each = [one for _, evaluation in self.members for one in evaluation.scores(self.suite)]
        pooled = []
        for total in score(self.outcomes):
            own = [one for one in each if one.speed == total.speed]
            success, realised = [one.success_rate for one in own], [one.realised_speed for one in own]
            pooled.append(PooledScore(total, len(own), Spread.of(success), Spread.of(realised)))
        return pooled


def find_seed_groups(project: ProjectResults, suite: str) -> list[SeedGroup]:
    """The experiments with several seeds that were evaluated alike. Those that cannot be pooled get a note."""
    alike: dict[tuple[str, str, str, str], list[tuple[Run, Evaluation]]] = {}
    for run, one in project.evaluations_of(suite):
        key = short_name(split_seed(run.name)[0]), run.config, one.controller, one.tag
        alike.setdefault(key, []).append((run, one))
    groups = []
    for (experiment, *_), members in alike.items():
        if len({run.name for run, _ in members}) < 2:
            continue
        # Of several evaluated steps, each run's last is pooled.
        members = list({run.name: (run, one) for run, one in members}.values())
        first, *others = (_conditions(run, one, suite) for run, one in members)
        shared = [{key: value for key, value in other.items() if key in first} for other in others]
        if changes := [line for other in shared for line in differences({key: first[key] for key in other}, other)]:
            project.notes.append(f"The seeds of {experiment} are not pooled, since they differ in more: {changes[0]}.")
        else:
            groups.append(SeedGroup(experiment, suite, members))
    return groups


def _conditions(run: Run, evaluation: Evaluation, suite: str) -> dict[str, Any]:
    conditions = {
        "step": evaluation.step,
        "tasks": sorted(evaluation.tasks_of(suite)),
        "protocol": {name: value for name, value in evaluation.protocol.items() if name not in _OF_THE_POLICY},
    }
    if run.checkpoint is not None:
        settings = run.checkpoint.config.learning_settings()
        conditions |= {name: value for name, value in settings.items() if name != "seed"}
        conditions["dataset"] = run.checkpoint.identity["dataset"]["states_and_actions"]
    return to_jsonable(conditions)
