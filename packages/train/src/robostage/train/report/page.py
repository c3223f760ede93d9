"""Writing the report's folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from robostage.core import trials
from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file
from robostage.core.html import file_uri, render_page
from robostage.core.progress import say
from robostage.core.robot.speeds import speed_order, spell_speed
from robostage.train.evaluation.results import Evaluation, file_name, suite_of
from robostage.train.evaluation.settings import ReportSettings
from robostage.train.evaluation.tables import SCORE_HEADER, brief_cell, score_cells
from robostage.train.model.config import STAND_IN
from robostage.train.open_loop import results as open_loop
from robostage.train.report import charts
from robostage.train.report.clips import outcomes_with_video, write_clip
from robostage.train.report.data_files import write_data_files
from robostage.train.report.differences import DIFFERENCES_HEADER, Contender, compare, with_first_baselines
from robostage.train.report.project import ProjectResults, Run, read_project
from robostage.train.report.seeds import SEEDS_HEADER, SeedGroup, find_seed_groups

_LOSSES = {"loss": "Training loss", "held_out_loss": "Held-out loss", "track_loss": "Track loss"}
_CLIPS_PER_SUITE = 2  # for each evaluation; one for every LIBERO task would make the page too large to send


def write_report(
    project_root: str | Path = ".", settings: ReportSettings | None = None, *, out: str | Path | None = None
) -> Path:
    """Report on whatever `project_root` holds, into `out` (by default its `report` folder); return the page's path."""
    settings, root = settings or ReportSettings(), Path(project_root).expanduser().absolute()
    out = Path(out).expanduser() if out else root / "report"
    project = read_project(root, settings)
    groups = {suite: find_seed_groups(project, suite) for suite in project.suites}
    suites = [_suite_section(project, suite, groups[suite], settings, out) for suite in project.suites]
    losses = [
        _saved(figure, metric, title, settings, out)
        for metric, title in _LOSSES.items()
        if (figure := charts.loss_chart(project.runs, metric, title)) is not None
    ]
    write_data_files(
        out,
        project,
        [group for own in groups.values() for group in own],
        [one for suite in suites for one in suite["differences"]],
    )
    page = out / "report.html"
    render_page(
        page,
        __package__,
        "report.html",
        title="Commanded speed: report",
        project=project,
        suites=suites,
        losses=losses,
        header=SCORE_HEADER,
        stand_in=STAND_IN,
        cells=score_cells,
        spell=spell_speed,
        differences_header=DIFFERENCES_HEADER,
        with_first_baselines=with_first_baselines,
        pool_header=SEEDS_HEADER,
        open_loop=_open_loop_sections(project),
        trials_header=trials.HEADER,
        trial_verdicts=trials.verdicts(project.trials),
        open_loop_header=open_loop.HEADER,
    )
    for note in project.notes:
        say(note)
    return page


def _suite_section(
    project: ProjectResults, suite: str, groups: Sequence[SeedGroup], settings: ReportSettings, out: Path
) -> dict[str, Any]:
    pairs = project.evaluations_of(suite)
    pool_of = {one.path: group for group in groups for _, one in group.members}
    series, contenders = [], []
    for number, run in enumerate(project.runs):
        for variant, one in enumerate(one for one in run.evaluations if suite in one.suites):
            if (group := pool_of.get(one.path)) is None:
                series.append(charts.Series(run.label_of(one), number, variant, one.scores(suite), one.rate))
                contenders.append(
                    Contender(run.label_of(one), one, [o for o in one.outcomes if suite_of(o.task) == suite])
                )
            elif one is group.members[0][1]:
                scores = [each.with_spread_as_interval() for each in group.scores()]
                series.append(charts.Series(group.label, number, variant, scores, one.rate, is_pooled=True))
                contenders.append(Contender(group.label, one, group.outcomes))
    subjects = list(dict.fromkeys(one.subject(suite) for _, one in pairs))
    if len({frozenset(one.tasks_of(suite)) for _, one in pairs}) > 1:
        project.notes.append(f"The evaluations on {'; '.join(subjects)} share a chart, but not their tasks.")
    return {
        "title": subjects[0] if len(subjects) == 1 else f"{suite} tasks",
        "name": suite,
        "speeds": sorted({score.speed for one in series for score in one.scores}, key=speed_order),
        "differences": list(compare(suite, contenders)),
        "overview": [(one.label, {score.speed: brief_cell(score) for score in one.scores}) for one in series],
        "charts": [
            _saved(charts.success_chart(series), f"success_{suite}", "Success by commanded speed", settings, out),
            _saved(charts.realised_chart(series), f"realised_{suite}", "Realised and commanded speed", settings, out),
            _saved(charts.time_chart(series), f"time_{suite}", "Success against time", settings, out),
        ],
        "groups": groups,
        "evaluations": [
            {
                "label": run.label_of(one),
                "evaluation": one,
                "trained_speeds": run.checkpoint and run.checkpoint.config.data.describe_speeds(),
                "tasks": one.tasks_of(suite),
                "clips": list(_clips(project, run, one, suite, settings, out)),
            }
            for run, one in pairs
        ],
    }


def _clips(
    project: ProjectResults, run: Run, evaluation: Evaluation, suite: str, settings: ReportSettings, out: Path
) -> Iterator[dict[str, Any]]:
    filmed = [outcomes_with_video(evaluation, task, settings.clip_speeds) for task in evaluation.tasks_of(suite)]
    for outcomes in [outcomes for outcomes in filmed if outcomes][:_CLIPS_PER_SUITE]:
        task = outcomes[0].task
        path = out / "clips" / run.config / run.name / f"{evaluation.path.name}-{file_name(task)}.mp4"
        try:
            write_clip(path, evaluation, outcomes, gif=settings.gif)
        except DatasetError as error:
            project.notes.append(f"A clip is left out. {error.problem} Delete it and evaluate again to record it anew.")
            continue
        yield {"uri": file_uri(path), "task": task, "start": outcomes[0].start}


def _open_loop_sections(project: ProjectResults) -> list[dict[str, Any]]:
    return [
        {
            "label": run.label,
            "result": result,
            "plots": {speed: file_uri(path) for speed in result.speeds if (path := result.plot_path(speed)).is_file()},
        }
        for run in project.runs
        for result in run.open_loop
    ]


def _saved(figure: Figure, name: str, description: str, settings: ReportSettings, out: Path) -> dict[str, str]:
    path = out / "figures" / f"{name}.png"
    for each in (path, *(path.with_suffix(f".{suffix}") for suffix in settings.charts)):
        with atomic_file(each) as partial, rc_context({"pdf.fonttype": 42}):  # many venues refuse Type 3 fonts
            figure.savefig(partial, dpi=150)
    return {"uri": file_uri(path), "description": description}
