from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import RobostageError
from robostage.core.flags import settings_flags
from robostage.preprocess.settings import PreprocessSettings


@cli.command("run")
@settings_flags(PreprocessSettings, "flags")
def command(flags: dict[str, Any]) -> None:
    """Convert demonstrations into a Ctrl-World dataset.

    Run it again to resume, to repair or to add suites. For several GPUs, run it under `accelerate launch`.
    """
    settings = PreprocessSettings(**flags)

    from robostage.core.distributed import leave_process_group
    from robostage.preprocess.run import IncompleteError, preprocess

    try:
        summary = preprocess(settings)
    except (RobostageError, OSError) as error:
        # Every rank has this error, and only rank 0 fails: a launcher kills the others as soon as one has failed.
        if not leave_process_group():
            return
        if isinstance(error, IncompleteError):
            click.echo(error.summary)
        raise
    if leave_process_group():
        click.echo(summary)
