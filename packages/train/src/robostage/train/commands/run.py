from typing import Any

import click

from robostage.core import cli
from robostage.train.flags import resolve_run, run_flags


@cli.command("run")
@click.argument("config")
@run_flags
def command(**given: Any) -> None:
    """Train CONFIG: a preset, such as pi05, pi05_libero or pi05_tiny, or a TOML file that extends one.

    Flags with no default take its value. Run it as it is for one process, or under torchrun for several. SIGTERM and
    Ctrl-C save before they stop it, and the same command then continues.
    """
    if "exp_name" not in given["options"] | given["resolved"].get("options", {}):
        raise click.UsageError("Missing option '--exp-name'.")
    config, options = resolve_run(**given)
    from robostage.train.training.run import train

    if stop_signal := train(config, options).stop_signal:
        raise SystemExit(128 + stop_signal)
