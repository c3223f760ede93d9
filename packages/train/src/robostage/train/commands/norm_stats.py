"""`robostage train norm-stats`."""

from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.train.commands._data_options import apply_data_options, data_options


@cli.command("norm-stats")
@click.option("--config-name", required=True, help="The config that the statistics are for.")
@click.option(
    "--project-root",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="They go to assets/<config>/<asset id>/norm_stats.json under this folder.",
)
@click.option("--force", "--force-norm", is_flag=True, help="Replace statistics that are already there.")
@data_options(
    omit=("shared_prefix", "held_out_share", "augment", "cache_mb"),
    short=("repo_id", "asset_id", "online_sliding_chunks", "online_sliding_speeds"),
)
def command(config_name: str, project_root: Path, force: bool, data: dict[str, Any]) -> None:
    """Compute the exact statistics that normalise states and actions, and print their path."""
    from robostage.core.progress import say
    from robostage.train.configs import get_config
    from robostage.train.data import Demonstrations, ensure_statistics, statistics_path

    demos = Demonstrations.open(apply_data_options(get_config(config_name).data, data))
    say(f"Data: {demos.describe()}")
    path = statistics_path(project_root, config_name, demos.config)
    ensure_statistics(demos, path, force)
    click.echo(path)
