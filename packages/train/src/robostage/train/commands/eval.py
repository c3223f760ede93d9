from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import RobostageError, abridge
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.train.commands._simulator_options import (
    fast_paths_option,
    libero_assets_option,
    refuse_crashes,
    tokenizer_option,
    workers_option,
)
from robostage.train.evaluation.settings import EvalSettings, RunSelection


@cli.command("eval")
@click.argument("checkpoints", nargs=-1, type=click.Path(path_type=Path))
@click.option("--checkpoint", "named", multiple=True, type=click.Path(path_type=Path), help="The same as CHECKPOINTS.")
@click.option(
    "--project-root",
    type=click.Path(path_type=Path),
    help="Holds checkpoints/, and gets evaluations/. Default: a given checkpoint's own, else the current folder.",
)
@settings_flags(RunSelection, "selection")
@click.option("--step", type=int, help="The step of each run. Default: the newest.")
@settings_flags(EvalSettings, "given")
@click.option("--overwrite", is_flag=True, help="Delete this evaluation's earlier results.")
@click.option("--device", default="auto", help="Where the policy runs: auto, cpu, cuda or cuda:<number>.")
@fast_paths_option
@tokenizer_option
@libero_assets_option
@workers_option
def command(
    checkpoints: Sequence[Path],
    named: Sequence[Path],
    project_root: Path | None,
    selection: dict[str, Any],
    step: int | None,
    libero_assets: str | None,
    given: dict[str, Any],
    **options: Any,
) -> None:
    """Run policies in the simulator at each speed: how often do they succeed, and how fast do they really go?

    CHECKPOINTS are folders of runs, of steps, or of policies that openpi or lerobot fine-tuned. Without any, the runs
    under --project-root are evaluated. A rerun keeps finished episodes, and can add tasks, speeds and starts.
    """
    from robostage.train.evaluation import Outcome, evaluate
    from robostage.train.evaluation.runs import checkpoint_at, find_trained_runs
    from robostage.train.evaluation.tables import score_table

    settings = EvalSettings(**given, libero_assets=libero_assets)
    paths = [*checkpoints, *named]
    if paths and any(selection.values()):
        raise click.UsageError("Give checkpoints, or select runs with --only, --exclude and --train-config; not both.")
    if not paths:
        project_root = project_root or Path()
        paths = find_trained_runs(project_root, RunSelection(**selection))

    outcomes: list[Outcome] = []
    failed = []
    for path in [checkpoint_at(path, step) for path in paths]:
        try:
            evaluation = evaluate(path, settings, project_root=project_root, **options)
        except RobostageError as error:
            if len(paths) == 1:
                raise
            say(f"Error: {error}")
            failed.append(path)
            continue
        for suite in evaluation.suites:
            title = f"{evaluation.run}, step {evaluation.step}: {evaluation.subject(suite)}"
            click.echo(score_table(f"{title}, {evaluation.controller} controller", evaluation.scores(suite)))
            if not evaluation.is_balanced(suite):
                say("With earlier results, these tasks were not run equally often. summary.json has each by itself.")
        click.echo(f"Results: {evaluation.path}\n")
        outcomes += evaluation.outcomes
    if failed:
        raise RobostageError(
            f"{len(failed)} of {len(paths)} checkpoints were not evaluated:{abridge(failed)}", "The causes are above."
        )
    refuse_crashes(outcomes)
