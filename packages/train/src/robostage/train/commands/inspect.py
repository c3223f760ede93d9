"""`robostage train inspect`."""

from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.train.commands._data_options import data_arguments, data_options
from robostage.train.model.config import SPEED_INTEGRATIONS

# The trainer's own flags that change its batches. Its parser reads them, so that they mean the same here.
_TRAINER_FLAGS = {
    "seed": "--seed",
    "speed_integration": "--data.speed-integration",
    "max_tokens": "--model.max-tokens",
    "action_horizon": "--model.action-horizon",
}


@cli.command("inspect")
@click.option("--config-name", required=True, help="The config whose batches to look at.")
@click.option("--batch-size", type=int, default=2, help="Samples in a batch.")
@click.option("--num-batches", type=int, default=1, help="Batches to read.")
@click.option("--skip-norm-stats", is_flag=True, help="Leave states and targets in the data's units.")
@click.option("--inspect-sample", is_flag=True, help="Print one sample's shapes before and after the transforms.")
@click.option("--device", type=click.Choice(["auto", "cpu"]), default="auto", help="Where batches are moved to.")
@click.option("--shuffle", is_flag=True, help="Read in the trainer's order, and not from the first frame on.")
@click.option("--picture", type=Path, help="Save a picture of the first batch here, such as batch.png.")
@click.option("--tokenizer", help="PaliGemma's tokenizer.model, for a full-size config. Default: the Hub's.")
@click.option("--project-root", type=Path, default=".", help="Holds assets/. Nothing is written there.")
@click.option("--seed", type=int, help="Decides the held-out episodes, the speeds and the augmentation.")
@click.option("--model.max-tokens", "max_tokens", type=int, help="The longest prompt, in tokens.")
@click.option("--model.action-horizon", "action_horizon", type=int, help="Steps in a chunk of actions.")
@click.option(
    "--data.speed-integration",
    "speed_integration",
    type=click.Choice(SPEED_INTEGRATIONS),
    help="How the model is told the speed.",
)
@data_options(short=("repo_id",))
def command(config_name: str, data: dict[str, Any], **flags: Any) -> None:
    """Check the trainer's batches for a config, with no weights loaded: shapes, outliers, masks and speeds."""
    from robostage.train.commands.run import parse_arguments

    given = [f"{flag}={value}" for name, flag in _TRAINER_FLAGS.items() if (value := flags.pop(name)) is not None]
    config, _ = parse_arguments(["--exp-name=inspect", *given, *data_arguments(data), "--", config_name])

    from robostage.train.inspection import InspectSettings, inspect_loader

    inspect_loader(config, InspectSettings(**flags))
