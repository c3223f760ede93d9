from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.files import read_json
from robostage.core.progress import say


@cli.command("tracks")
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path, file_okay=False))
@click.option(
    "--scene",
    help="Whose cameras took the frames: libero (each episode's scene is found), libero_kitchen, libero_study, "
    "libero_living_room, libero_floor or robostage. Our own recordings need none.",
)
@click.option("--calibration", type=click.Path(path_type=Path, dir_okay=False), help="Your own cameras, as JSON.")
@click.option("--state-column", help="The hand's position, axis-angle and fingers.  [default: the usual name]")
@click.option("--wrist-camera", help="The view in which the grid is tracked.  [default: the usual name]")
@click.option("--window", type=int, help="Steps in the long targets; at least 16 times the top speed.  [default: 40]")
@click.option("--max-flow-error", type=float, help="Pixels of doubt at which a point is lost.  [default: 0.5]")
@click.option("--workers", type=int, help="Episodes labelled at once.  [default: one a core]")
def command(source: Path, out: Path, calibration: Path | None, workers: int | None, **flags: Any) -> None:
    """Copy the LeRobot dataset SOURCE to OUT, with point tracks for the track stages.

    SOURCE is never changed. Run the same command again to finish a run that was stopped.
    """
    from robostage.train.tracks import Calibration, TrackSettings, label_tracks

    chosen = {name: value for name, value in flags.items() if value is not None}
    if calibration is not None:
        chosen["calibration"] = Calibration.from_json(read_json(calibration), calibration)
    label_tracks(source, out, TrackSettings(**chosen), workers=workers)
    say(f"{out} is {source} with point tracks.")
