"""`robostage train eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import RobostageError, abridge
from robostage.core.progress import say
from robostage.train.commands._simulator_options import libero_assets_option, refuse_crashes, workers_option


@cli.command("eval")
@click.argument("checkpoints", nargs=-1, type=click.Path(path_type=Path))
@click.option("--checkpoint", "named", multiple=True, type=click.Path(path_type=Path), help="The same as CHECKPOINTS.")
@click.option(
    "--project-root",
    type=click.Path(path_type=Path),
    help="Holds checkpoints/, and gets evaluations/. Default: a given checkpoint's own, else the current folder.",
)
@click.option(
    "--only", type=cli.ValueList(), help="Experiments, or runs by name. Default: every run with a checkpoint."
)
@click.option("--exclude", type=cli.ValueList(), help="Experiments or runs to leave out.")
@click.option("--train-config", help="Only the runs of this config.")
@click.option("--step", type=int, help="The step of each run. Default: the newest.")
@click.option(
    "--tasks",
    "--task",
    "--suite",
    type=cli.ValueList(),
    help="Such as lift, pick_place, libero_10 or libero_10:2. Default: those that the policy was trained on.",
)
@click.option("--speeds", type=cli.ValueList(float), help="1 is always added. Default: the run's eval speeds.")
@click.option("--starts", "--episodes", type=int, default=50, help="Episodes for each task and speed.")
@click.option("--controller", type=click.Choice(["stock", "widened"]), help="Default: the checkpoint's.")
@click.option("--seed", type=int, default=7, help="Decides the starts and the policy's noise.")
@click.option("--replan-steps", type=int, default=5, help="Actions carried out before the policy looks again.")
@click.option("--max-steps", type=int, help="The step cap at 1x. Default: each task's own.")
@click.option("--image-size", type=int, help="Default: 256 for LIBERO, else the size of the training data.")
@click.option("--videos", type=int, default=1, help="Starts to film, for each task and speed.")
@click.option("--tag", default="", help="A name that keeps these results apart from others of the same checkpoint.")
@click.option("--overwrite", is_flag=True, help="Delete this evaluation's earlier results.")
@click.option("--device", default="auto", help="Where the policy runs: auto, cpu, cuda or cuda:<number>.")
@libero_assets_option
@workers_option
def command(
    checkpoints: Sequence[Path],
    named: Sequence[Path],
    project_root: Path | None,
    only: Sequence[str] | None,
    exclude: Sequence[str] | None,
    train_config: str | None,
    step: int | None,
    overwrite: bool,
    device: str,
    workers: int | None,
    **given: Any,
) -> None:
    """Run policies in the simulator at each speed: how often do they succeed, and how fast do they really go?

    CHECKPOINTS are folders of runs or of steps. Without any, the runs under --project-root are evaluated. A rerun keeps
    finished episodes, and can add tasks, speeds and starts.
    """
    from robostage.train.evaluation import EvalSettings, Outcome, evaluate
    from robostage.train.evaluation.runs import checkpoint_at, find_trained_runs
    from robostage.train.evaluation.tables import score_table

    settings = EvalSettings(**given)
    paths = [*checkpoints, *named]
    if paths and (only or exclude or train_config):
        raise click.UsageError("Give checkpoints, or select runs with --only, --exclude and --train-config; not both.")
    if not paths:
        project_root = project_root or Path()
        paths = find_trained_runs(project_root, only=only, exclude=exclude, train_config=train_config)

    outcomes: list[Outcome] = []
    failed = []
    for path in [checkpoint_at(path, step) for path in paths]:
        try:
            evaluation = evaluate(
                path, settings, project_root=project_root, device=device, workers=workers, overwrite=overwrite
            )
        except RobostageError as error:
            if len(paths) == 1:
                raise
            say(f"Error: {error}")
            failed.append(path)
            continue
        for suite in evaluation.suites:
            title = f"{evaluation.run}, step {evaluation.step}: {evaluation.subject(suite)}"
            click.echo(score_table(f"{title}, {evaluation.controller} controller", evaluation.scores(suite)))
            if not evaluation.is_even(suite):
                say("With earlier results, these tasks were not run equally often. summary.json has each by itself.")
        click.echo(f"Results: {evaluation.path}\n")
        outcomes += evaluation.outcomes
    if failed:
        raise RobostageError(
            f"{len(failed)} of {len(paths)} checkpoints were not evaluated:{abridge(failed)}", "The causes are above."
        )
    refuse_crashes(outcomes)
