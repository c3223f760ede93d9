import os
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
    from robostage.preprocess.encoding.vae_files import find_vae
    from robostage.preprocess.reading.plan import make_plan

    # One process checks its inputs before it imports torch. Several must meet first, so that only one reports an error.
    plan = None
    if os.environ.get("WORLD_SIZE", "1") == "1":
        plan = make_plan(settings)
        find_vae(settings.svd_path)

    from robostage.core.distributed import leave_process_group
    from robostage.preprocess.run import IncompleteError, preprocess_with

    try:
        summary = preprocess_with(settings, plan=plan)
    except (RobostageError, OSError) as error:
        # Every rank gets this error. Only rank 0 exits with it, or the launcher might kill rank 0 before it prints.
        if not leave_process_group():
            return
        if isinstance(error, IncompleteError):
            click.echo(error.summary)
        raise
    if leave_process_group():
        click.echo(summary)
