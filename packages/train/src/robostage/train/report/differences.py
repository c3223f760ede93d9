"""How experiments differ in success, on the same starts and at the same commanded speed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from robostage.core.robot.speeds import Speed, speed_order, spell_speed
from robostage.train.evaluation.results import Evaluation
from robostage.train.evaluation.scores import Difference, Outcome, paired_difference

DIFFERENCES_HEADER = ("Speed", "Experiment", "Less", "Difference in success, with 95% interval")
_SAME_EPISODES = ("seed", "max_steps", "loop", "env_args")


@dataclass(frozen=True)
class Contender:
    """An evaluation, or the seeds of an experiment together, of which `evaluation` is then the first."""

    label: str
    evaluation: Evaluation
    outcomes: Sequence[Outcome]

    @property
    def is_resampled(self) -> bool:
        return bool(self.evaluation.protocol.get("resample_chunks"))

    def has_the_starts_of(self, other: "Contender") -> bool:
        own, theirs = self.evaluation, other.evaluation
        is_alike = all(own.protocol.get(name) == theirs.protocol.get(name) for name in _SAME_EPISODES)
        return is_alike and own.controller == theirs.controller

    def at(self, speed: Speed) -> list[Outcome]:
        return [one for one in self.outcomes if one.speed == speed]


@dataclass(frozen=True)
class Comparison:
    suite: str
    speed: Speed
    experiment: str
    baseline: str
    difference: Difference

    def cells(self) -> tuple[str, ...]:
        return spell_speed(self.speed), self.experiment, self.baseline, str(self.difference)


def compare(suite: str, contenders: Sequence[Contender]) -> Iterator[Comparison]:
    """Every pair that shares starts. A baseline comes before those that are compared with it, a resampled one first."""
    ordered = sorted(contenders, key=lambda one: not one.is_resampled)
    for speed in sorted({one.speed for each in contenders for one in each.outcomes}, key=speed_order):
        for baseline, other in itertools.combinations(ordered, 2):
            # At 1x, a policy is the same with its chunks resampled.
            is_itself = speed == 1 and baseline.is_resampled and baseline.evaluation.run_id == other.evaluation.run_id
            if is_itself or not other.has_the_starts_of(baseline):
                continue
            if difference := paired_difference(other.at(speed), baseline.at(speed)):
                yield Comparison(suite, speed, other.label, baseline.label, difference)


def with_first_baselines(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """One for each experiment and speed, which is what a page has room for."""
    firsts: dict[tuple[Speed, str], Comparison] = {}
    for one in comparisons:
        firsts.setdefault((one.speed, one.experiment), one)
    return list(firsts.values())
