from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.files import read_json
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.train.tracks.settings import TrackSettings


@cli.command("tracks")
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path, file_okay=False))
@settings_flags(TrackSettings, "given")
@click.option("--calibration", type=click.Path(path_type=Path, dir_okay=False), help="Your own cameras, as JSON.")
@click.option("--workers", type=int, help="Episodes labelled at once.  [default: one a core]")
def command(source: Path, out: Path, calibration: Path | None, workers: int | None, given: dict[str, Any]) -> None:
    """Copy the LeRobot dataset SOURCE to OUT, with point tracks for the track stages.

    SOURCE is never changed. Run the same command again to finish a run that was stopped.
    """
    from robostage.train.tracks import Calibration, label_tracks

    if calibration is not None:
        given["calibration"] = Calibration.from_json(read_json(calibration), calibration)
    label_tracks(source, out, TrackSettings(**given), workers=workers)
    say(f"{out} is {source} with point tracks.")
