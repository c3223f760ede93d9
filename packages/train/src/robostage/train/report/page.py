"""Writing the report's folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file
from robostage.core.html import file_uri, render_page
from robostage.core.progress import say
from robostage.train.evaluation.results import Evaluation
from robostage.train.evaluation.tables import SCORE_HEADER, brief_cell, score_cells
from robostage.train.report import charts
from robostage.train.report.clips import filmed_start, write_clip
from robostage.train.report.findings import Findings, Run, gather
from robostage.train.report.records import write_records

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOSSES = {"loss": "Training loss", "held_out_loss": "Held-out loss", "track_loss": "Track loss"}
_CLIPS_A_SUITE = 2  # for each evaluation; one for every LIBERO task would make the page too large to send


@dataclass(frozen=True)
class ReportSettings:
    """What the report covers.

    Attributes:
        only, exclude: experiments, or runs by name. None is all, and none.
        train_config: only the runs of this config.
        all_steps: every evaluated step of a run, and not only the newest.
        clip_speeds: the speeds in the side-by-side clips. None is all that were filmed.
        gif: also write each clip as a GIF, for pages that play no video.
    """

    only: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    train_config: str | None = None
    all_steps: bool = False
    clip_speeds: tuple[float, ...] | None = None
    gif: bool = False


def write_report(
    project_root: str | Path = ".", settings: ReportSettings | None = None, *, out: str | Path | None = None
) -> Path:
    """Report on whatever `project_root` holds, into `out` (by default its `report` folder); return the page's path."""
    settings, root = settings or ReportSettings(), Path(project_root).expanduser().absolute()
    out = Path(out).expanduser() if out else root / "report"
    findings = gather(
        root,
        only=settings.only,
        exclude=settings.exclude,
        train_config=settings.train_config,
        all_steps=settings.all_steps,
    )
    suites = [_suite_section(findings, suite, settings, out) for suite in findings.suites]
    losses = [
        _saved(figure, out / "figures" / f"{metric}.png", title)
        for metric, title in _LOSSES.items()
        if (figure := charts.loss_chart(findings.runs, metric, title)) is not None
    ]
    write_records(out, findings)
    page = out / "report.html"
    render_page(
        page,
        __package__,
        "report.html",
        title="Commanded speed: report",
        findings=findings,
        suites=suites,
        losses=losses,
        header=SCORE_HEADER,
        cells=score_cells,
    )
    for note in findings.notes:
        say(note)
    return page


def _suite_section(findings: Findings, suite: str, settings: ReportSettings, out: Path) -> dict[str, Any]:
    pairs = findings.evaluations_of(suite)
    series = [
        charts.Series(run.label_of(one), findings.runs.index(run), variant, one.scores(suite))
        for run in findings.runs
        for variant, one in enumerate(one for one in run.evaluations if suite in one.suites)
    ]
    subjects = list(dict.fromkeys(one.subject(suite) for _, one in pairs))
    if len({frozenset(one.tasks_of(suite)) for _, one in pairs}) > 1:
        findings.notes.append(f"The evaluations on {'; '.join(subjects)} share a chart, but not their tasks.")
    figures = out / "figures"
    return {
        "title": subjects[0] if len(subjects) == 1 else f"{suite} tasks",
        "name": suite,
        "speeds": sorted({score.speed for one in series for score in one.scores}),
        "overview": [(one.label, {score.speed: brief_cell(score) for score in one.scores}) for one in series],
        "charts": [
            _saved(charts.success_chart(series), figures / f"success_{suite}.png", "Success by commanded speed"),
            _saved(charts.realised_chart(series), figures / f"realised_{suite}.png", "Realised and commanded speed"),
        ],
        "evaluations": [
            {
                "label": run.label_of(one),
                "evaluation": one,
                "tasks": one.tasks_of(suite),
                "clips": list(_clips(findings, run, one, suite, settings, out)),
            }
            for run, one in pairs
        ],
    }


def _clips(
    findings: Findings, run: Run, evaluation: Evaluation, suite: str, settings: ReportSettings, out: Path
) -> Iterator[dict[str, Any]]:
    filmed = [filmed_start(evaluation, task, settings.clip_speeds) for task in evaluation.tasks_of(suite)]
    for outcomes in [outcomes for outcomes in filmed if outcomes][:_CLIPS_A_SUITE]:
        task = outcomes[0].task
        path = out / "clips" / run.config / run.name / f"{evaluation.path.name}-{task.replace(':', '-')}.mp4"
        try:
            write_clip(path, evaluation, outcomes, gif=settings.gif)
        except DatasetError as error:
            findings.notes.append(f"A clip is left out. {error.problem} Delete it and evaluate again to film it anew.")
            continue
        yield {"uri": file_uri(path), "task": task, "start": outcomes[0].start}


def _saved(figure: "Figure", path: Path, description: str) -> dict[str, str]:
    with atomic_file(path) as partial:
        figure.savefig(partial, dpi=150)
    return {"uri": file_uri(path), "description": description}
