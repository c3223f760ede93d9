from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.train.commands._shared import policy_options
from robostage.train.evaluation.settings import RolloutSettings


@cli.command("record")
@click.option("--checkpoint", type=click.Path(), required=True, help="A policy's folder, or a server's address.")
@click.option("--output-dir", type=click.Path(path_type=Path), required=True, help="The dataset to write.")
@settings_flags(RolloutSettings, "given")
@policy_options
def command(
    checkpoint: str, output_dir: Path, given: dict[str, Any], libero_assets: str | None, **options: Any
) -> None:
    """Record a policy's rollouts in the simulator or in gymnasium as a LeRobot dataset, failures included.

    No rollout in the simulator stops at success. The same command continues a stopped recording.
    """
    settings = RolloutSettings(**given, libero_assets=libero_assets)
    from robostage.core import open_dataset
    from robostage.core.recorded_policy import interventions
    from robostage.train.evaluation.recording import record_rollouts

    rollouts = open_dataset(record_rollouts(checkpoint, output_dir, settings, **options))
    successes = sum(bool(episode.metadata["success"]) for episode in rollouts)
    click.echo(f"{output_dir} holds {len(rollouts)} rollouts, of which {successes} succeeded.")
    if settings.corrections:
        frames = [int(interventions(episode).sum()) for episode in rollouts]
        click.echo(f"The expert took over in {sum(map(bool, frames))} of them, for {sum(frames):,} frames in all.")
