"""The tables of docs/speed-study.md, from whichever evaluations are finished."""

import shutil
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.common import hardware, print_table
from benchmarks.study.differences import Difference, speed_error_difference, success_difference
from benchmarks.study.plan import COMPARISONS, CONFIG, LONG_RUNS, RUNS, SHORT_RUNS, SHORT_SPEEDS, UNSEEN_SPEEDS, Study
from benchmarks.study.runner import core_minutes
from robostage.core.files import atomic_file
from robostage.train.evaluation import Evaluation, Score
from robostage.train.evaluation.results import EVALUATIONS_FOLDER, SUMMARY_FILE
from robostage.train.evaluation.runs import short_name

LEAST_SUCCESS = 0.8
LARGEST_SPEED_ERROR = 0.1
FEWEST_STARTS = 30


def finished_evaluations(study: Study) -> dict[str, Evaluation]:
    found = {}
    for run in RUNS:
        pattern = f"{EVALUATIONS_FOLDER}/{CONFIG}/*/{study.evaluation_name(run)}/{SUMMARY_FILE}"
        for path in study.project_root(run).glob(pattern):
            if short_name(path.parents[1].name) == run:
                found[run] = Evaluation.open(path.parent)
    return found


def missed_targets(scores: Sequence[Score]) -> Iterator[str]:
    for score in scores:
        if score.episodes < FEWEST_STARTS:
            yield f"only {score.episodes} starts at {score.speed:g}x"
        if (score.success_rate or 0) < LEAST_SUCCESS:
            yield f"{score.successes} of {score.episodes} succeed at {score.speed:g}x"
        if score.realised_speed is None:
            yield f"no realised speed at {score.speed:g}x"
        elif abs(score.realised_speed / score.speed - 1) > LARGEST_SPEED_ERROR:
            yield f"{score.realised_speed:.2f}x when told {score.speed:g}x"


def print_summary(study: Study) -> None:
    evaluations = finished_evaluations(study)
    scores = {run: {score.speed: score for score in one.scores()} for run, one in evaluations.items()}
    print(
        f"The tiny stand-in on the simulated lift task and the widened controller, not PI0.5 on LIBERO. {hardware()}."
    )
    print("Brackets hold 95% intervals over the starts.")
    _print_long_runs(study, {run: scores[run] for run in LONG_RUNS if run in scores})
    _print_short_runs(study, {run: scores[run] for run in SHORT_RUNS if run in scores})
    _print_comparisons(evaluations, scores)
    minutes = core_minutes(study.out)
    rows = [*minutes.items(), ("all", sum(minutes.values()))]
    print_table("Cost", ("Step", "Core-minutes"), [(step, f"{cost:.1f}") for step, cost in rows])
    if missing := [run for run in RUNS if run not in evaluations]:
        print(f"\nNot evaluated yet: {', '.join(missing)}.")


def copy_pictures(study: Study) -> None:
    """Put the plot and the clip that the docs show, both made by the long runs' report, in images/."""
    report = study.project_root("range_wide") / "report"
    wanted = {
        "realised-speed.png": "figures/realised_robostage.png",
        "three-speeds.gif": f"clips/{CONFIG}/*range_wide*/{study.evaluation_name('range_wide')}-lift.gif",
    }
    for name, pattern in wanted.items():
        for source in report.glob(pattern):
            with atomic_file(study.out / "images" / name) as partial:
                shutil.copyfile(source, partial)


def _print_long_runs(study: Study, scores: Mapping[str, Mapping[float, Score]]) -> None:
    if not scores:
        return
    header = ["Commanded", *(f"`{run}` {column}" for run in scores for column in ("success", "realised"))]
    rows = [
        [
            f"{speed:g}x{' (unseen)' * (speed in UNSEEN_SPEEDS)}",
            *(cell(own[speed]) for own in scores.values() for cell in (_success, _realised)),
        ]
        for speed in study.speeds("range_wide")
    ]
    print_table(f"Long runs, {study.long_steps} steps each", header, rows)
    if "range_wide" in scores:
        missed = "; ".join(missed_targets(list(scores["range_wide"].values())))
        target = f"{LEAST_SUCCESS:.0%} success, and a speed within {LARGEST_SPEED_ERROR:.0%}, at every speed"
        print(f"\nTarget for range_wide ({target}): {f'missed, with {missed}' if missed else 'met'}.")


def _print_short_runs(study: Study, scores: Mapping[str, Mapping[float, Score]]) -> None:
    if not scores:
        return
    retimed = [speed for speed in SHORT_SPEEDS if speed != 1]
    header = ["Run", *(f"Success at {s:g}x" for s in SHORT_SPEEDS), *(f"Realised at {s:g}x" for s in retimed)]
    rows = [
        [f"`{run}`", *(_success(own[s]) for s in SHORT_SPEEDS), *(_realised(own[s]) for s in retimed)]
        for run, own in scores.items()
    ]
    print_table(f"Short runs, {study.short_steps} steps each", header, rows)


def _print_comparisons(evaluations: Mapping[str, Evaluation], scores: Mapping[str, Mapping[float, Score]]) -> None:
    retimed = [speed for speed in SHORT_SPEEDS if speed != 1]
    header = ["Runs", *(f"Success at {s:g}x" for s in SHORT_SPEEDS), *(f"Speed error at {s:g}x" for s in retimed)]
    rows = [
        [
            f"`{one}` less `{other}`",
            *(_points(success_difference(scores[one][s], scores[other][s]), 0) for s in SHORT_SPEEDS),
            *(
                _points(speed_error_difference(evaluations[one].outcomes, evaluations[other].outcomes, s), 1)
                for s in retimed
            ),
        ]
        for one, other in COMPARISONS.items()
        if one in evaluations and other in evaluations
    ]
    if rows:
        print_table("Differences in percentage points; bold where the interval leaves out 0", header, rows)


def _success(score: Score) -> str:
    if score.success_interval is None:
        return "-"
    low, high = score.success_interval
    return f"{score.successes}/{score.episodes} ({100 * low:.0f} to {high:.0%})"


def _realised(score: Score) -> str:
    if score.realised_speed is None:
        return "-"
    if score.speed == 1 or score.realised_interval is None:
        return f"{score.realised_speed:.2f}"
    return "{:.2f} ({:.2f} to {:.2f})".format(score.realised_speed, *score.realised_interval)


def _points(difference: Difference | None, digits: int) -> str:
    if difference is None:
        return "-"
    value, low, high = (f"{x:+.{digits}f}" for x in (difference.points, *difference.interval))
    is_clear = difference.interval[0] > 0 or difference.interval[1] < 0
    return f"**{value}** ({low} to {high})" if is_clear else f"{value} ({low} to {high})"
