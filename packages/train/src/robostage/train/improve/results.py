"""What a finished loop found: success by round, the round that it chose, and whether that one helped."""

import math
from dataclasses import dataclass
from typing import Any

from robostage.core.files import read_json, read_json_lines
from robostage.core.pairs import MANIFEST
from robostage.train.evaluation.scores import Interval, Outcome, Score, score
from robostage.train.improve.layout import ARMS_WITHOUT_ROLLOUTS, SPEEDS_TAG, Layout, policy_name

_Z_95 = 1.96


@dataclass(frozen=True)
class Difference:
    """One policy's success less another's on the same starts, in points, with its 95% interval."""

    points: float
    interval: Interval

    def __str__(self) -> str:
        return f"{self.points:+.0f} points ({self.interval[0]:+.0f} to {self.interval[1]:+.0f})"


@dataclass(frozen=True)
class Round:
    """Round 0 is the starting policy. A figure is None where there is no simulator, or no truth, to give it."""

    number: int
    reported: Score | None
    selection: Score | None
    over_start: Difference | None
    rollouts: int | None
    successful_rollouts: int | None
    label_accuracy: float | None


@dataclass(frozen=True)
class Arm:
    name: str
    rounds: list[Round]
    chosen: int
    behind_method: Difference | None  # the method's chosen round less this arm's


@dataclass(frozen=True)
class Results:
    """The first arm is the method, and the others are its controls."""

    arms: list[Arm]
    speeds: list[Score]
    policy: str
    verdict: list[str]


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


def outcomes(layout: Layout, arm: str, number: int, *, reported: bool = True) -> list[Outcome]:
    """A round's episodes on the reported starts, or on those for choosing. The two sets never meet."""
    evaluation = layout.evaluation(policy_name(arm, number))
    found = evaluation.outcomes if evaluation else ()
    return [one for one in found if one.speed == 1 and (one.start < layout.settings.starts) == reported]


def chosen_round(layout: Layout, arm: str) -> int:
    """The earliest that does best on the starts for choosing. With no simulator, the last."""
    if layout.settings.rollouts:
        return layout.settings.rounds
    scores = [_score(outcomes(layout, arm, number, reported=False)) for number in range(layout.settings.rounds + 1)]
    rates = [(found and found.success_rate) or 0.0 for found in scores]
    return rates.index(max(rates))


def read_results(layout: Layout) -> Results:
    settings, arms = layout.settings, []
    best = chosen_round(layout, settings.method)
    for name in settings.arms:
        chosen, rounds = chosen_round(layout, name), [_round(layout, name, n) for n in range(settings.rounds + 1)]
        behind = paired_difference(outcomes(layout, settings.method, best), outcomes(layout, name, chosen))
        arms.append(Arm(name, rounds, chosen, None if name == settings.method else behind))
    policy = policy_name(settings.method, best)
    speeds = layout.evaluation(policy + SPEEDS_TAG)
    return Results(arms, speeds.scores() if speeds else [], str(layout.run(policy)), _verdict(layout, arms))


def _score(found: list[Outcome]) -> Score | None:
    return next(iter(score(found)), None)


def _round(layout: Layout, arm: str, number: int) -> Round:
    reported, pairs = outcomes(layout, arm, number), layout.pairs(arm, number) if number else {}
    has_rollouts = number and arm not in ARMS_WITHOUT_ROLLOUTS
    listing = layout.rollouts(arm, number) / "meta/episodes.jsonl" if has_rollouts else None
    flags = [line.get("success") for line in read_json_lines(listing)] if listing and listing.exists() else []
    agreements = [_agreement(read_json(folder / MANIFEST)) for folder in pairs if (folder / MANIFEST).exists()]
    right, wrong = (sum(found.get(name, 0) for found in agreements) for name in ("right", "wrong"))
    return Round(
        number=number,
        reported=_score(reported),
        selection=_score(outcomes(layout, arm, number, reported=False)),
        over_start=paired_difference(reported, outcomes(layout, arm, 0)) if number else None,
        rollouts=len(flags) or None,
        successful_rollouts=sum(map(bool, flags)) if flags and None not in flags else None,
        label_accuracy=100 * right / (right + wrong) if right + wrong else None,
    )


def _agreement(manifest: dict[str, Any]) -> dict[str, Any]:
    agreement, video = manifest["training"]["agreement"], manifest["settings"]["video"]
    return agreement[video["target"]] if agreement and video else {}


def _verdict(layout: Layout, arms: list[Arm]) -> list[str]:
    method, *controls = arms
    if layout.settings.rollouts:
        return [f"Round {method.chosen} is trained and has not been evaluated, so nothing shows that it helped."]
    if not method.chosen:
        return ["No round helped: on the starts for choosing, none beat the starting policy. Keep that one."]
    gain = method.rounds[method.chosen].over_start
    if gain is None or gain.interval[0] <= 0:
        lines = [f"No round is shown to help. Round {method.chosen} was chosen, and is {gain} on the reported starts."]
    else:
        lines = [f"Round {method.chosen} was chosen, and it helped: {gain} on the reported starts."]
    for control in controls:
        if (lead := control.behind_method) is not None:
            low, high = lead.interval
            how = "better than" if low > 0 else "worse than" if high < 0 else "not shown to differ from"
            lines.append(f"It is {how} the control `{control.name}`: {lead}.")
        if not layout.can_vote_on_demonstrations(control.name):
            lines.append(f"The demonstrations have no {control.name}, so that control paired only rollouts.")
    return lines
