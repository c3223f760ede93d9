"""Writes the report's numbers as report.json and as CSV files, which hold the same rows."""

import csv
import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from robostage.core.files import atomic_file, write_json
from robostage.core.robot.speeds import stored_speed
from robostage.train.evaluation.results import suite_of
from robostage.train.evaluation.runs import short_name
from robostage.train.evaluation.scores import Score
from robostage.train.report.differences import Comparison
from robostage.train.report.project import ProjectResults, Run
from robostage.train.report.seeds import SeedGroup

type Row = dict[str, Any]

_VERSION = 1
_RUN_COLUMNS = ("experiment", "config", "run", "stand_in")
_EVALUATION_COLUMNS = ("step", "controller", "tag", "speed_integration", "retiming")
_SCORE_COLUMNS = (
    *("speed", "episodes", "successes", "crashes", "success_rate", "success_low", "success_high"),
    *(
        "mean_steps_to_success",
        "realised_speed",
        "realised_low",
        "realised_high",
        "paired_starts",
        "clipped_share",
        "acceleration",
    ),
)
_RESULT_COLUMNS = (*_RUN_COLUMNS, *_EVALUATION_COLUMNS, "complete", "suite", "task", *_SCORE_COLUMNS)
_REPLAY_COLUMNS = ("dataset", "task", "controller", "retiming", *_SCORE_COLUMNS)
_LOSS_COLUMNS = (*_RUN_COLUMNS, "step", "metric", "value")
_SPREAD_COLUMNS = tuple(f"{name}_{end}" for name in ("success", "realised") for end in ("min", "max", "std"))
_POOLED_SCORE_COLUMNS = tuple(name for name in _SCORE_COLUMNS if not name.endswith(("_low", "_high")))
_SEED_COLUMNS = (
    "experiment",
    "config",
    *_EVALUATION_COLUMNS,
    "suite",
    "seeds",
    *_POOLED_SCORE_COLUMNS,
    *_SPREAD_COLUMNS,
)
_OPEN_LOOP_COLUMNS = (*_RUN_COLUMNS, "step", "dataset", "chunks", "speed", "part", "error", "baseline_error", "gain")
_TRIAL_COLUMNS = (
    *("task", "policy", "speed", "successes", "trials", "unmarked", "dropped"),
    *("success_low", "success_high", "timed", "mean_seconds"),
)
_DIFFERENCE_COLUMNS = ("suite", "speed", "experiment", "baseline", "points", "points_low", "points_high")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_data_files(
    out: Path, project: ProjectResults, groups: Sequence[SeedGroup], comparisons: Sequence[Comparison]
) -> None:
    results, losses, replays = list(_results(project)), list(_losses(project)), list(_replays(project))
    _write_csv(out / "report.csv", _RESULT_COLUMNS, results)
    _write_csv(out / "losses.csv", _LOSS_COLUMNS, losses)
    _write_csv(out / "replays.csv", _REPLAY_COLUMNS, replays)
    seeds, open_loop = list(_seeds(groups)), list(_open_loop(project))
    _write_csv(out / "seeds.csv", _SEED_COLUMNS, seeds)
    _write_csv(out / "open_loop.csv", _OPEN_LOOP_COLUMNS, open_loop)
    tables = {"results": results, "losses": losses, "replays": replays, "seeds": seeds, "open_loop": open_loop}
    tables["trials"] = list(_trials(project))
    _write_csv(out / "trials.csv", _TRIAL_COLUMNS, tables["trials"])
    tables["differences"] = list(_differences(comparisons))
    _write_csv(out / "differences.csv", _DIFFERENCE_COLUMNS, tables["differences"])
    write_json(out / "report.json", {"format_version": _VERSION, "notes": project.notes, **tables})


def _results(project: ProjectResults) -> Iterator[Row]:
    for run in project.runs:
        for evaluation in run.evaluations:
            about = _about(run) | {name: getattr(evaluation, name) for name in _EVALUATION_COLUMNS}
            for name in (*evaluation.suites, *evaluation.tasks):
                suite, task = (name, "all") if name in evaluation.suites else (suite_of(name), name)
                for score in evaluation.scores(name):
                    yield about | {"complete": evaluation.is_complete, "suite": suite, "task": task} | _flat(score)


def _seeds(groups: Sequence[SeedGroup]) -> Iterator[Row]:
    for group in groups:
        run, evaluation = group.members[0]
        about = {"experiment": group.experiment, "config": run.config}
        about |= {name: getattr(evaluation, name) for name in _EVALUATION_COLUMNS}
        for one in group.scores():
            figures = {name: value for name, value in _flat(one.score).items() if name in _POOLED_SCORE_COLUMNS}
            spreads = [dataclasses.astuple(each) if each else (None,) * 3 for each in (one.success, one.realised)]
            spread = dict(zip(_SPREAD_COLUMNS, (*spreads[0], *spreads[1]), strict=True))
            yield about | {"suite": group.suite, "seeds": one.seeds} | figures | spread


def _open_loop(project: ProjectResults) -> Iterator[Row]:
    for run in project.runs:
        for result in run.open_loop:
            about = _about(run) | {"step": result.step, "dataset": result.dataset, "chunks": result.chunks}
            for row in result.errors:
                yield about | dataclasses.asdict(row) | {"speed": stored_speed(row.speed), "gain": row.gain}


def _losses(project: ProjectResults) -> Iterator[Row]:
    for run in project.runs:
        for line in run.metrics:
            for metric, value in line.items():
                if "loss" in metric:
                    yield _about(run) | {"step": line["step"], "metric": metric, "value": value}


def _replays(project: ProjectResults) -> Iterator[Row]:
    for dataset, results in project.replays.items():
        for result in results:
            about = {"dataset": dataset, "task": result.task, "controller": result.controller}
            for score in result.scores:
                yield about | {"retiming": result.retiming.describe()} | _flat(score)


def _trials(project: ProjectResults) -> Iterator[Row]:
    for score in project.trials:
        row = dataclasses.asdict(score)
        row["success_low"], row["success_high"] = score.interval if score.trials else (None, None)
        row |= {"timed": len(score.seconds), "mean_seconds": statistics.fmean(score.seconds) if score.seconds else None}
        yield {name: row[name] for name in _TRIAL_COLUMNS}


def _differences(comparisons: Sequence[Comparison]) -> Iterator[Row]:
    for one in comparisons:
        low, high = one.difference.interval
        about = {
            "suite": one.suite,
            "speed": stored_speed(one.speed),
            "experiment": one.experiment,
            "baseline": one.baseline,
        }
        yield about | {"points": one.difference.points, "points_low": low, "points_high": high}


def _about(run: Run) -> Row:
    return dict(zip(_RUN_COLUMNS, (short_name(run.name), run.config, run.name, run.stand_in), strict=True))


def _flat(score: Score) -> Row:
    values: Row = dataclasses.asdict(score) | {"speed": stored_speed(score.speed)}
    for name in ("success", "realised"):
        values[f"{name}_low"], values[f"{name}_high"] = values[f"{name}_interval"] or (None, None)
    return {name: values[name] for name in _SCORE_COLUMNS}


def _write_csv(path: Path, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    with atomic_file(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({name: _as_text(value) for name, value in row.items()} for row in rows)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name such as `=1+1`. An apostrophe before it keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
