from pathlib import Path

import click

from robostage.core import cli


@cli.command("export")
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--format",
    type=click.Choice(["lerobot", "lerobot-plugin", "openpi"]),
    default="lerobot",
    help="Who is to load it. lerobot-plugin takes any checkpoint.",
)
@click.option("--speed", type=float, help="For lerobot: the speed of tasks whose text names none.  [default: 1]")
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="For lerobot: where it will run the policy.",
)
def command(checkpoint: Path, out: Path, format: str, speed: float | None, device: str) -> None:
    """Write CHECKPOINT, a run or one of its steps, to the new folder OUT for lerobot or for openpi."""
    from robostage.train.export import export_checkpoint

    click.echo(export_checkpoint(checkpoint, out, format=format, speed=speed, device=device))
