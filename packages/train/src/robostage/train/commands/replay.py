"""`robostage train replay`."""

from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.progress import say
from robostage.train.commands._simulator_options import libero_assets_option, refuse_crashes, workers_option


@cli.command("replay")
@click.argument("dataset", required=False, type=click.Path(path_type=Path))
@click.option("--data-root", type=click.Path(path_type=Path), help="The same as DATASET.")
@click.option("--project-root", type=click.Path(path_type=Path), default=".", help="Results go to replays/ in it.")
@click.option("--speeds", type=cli.ValueList(float), help="1 is always added. Default: those of range_wide.")
@click.option(
    "--controller",
    "controllers",
    type=cli.ValueList(click.Choice(["stock", "widened"])),
    metavar="stock|widened...",
    help="Default: stock for LIBERO's tasks, widened for ours.",
)
@click.option(
    "--scheme",
    "schemes",
    type=cli.ValueList(click.Choice(["anchored", "blocks"])),
    metavar="anchored|blocks...",
    help="Default: anchored. blocks is as published, with no limit and no dwell.",
)
@click.option("--action-limit", metavar="FLOAT|none", help="Default: 1 on the stock controller, else none.")
@click.option("--gripper-dwell", type=int, help="Steps at 1x after a gripper switch. Default: as in training.")
@click.option("--catch-up", type=float, help="The most that free motion speeds up to win back the dwell: 0.25 is 25%.")
@click.option("--episodes", type=cli.EpisodeList(), help="Only these, such as 0-9 15.")
@click.option("--action-column", help="The actions, if they have no usual name.")
@click.option("--seed", type=int, default=0, help="For the offsets of blocks.")
@libero_assets_option
@workers_option
def command(
    dataset: Path | None, data_root: Path | None, project_root: Path, workers: int | None, **given: Any
) -> None:
    """Play retimed demonstrations in the simulator, to learn which speeds are physically possible.

    DATASET is a recording of `robostage sim record` or one of LIBERO's HDF5 files; by default, the bundled sample.
    It needs no renderer and no GPU, and a rerun plays only what is new.
    """
    from robostage.core.sample import sample_path
    from robostage.train.evaluation import ReplaySettings, replay_dataset
    from robostage.train.evaluation.replay import REPLAY_FILE, REPLAYS_FOLDER
    from robostage.train.evaluation.settings import RETIMING_CHANGES
    from robostage.train.evaluation.tables import score_table

    if dataset and data_root:
        raise click.UsageError("Give DATASET or --data-root, not both.")
    given = {name: value for name, value in given.items() if value is not None}
    changes = {name: given.pop(name) for name in RETIMING_CHANGES if name in given}
    if "action_limit" in changes:
        changes["action_limit"] = _limit(changes["action_limit"])
    settings = ReplaySettings(changes=changes, **given)
    dataset = dataset or data_root
    out = project_root / REPLAYS_FOLDER / (dataset.resolve().name if dataset else "sample")
    if dataset is None:
        say("No dataset was given, so this replays the bundled sample.")
    results = replay_dataset(dataset or sample_path(), out, settings, workers=workers)
    for result in results:
        click.echo(score_table(result.title, result.scores) + "\n")
    click.echo(f"Results: {out / REPLAY_FILE}")
    refuse_crashes([outcome for result in results for outcome in result.outcomes])


def _limit(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a number nor none.", param_hint="--action-limit") from None
