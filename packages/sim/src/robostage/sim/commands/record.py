from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.progress import say
from robostage.sim.tasks import ACTION_LIMITS, CAMERAS, MISTAKES, OWN_TASKS


@cli.command("record")
@click.argument("out", type=click.Path(path_type=Path, file_okay=False))
@click.option("--tasks", type=cli.ValueList(), default=",".join(OWN_TASKS), help="The tasks, which take turns.")
@click.option("--episodes", default=50, help="Episodes of each task. Raise it later to extend the dataset.")
@click.option("--seed", default=0, help="Decides the starts, the noise and the mistakes.")
@click.option("--cameras", type=cli.ValueList(), default=",".join(CAMERAS), help="The views to record.")
@click.option("--no-cameras", is_flag=True, help="Record no images, which needs no renderer.")
@click.option("--image-size", default=256, help="Pixels a side.")
@click.option("--controller", type=click.Choice(list(ACTION_LIMITS)), default="widened", help="Its input range.")
@click.option("--rollouts", is_flag=True, help="Be clumsy: --noise 0.2 --min-pace 0.6 --failure-rate 0.75.")
@click.option("--noise", type=float, help="The hand's tremor in action units, up to 0.5.  [default: 0]")
@click.option("--twist", default=0.0, help="Grip the cube askew by up to about this many degrees, at most 30.")
@click.option("--off-centre", default=0.0, help="Grip it off centre by up to this many millimetres, at most 15.")
@click.option("--min-pace", type=float, help="Draw each episode's top speed from this share to 1.  [default: 1]")
@click.option("--failure-rate", type=float, help="The share of episodes that fail.  [default: 0]")
@click.option("--mistakes", type=cli.ValueList(), default=",".join(MISTAKES), help="The ways in which they fail.")
@click.option("--object-state", is_flag=True, help="Add the column observation.state_with_objects.")
@click.option("--video/--no-video", default=True, help="Store H.264 video, or lossless PNGs.")
@click.option("--crf", default=23, help="Video quality, from 0 (best) to 51.")
@click.option("--keyframe-interval", default=10, help="Higher makes smaller videos that are slower to sample.")
@click.option("--workers", type=int, help="Simulator processes.  [default: one a core]")
def command(out: Path, no_cameras: bool, rollouts: bool, workers: int | None, **flags: Any) -> None:
    """Record scripted Panda episodes as a LeRobot v2.1 dataset in OUT.

    Run the same command again to finish a recording that was stopped.
    """
    from robostage.sim.recording import RecordSettings, record

    chosen = {name: value for name, value in flags.items() if value is not None}
    if no_cameras:
        chosen["cameras"] = ()
    settings = RecordSettings.rollouts(**chosen) if rollouts else RecordSettings(**chosen)
    record(out, settings, workers=workers)
    say(f"{out} holds {settings.episodes * len(settings.tasks)} episodes of {' and '.join(settings.tasks)}.")
