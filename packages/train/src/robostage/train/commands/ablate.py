"""`robostage train ablate`."""

from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.progress import say
from robostage.train.ablation.settings import DEFAULT_CONFIG, DEFAULT_LOG_DIR, STAGES, TRAIN_MODES, AblationSettings
from robostage.train.commands._data_options import data_options
from robostage.train.training.options import COMPILE_MODES, DEVICES

_NAMES = cli.ValueList(str)


@cli.command("ablate")
@click.option("--data-root", type=Path, help="The dataset. Default: the bundled sample.")
@click.option("--pi05-base", type=Path, help="Base weights in openpi's or lerobot's layout, needed only to train.")
@click.option("--tokenizer", help="PaliGemma's tokenizer.model. Default: the one with the weights, else the Hub's.")
@click.option("--project-root", type=Path, default=".", help="Holds assets/, checkpoints/ and logs/.")
@click.option("--train-config", default=DEFAULT_CONFIG, help="The preset; pi05_tiny is a stand-in for CPUs.")
@click.option("--only", type=_NAMES, help="The experiments to run, such as range_base,range_wide. Default: all six.")
@click.option("--exclude", type=_NAMES, help="Experiments to leave out.")
@click.option("--include-shared-norm-controls", is_flag=True, help="Add the three that share range_wide's statistics.")
@click.option("--stage", type=click.Choice(STAGES), default="all", help="Statistics, training, or both.")
@click.option("--force-norm", is_flag=True, help="Compute statistics again even where they exist.")
@click.option("--train-mode", type=click.Choice(TRAIN_MODES), default="resume", help="What to do with an existing run.")
@click.option("--dry-run", is_flag=True, help="Print the commands and write nothing.")
@click.option(
    "--num-gpus", type=int, help="Processes to start, on the CPU if there is no GPU. Default: all GPUs, or 1."
)
@click.option("--cuda-devices", type=_NAMES, help="The GPUs to use, such as 0,1,2,3.")
@click.option("--device", type=click.Choice(DEVICES), help="A full-size model takes a CPU only if told.")
@click.option("--seed", type=int, help="Default: 42.")
@click.option("--batch-size", type=int, help="Over all processes. Default: the preset's, 64 at full size.")
@click.option("--num-workers", type=int, help="Loader threads in each process. Default: to suit the cores.")
@click.option("--num-train-steps", type=int, help="Default: the preset's, 30000 at full size.")
@click.option("--log-interval", type=int, help="Default: the preset's, 100 at full size.")
@click.option("--save-interval", type=int, help="Default: the preset's, 1000 at full size.")
@click.option(
    "--compile-mode", type=click.Choice(["None", *COMPILE_MODES]), help="torch.compile's mode. Default: None."
)
@click.option("--log-dir", type=Path, default=DEFAULT_LOG_DIR, help="Under the project root, unless it is absolute.")
@click.option("--wandb/--no-wandb", default=True, help="With no login, wandb logs offline.")
@click.option("--keep-wandb-env", is_flag=True, help="Let the trainer see WANDB_API_KEY and WANDB_API_KEY_FILE.")
@click.option("--wandb-service-wait", type=click.IntRange(min=1), help="WANDB__SERVICE_WAIT, in seconds. Default: 300.")
@click.option("--extra-train-arg", "extra_train_args", multiple=True, help="An argument for `train run`; repeatable.")
@data_options(omit=("repo_id", "asset_id", "online_sliding_chunks", "online_sliding_speeds", "norm_speeds"))
def command(**flags: Any) -> None:
    """Train one policy for each set of speeds: statistics first, then each experiment under torchrun."""
    from robostage.train.ablation.sweep import SweepError, run_ablation

    try:
        run_ablation(AblationSettings(**flags))
    except SweepError as error:
        if not error.stop_signal:
            raise
        say(str(error))
        raise SystemExit(128 + error.stop_signal) from error
