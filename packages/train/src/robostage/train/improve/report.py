"""A loop's results as one page, and as JSON."""

from typing import Any

from matplotlib.figure import Figure

from robostage.core.files import write_json
from robostage.core.fingerprints import to_jsonable
from robostage.core.html import figure_uri, file_uri, render_page
from robostage.train.checkpoint import Checkpoint
from robostage.train.evaluation.results import video_path
from robostage.train.improve.folder import START, LoopFolder, policy_name
from robostage.train.improve.results import Results, outcomes, read_results
from robostage.train.model.config import STAND_IN

VERSION = 1
_DESCRIPTIONS = {
    "best_tries": "Following the tries that video ranks best, and any corrections",
    "advantage": "Cloning the frames after which progress rises most, and any corrections",
    "corrections": "Cloning the frames in which an expert took over",
    "clone_winners": "Cloning the segments that video prefers",
    "preference": "The preference loss, on labels from video",
    "demonstrations": "As many steps on the demonstrations alone",
    "successes": "Cloning the rollouts and demonstrations that truly succeeded",
}
_NUDGE = 0.04  # of a round, so that the variants' intervals do not hide each other


def write_report(loop: LoopFolder) -> Results:
    results, stand_in = read_results(loop), Checkpoint.open(loop.start).stand_in
    render_page(
        loop.report,
        "robostage.train.improve",
        "report.html",
        title="Improving a policy",
        results=results,
        settings=loop.settings,
        stand_in=STAND_IN if stand_in else None,
        descriptions=_DESCRIPTIONS,
        chart=None if loop.settings.rollouts else figure_uri(_chart(results)),
        clips=_clips(loop, results),
    )
    about = {"version": VERSION, "stand_in": stand_in, "settings": loop.settings.to_dict()}
    summary = to_jsonable(results)
    write_json(loop.summary, about | {"arms": summary.pop("variants"), **summary})
    return results


def _chart(results: Results) -> Figure:
    figure = Figure(figsize=(6.5, 3.6))
    axes = figure.subplots()
    for place, variant in enumerate(results.variants):
        shift, colour, points = _NUDGE * (place - (len(results.variants) - 1) / 2), f"C{place}", []
        for one in variant.rounds:
            if one.reported and one.reported.success_rate is not None and one.reported.success_interval:
                points.append((one.number + shift, 100 * one.reported.success_rate))
                low, high = one.reported.success_interval
                axes.vlines(one.number + shift, 100 * low, 100 * high, colour)
        axes.plot(*zip(*points, strict=True), "o--" if place else "o-", color=colour, label=variant.name)
    rounds = range(len(results.variants[0].rounds))
    axes.set(xlabel="Round", ylabel="Success on the reported starts (%)", ylim=(-3, 103))
    axes.set_xticks(rounds, ["start", *map(str, rounds[1:])])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _clips(loop: LoopFolder, results: Results) -> list[dict[str, Any]]:
    """One start before and after: the first filmed one whose outcome changed, for better or worse, else the first."""
    method = results.variants[0]
    number = method.chosen or loop.settings.rounds
    first, second = loop.evaluation(START), loop.evaluation(policy_name(method.name, number))
    if first is None or second is None:
        return []
    filmed = []
    for both in zip(outcomes(loop, method.name, 0), outcomes(loop, method.name, number), strict=True):
        files = [video_path(evaluation.path, both[0].task, both[0].start, 1) for evaluation in (first, second)]
        if all(file.exists() for file in files):
            filmed.append((both, files))
    if not filmed:
        return []
    both, files = max(filmed, key=lambda each: each[0][0].success != each[0][1].success)
    return [
        {"title": title, "outcome": outcome, "uri": file_uri(file)}
        for title, outcome, file in zip(("Before", f"After round {number}"), both, files, strict=True)
    ]
