from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.core.retime.settings import RetimeSettings
from robostage.train.commands._shared import libero_assets_option, refuse_crashes, workers_option
from robostage.train.evaluation.settings import ReplaySettings


@cli.command("replay")
@click.argument("dataset", required=False, type=click.Path(path_type=Path))
@click.option("--data-root", type=click.Path(path_type=Path), help="The same as DATASET.")
@click.option("--project-root", type=click.Path(path_type=Path), default=".", help="Results go to replays/ in it.")
@settings_flags(ReplaySettings, "given")
@settings_flags(RetimeSettings, "changes", preset=True)
@libero_assets_option
@workers_option
def command(
    dataset: Path | None, data_root: Path | None, project_root: Path, workers: int | None, **options: Any
) -> None:
    """Play retimed demonstrations in the simulator, to learn which speeds are physically possible.

    DATASET is a recording of `robostage sim record` or one of LIBERO's HDF5 files; by default, the bundled sample.
    It needs no renderer and no GPU, and a rerun plays only what is new. By default the gripper dwell and the catch-up
    are as in training, and the action limit is 1 on the stock controller and none on the widened one.
    """
    from robostage.core.sample import sample_path
    from robostage.train.evaluation.replay import REPLAY_FILE, REPLAYS_FOLDER, replay_dataset
    from robostage.train.evaluation.tables import score_table

    if dataset and data_root:
        raise click.UsageError("Give DATASET or --data-root, not both.")
    settings = ReplaySettings(**options.pop("given"), **options)
    dataset = dataset or data_root
    out = project_root / REPLAYS_FOLDER / (dataset.resolve().name if dataset else "sample")
    if dataset is None:
        say("No dataset was given, so this replays the bundled sample.")
    results = replay_dataset(dataset or sample_path(), out, settings, workers=workers)
    for result in results:
        click.echo(score_table(result.title, result.scores) + "\n")
    click.echo(f"Results: {out / REPLAY_FILE}")
    refuse_crashes([outcome for result in results for outcome in result.outcomes])
