from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.train.commands._simulator_options import (
    fast_paths_option,
    libero_assets_option,
    tokenizer_option,
    workers_option,
)
from robostage.train.improve.settings import RolloutSettings

_PATH = click.Path(path_type=Path)


@cli.command("record")
@click.option("--checkpoint", type=_PATH, required=True, help="The folder of a run, a step or a published policy.")
@click.option("--output-dir", type=_PATH, required=True, help="The dataset to write.")
@settings_flags(RolloutSettings, "given")
@click.option("--device", default="auto", help="Where the policy runs: auto, cpu, cuda or cuda:<number>.")
@fast_paths_option
@tokenizer_option
@libero_assets_option
@workers_option
def command(
    checkpoint: Path, output_dir: Path, given: dict[str, Any], libero_assets: str | None, **options: Any
) -> None:
    """Record a policy's rollouts in the simulator as a LeRobot dataset, failures included.

    No rollout stops at success. The same command continues a stopped recording.
    """
    settings = RolloutSettings(**given, libero_assets=libero_assets)
    from robostage.core import open_dataset
    from robostage.train.improve.recording import record_rollouts

    rollouts = open_dataset(record_rollouts(checkpoint, output_dir, settings, **options))
    successes = sum(bool(episode.metadata["success"]) for episode in rollouts)
    click.echo(f"{output_dir} holds {len(rollouts)} rollouts, of which {successes} succeeded.")
