from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.train.evaluation.settings import RunSelection
from robostage.train.open_loop.settings import OpenLoopSettings


@cli.command("open-loop")
@click.argument("checkpoints", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--project-root",
    type=click.Path(path_type=Path),
    help="Holds checkpoints/, and gets open_loop/. Default: a given checkpoint's own, else the current folder.",
)
@settings_flags(RunSelection, "selection")
@click.option("--step", type=int, help="The step of each run. Default: the newest.")
@settings_flags(OpenLoopSettings, "given")
def command(
    checkpoints: Sequence[Path],
    project_root: Path | None,
    selection: dict[str, Any],
    step: int | None,
    given: dict[str, Any],
) -> None:
    """Compare predicted chunks with held-out ones, for each part and speed, beside a robot that holds still.

    It needs no simulator. CHECKPOINTS are folders of runs or of steps, or with --test-repo-id of published policies.
    Without any, the runs under --project-root are measured.
    """
    settings = OpenLoopSettings(**given)
    if checkpoints and any(selection.values()):
        raise click.UsageError("Give checkpoints, or select runs with --only, --exclude and --train-config; not both.")
    from robostage.train.evaluation.runs import checkpoint_at, find_trained_runs
    from robostage.train.open_loop import evaluate_open_loop

    paths = checkpoints or find_trained_runs(project_root or Path(), RunSelection(**selection))
    for path in [checkpoint_at(path, step) for path in paths]:
        result = evaluate_open_loop(path, settings, project_root=project_root)
        click.echo(f"{path}{', the tiny stand-in and not PI0.5' * result.stand_in}: {result.conditions()}")
        click.echo(f"{result.table()}\nResults and plots: {result.path}\n")
