"""What a finished loop found: success by round, the round that it chose, and whether that one helped."""

from dataclasses import dataclass, replace
from typing import Any

from robostage.core.files import read_json, read_json_lines
from robostage.core.pairs import MANIFEST
from robostage.core.trials import compare_success
from robostage.train.evaluation.scores import Difference, Outcome, Score, paired_difference, score
from robostage.train.improve.folder import SPEEDS_TAG, WITHOUT_ROLLOUTS, LoopFolder, policy_name
from robostage.train.improve.trials import trials_by_round

_LEVEL = 0.05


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
    corrected_rollouts: int = 0
    corrected_frames: int = 0


@dataclass(frozen=True)
class Variant:
    name: str
    rounds: list[Round]
    chosen: int
    behind_method: Difference | None  # the method's chosen round less this variant's


@dataclass(frozen=True)
class Results:
    """The first variant is the method, and the others are its controls."""

    variants: list[Variant]
    speeds: list[Score]
    policy: str
    verdict: list[str]
    untried: str | None = None  # the newest round, if it has not been evaluated


def outcomes(loop: LoopFolder, variant: str, number: int, *, reported: bool = True) -> list[Outcome]:
    """A round's episodes on the reported starts, or on those for choosing. No start is in both sets."""
    evaluation = loop.evaluation(policy_name(variant, number))
    found = evaluation.outcomes if evaluation else ()
    return [one for one in found if one.speed == 1 and (one.start < loop.settings.starts) == reported]


def chosen_round(loop: LoopFolder, variant: str) -> int:
    """The earliest round with the best score on the starts for choosing."""
    scores = [_score(outcomes(loop, variant, number, reported=False)) for number in range(loop.settings.rounds + 1)]
    rates = [(found and found.success_rate) or 0.0 for found in scores]
    return rates.index(max(rates))


def read_results(loop: LoopFolder) -> Results:
    settings, variants = loop.settings, []
    if settings.rollouts:
        return _results_of_trials(loop)
    best = chosen_round(loop, settings.method)
    for name in settings.variants:
        chosen, rounds = chosen_round(loop, name), [_round(loop, name, n) for n in range(settings.rounds + 1)]
        behind = paired_difference(outcomes(loop, settings.method, best), outcomes(loop, name, chosen))
        variants.append(Variant(name, rounds, chosen, None if name == settings.method else behind))
    policy = policy_name(settings.method, best)
    speeds = loop.evaluation(policy + SPEEDS_TAG)
    return Results(variants, speeds.scores() if speeds else [], str(loop.run(policy)), _verdict(loop, variants))


def _results_of_trials(loop: LoopFolder) -> Results:
    """A round is chosen by the lower end of its interval, so that a few lucky trials cannot carry it."""
    method, last, tried = loop.settings.method, loop.settings.rounds, trials_by_round(loop)
    chosen = max(tried, key=lambda number: tried[number].interval[0], default=0)
    gains = {number: compare_success(own, tried[0]) for number, own in tried.items() if number and 0 in tried}
    rounds = []
    for number in range(last + 1):
        own, gain = tried.get(number), gains.get(number)
        marks = [Outcome("", start, 1.0, start < own.successes, 1) for start in range(own.trials)] if own else []
        over_start = Difference(gain.difference, gain.interval) if gain else None
        rounds.append(replace(_round(loop, method, number), reported=_score(marks), over_start=over_start))
    if chosen in gains:
        helped = "it helped" if gains[chosen].p_value <= _LEVEL / len(gains) else "is not shown to help"
        verdict = [f"Round {chosen} did best in the marked trials, and {helped}: {rounds[chosen].over_start}."]
    elif chosen:
        verdict = [f"Round {chosen} did best in the marked trials. The starting policy has none to compare it with."]
    else:
        verdict = ["No round is shown to help, so keep the starting policy for now."]
    if last not in tried:
        verdict.append(
            f"Round {last} has not been evaluated. Record trials of it, and mark them in `robostage review`."
        )
    policy, newest = (str(loop.run(policy_name(method, number))) for number in (chosen, last))
    return Results([Variant(method, rounds, chosen, None)], [], policy, verdict, None if last in tried else newest)


def _score(found: list[Outcome]) -> Score | None:
    return next(iter(score(found)), None)


def _round(loop: LoopFolder, variant: str, number: int) -> Round:
    reported, pairs = outcomes(loop, variant, number), loop.pairs(variant, number) if number else {}
    has_rollouts = number and variant != WITHOUT_ROLLOUTS
    listing = loop.rollouts(variant, number) / "meta/episodes.jsonl" if has_rollouts else None
    flags = [line.get("success") for line in read_json_lines(listing)] if listing and listing.exists() else []
    is_there = has_rollouts and loop.rollouts(variant, number).exists()
    corrections = loop.corrections(loop.rollouts(variant, number)) if is_there else []
    agreements = [_agreement(read_json(folder / MANIFEST)) for folder in pairs if (folder / MANIFEST).exists()]
    right, wrong = (sum(found.get(name, 0) for found in agreements) for name in ("right", "wrong"))
    return Round(
        number=number,
        reported=_score(reported),
        selection=_score(outcomes(loop, variant, number, reported=False)),
        over_start=paired_difference(reported, outcomes(loop, variant, 0)) if number else None,
        rollouts=len(flags) or None,
        successful_rollouts=sum(map(bool, flags)) if flags and None not in flags and not corrections else None,
        label_accuracy=100 * right / (right + wrong) if right + wrong else None,
        corrected_rollouts=len(corrections),
        corrected_frames=sum(corrections),
    )


def _agreement(manifest: dict[str, Any]) -> dict[str, Any]:
    agreement, video = manifest["training"]["agreement"], manifest["settings"]["video"]
    return agreement[video["target"]] if agreement and video else {}


def _verdict(loop: LoopFolder, variants: list[Variant]) -> list[str]:
    method, *controls = variants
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
        if not loop.can_vote_on_demonstrations(control.name):
            lines.append(f"The demonstrations have no {control.name}, so that control paired only rollouts.")
    return lines
