import os
from typing import Any

import click

from robostage.core import cli
from robostage.train.configs.flags import run_flags
from robostage.train.configs.resolve import resolve_run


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
    from robostage.train.data.demonstrations import DatasetCache
    from robostage.train.training.run_data import open_run_data

    datasets = DatasetCache()
    if os.environ.get("WORLD_SIZE", "1") == "1":  # several ranks first join, so that they report an error only once
        open_run_data(config, options, datasets)
    from robostage.train.training.run import train

    if stop_signal := train(config, options, datasets=datasets).stop_signal:
        raise SystemExit(128 + stop_signal)
