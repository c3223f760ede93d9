from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.sim.settings import RecordSettings


@cli.command("record")
@click.argument("out", type=click.Path(path_type=Path, file_okay=False))
@settings_flags(RecordSettings, "given")
@click.option("--no-cameras", is_flag=True, help="Record no images, which needs no renderer.")
@click.option("--rollouts", is_flag=True, help="Default to --noise 0.2 --min-pace 0.6 --failure-rate 0.75.")
@click.option("--workers", type=int, help="Simulator processes.  [default: one a core]")
def command(out: Path, given: dict[str, Any], no_cameras: bool, rollouts: bool, workers: int | None) -> None:
    """Record scripted Panda episodes as a LeRobot v2.1 dataset in OUT.

    Run the same command again to finish a recording that was stopped.
    """
    from robostage.sim.recording import record

    if no_cameras:
        given["cameras"] = ()
    settings = RecordSettings.rollouts(**given) if rollouts else RecordSettings(**given)
    record(out, settings, workers=workers)
    say(f"{out} holds {settings.episodes * len(settings.tasks)} episodes of {' and '.join(settings.tasks)}.")
