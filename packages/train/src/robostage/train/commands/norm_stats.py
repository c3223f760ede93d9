from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.progress import say
from robostage.train.configs import get_config
from robostage.train.configs.flags import all_but, config_flags, resolved_option
from robostage.train.configs.resolve import resolve_config


@cli.command("norm-stats")
@click.option("--config-name", required=True, help="The config that the statistics are for.")
@click.option(
    "--project-root",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="They go to assets/<config>/<asset id>/norm_stats.json under this folder.",
)
@click.option("--force", "--force-norm", is_flag=True, help="Replace statistics that are already there.")
@config_flags(
    omit=[*all_but("data"), "data.shared_prefix", "data.held_out_share", "data.augment", "data.cache_mb"],
    short=["data.repo_id", "data.asset_id", "data.online_sliding_speeds"],
)
@resolved_option
def command(
    config_name: str, project_root: Path, force: bool, changes: dict[str, Any], resolved: dict[str, Any]
) -> None:
    """Compute the exact statistics that normalise states and actions, and print their path."""
    from robostage.train.data import Demonstrations, ensure_statistics, statistics_path

    config = resolve_config(get_config(config_name).updated(resolved.get("config", {})), changes)
    demos = Demonstrations.open(config.data, project_root)
    say(f"Data: {demos.describe()}")
    path = statistics_path(project_root, config.name, demos.config)
    ensure_statistics(demos, path, force)
    click.echo(path)
