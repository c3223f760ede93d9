from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.train.ablation.settings import AblationSettings
from robostage.train.configs.flags import config_flags
from robostage.train.configs.options import RunOptions

_SET_BY_THE_SWEEP = (
    "data.repo_id",
    "data.asset_id",
    "data.online_sliding_speeds",
    "data.speed_range",
    "data.norm_speeds",
)
_NAMED_OTHERWISE = ("project_root", "pytorch_weight_path", "overwrite", "wandb_enabled")


@cli.command("ablate")
@settings_flags(AblationSettings, "given")
@click.option("--extra-train-arg", "extra_train_args", multiple=True, help="An argument for `train run`; repeatable.")
@settings_flags(RunOptions, "options", omit=_NAMED_OTHERWISE, short=["compile_mode"])
@config_flags(omit=_SET_BY_THE_SWEEP)
def command(given: dict[str, Any], changes: dict[str, Any], **rest: Any) -> None:
    """Train one policy for each set of speeds: statistics first, then each experiment under torchrun.

    The experiments are the six built-in ones, or those of a study file.
    """
    from robostage.train.ablation.sweep import SweepError, run_ablation

    try:
        run_ablation(AblationSettings(**given, config=changes, **rest))
    except SweepError as error:
        if not error.stop_signal:
            raise
        say(str(error))
        raise SystemExit(128 + error.stop_signal) from error
