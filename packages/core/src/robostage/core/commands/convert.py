from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.flags import settings_flags


@cli.command("convert")
@click.argument("source", metavar="SRC...", type=Path, nargs=-1, required=True)
@click.argument("out", type=Path)
@settings_flags(ConvertSettings, "changes")
def command(source: tuple[Path, ...], out: Path, changes: dict[str, Any]) -> None:
    """Write the dataset at SRC, in any format that robostage reads, to the folder OUT as LeRobot v3.0.

    Several datasets of one robot are merged. If it is stopped, the same command goes on where it was.
    """
    from robostage.core.conversion.run import convert_dataset

    click.echo(convert_dataset(source, out, ConvertSettings.from_dict(changes)))
