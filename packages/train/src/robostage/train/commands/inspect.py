from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.train.configs import get_config
from robostage.train.configs.flags import all_but, config_flags
from robostage.train.configs.resolve import resolve_config
from robostage.train.inspection.settings import InspectSettings


@cli.command("inspect")
@click.option("--config-name", required=True, help="The config whose batches to look at, or auto.")
@settings_flags(InspectSettings, "given")
@config_flags(omit=all_but("data", "model", "seed"), short=["data.repo_id"])
def command(config_name: str, given: dict[str, Any], changes: dict[str, Any]) -> None:
    """Check the trainer's batches for a config, with no weights loaded: shapes, outliers, masks and speeds."""
    from robostage.train.configs.suited import AUTO, suited_preset
    from robostage.train.data import Demonstrations

    settings = InspectSettings(**given)
    name = suited_preset(changes.get("data", {}), settings.project_root) if config_name == AUTO else config_name
    config = resolve_config(get_config(name), changes)
    demos = Demonstrations.open(config.data, settings.project_root)  # before torch, so that a refusal is quick
    from robostage.train.inspection import inspect_loader

    inspect_loader(config, settings, demos=demos)
