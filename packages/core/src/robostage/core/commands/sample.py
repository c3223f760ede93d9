from pathlib import Path

import click

from robostage.core import cli
from robostage.core.sample import SAMPLE_PARTS, export_sample


@cli.command("sample")
@click.argument("out", type=Path)
@click.option("--format", "format_", type=click.Choice(["lerobot", "rlds", "hdf5"]), default="lerobot")
@click.option("--part", type=click.Choice(SAMPLE_PARTS), default="demos", help="Demonstrations, or mixed rollouts.")
def command(out: Path, format_: str, part: str) -> None:
    """Write the bundled sample to OUT, in the format you choose.

    OUT is a new folder. For hdf5 it may also be a new .hdf5 file.
    """
    click.echo(f"Wrote the sample's {part} as {format_}: {export_sample(out, format_, part)}")
