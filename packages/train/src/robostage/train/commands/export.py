from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.robot.speeds import as_speed, stored_speed


def _speed(text: str) -> float | str:
    return stored_speed(as_speed(text))


@cli.command("export")
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--format",
    type=click.Choice(["lerobot", "lerobot-plugin", "openpi"]),
    default="lerobot",
    help="Who is to load it. lerobot-plugin takes any checkpoint.",
)
@click.option(
    "--speed",
    type=_speed,
    metavar="SPEED",
    help="For lerobot: the speed of tasks whose text names none, or auto.  [default: 1]",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="For lerobot: where it will run the policy.",
)
@click.option(
    "--repo-id",
    "dataset",
    metavar="PATH",
    help="For the plugin: the demonstrations of an older run, or of lerobot's policy.",
)
@click.option("--push-to-hub", metavar="USER/NAME", help="Also push OUT to this repository, with a model card.")
@click.option("--private/--public", default=True, help="Without --public, a public repository is refused.")
def command(checkpoint: Path, out: Path, push_to_hub: str | None, private: bool, **export: Any) -> None:
    """Write CHECKPOINT, a run or one of its steps, to the new folder OUT for lerobot or for openpi.

    CHECKPOINT may also be lerobot's own ACT, diffusion or SmolVLA, which the plugin can then run at other speeds.
    """
    from robostage.train.lerobot_export import export_resampling, is_lerobots_own

    if is_lerobots_own(checkpoint):
        if export["format"] != "lerobot-plugin" or push_to_hub:
            raise click.UsageError(f"{checkpoint} is lerobot's own, and takes only --format lerobot-plugin.")
        click.echo(export_resampling(checkpoint, out, export["dataset"], export["speed"]))
        return
    from robostage.train.checkpoint import Checkpoint

    Checkpoint.open(checkpoint)  # before torch, so that a refusal is quick
    from robostage.train.export import export_checkpoint
    from robostage.train.export.hub import export_to_hub

    if push_to_hub is None:
        click.echo(export_checkpoint(checkpoint, out, **export))
    else:
        click.echo(export_to_hub(checkpoint, out, push_to_hub, private=private, **export))
