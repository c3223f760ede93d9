from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import RobostageError, abridge
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.train.commands._shared import chosen_policies, policy_options, refuse_crashes, run_options
from robostage.train.evaluation.settings import EvalSettings


@cli.command("eval")
@run_options
@click.option("--checkpoint", "named", multiple=True, type=click.Path(), help="The same as CHECKPOINTS.")
@settings_flags(EvalSettings, "given")
@click.option("--overwrite", is_flag=True, help="Delete this evaluation's earlier results.")
@policy_options
def command(
    checkpoints: Sequence[str],
    named: Sequence[str],
    project_root: Path | None,
    selection: dict[str, Any],
    step: int | None,
    libero_assets: str | None,
    given: dict[str, Any],
    **options: Any,
) -> None:
    """Run policies in the simulator or in gymnasium: how often do they succeed, and how fast do they really go?

    CHECKPOINTS are folders of runs, of steps or of published policies, or servers' addresses (ws://host:8000). Without
    any, the runs under --project-root are evaluated. Those of them that know 1x alone also run at the others'
    speeds, with their chunks resampled. A rerun keeps finished episodes, and can add more.
    """
    settings = EvalSettings(**given, libero_assets=libero_assets)
    paths = chosen_policies([*checkpoints, *named], project_root, selection, step)
    from robostage.train.evaluation import Outcome, evaluate
    from robostage.train.evaluation.runs import resampled_baselines
    from robostage.train.evaluation.tables import score_table

    outcomes: list[Outcome] = []
    failed: list[str | Path] = []
    planned = [(path, settings) for path in paths]
    if not (checkpoints or named):
        planned += resampled_baselines(map(Path, paths), settings)
    for path, own in planned:
        try:
            evaluation = evaluate(path, own, project_root=project_root, **options)
        except RobostageError as error:
            if len(paths) == 1:
                raise
            say(f"Error: {error}")
            failed += [] if path in failed else [path]
            continue
        for suite in evaluation.suites:
            title = f"{evaluation.run}, step {evaluation.step}: {evaluation.subject(suite)}"
            title += "" if evaluation.controller == "gym" else f", {evaluation.controller} controller"
            title += ", chunks resampled" if own.resample_chunks else ""
            click.echo(score_table(title, evaluation.scores(suite)))
            if not evaluation.is_balanced(suite):
                say("With earlier results, these tasks were not run equally often. summary.json has each by itself.")
        for task in filter(evaluation.best_rewards, evaluation.tasks):
            click.echo(f"Mean best reward in {task}: {', '.join(map(str, evaluation.best_rewards(task)))}")
        click.echo(f"Results: {evaluation.path}\n")
        outcomes += evaluation.outcomes
    if failed:
        raise RobostageError(
            f"{len(failed)} of {len(paths)} checkpoints were not evaluated:{abridge(failed)}", "The causes are above."
        )
    refuse_crashes(outcomes)
