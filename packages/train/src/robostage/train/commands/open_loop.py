from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.train.commands._shared import chosen_policies, run_options
from robostage.train.model.config import STAND_IN
from robostage.train.open_loop.settings import OpenLoopSettings


@cli.command("open-loop")
@run_options
@settings_flags(OpenLoopSettings, "given")
def command(checkpoints: Sequence[str], project_root: Path | None, given: dict[str, Any], **choice: Any) -> None:
    """Compare predicted chunks with held-out ones, for each part and speed, beside a robot that holds still.

    It needs no simulator. CHECKPOINTS are folders of runs or of steps; with --test-repo-id, also published policies and
    servers' addresses. Without any, the runs under --project-root are measured.
    """
    settings = OpenLoopSettings(**given)
    from robostage.train.open_loop import evaluate_open_loop

    for source in chosen_policies(checkpoints, project_root, **choice):
        result = evaluate_open_loop(source, settings, project_root=project_root)
        click.echo(f"{source}{f' ({STAND_IN})' if result.stand_in else ''}: {result.conditions()}")
        click.echo(f"{result.table()}\n{result.speeds_in_words()}\nResults and plots: {result.path}\n")
