"""`robostage train run`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from robostage.core import cli
from robostage.core.errors import SettingsError
from robostage.train.commands._data_options import apply_data_options, data_options
from robostage.train.model.config import SPEED_INTEGRATIONS, Pi05Config
from robostage.train.training.options import COMPILE_MODES, DEVICES, STRATEGIES, RunOptions

if TYPE_CHECKING:
    from robostage.train.configs import TrainConfig

_SPEEDS = cli.ValueList(float)


@cli.command("run")
@click.argument("config")
@click.option("--exp-name", required=True, help="The run's name: it is saved in checkpoints/CONFIG/<name>.")
@click.option("--project-root", type=Path, default=".", help="Holds assets/ and checkpoints/.")
@click.option("--pytorch-weight-path", type=Path, help="Base weights: openpi's or lerobot's folder, or an earlier run.")
@click.option("--tokenizer", help="PaliGemma's tokenizer.model. Default: the one with the weights, else the Hub's.")
@click.option("--resume", is_flag=True, help="Continue from the newest checkpoint, if any. This is the default.")
@click.option("--overwrite", is_flag=True, help="Delete the run's checkpoints first; never on a restart.")
@click.option("--batch-size", type=int, help="Samples in one update, over all processes.")
@click.option("--num-train-steps", type=int, help="Raise it to continue a finished run.")
@click.option("--seed", type=int, help="Decides the held-out episodes, the samples, the noise and fresh weights.")
@click.option("--log-interval", type=int, help="Steps between lines of metrics.")
@click.option("--save-interval", type=int, help="Steps between checkpoints.")
@click.option("--keep-checkpoints", type=int, default=RunOptions.keep_checkpoints, help="How many stay; 0 is all.")
@click.option("--eval-interval", type=int, help="Steps between measurements of held-out loss.")
@click.option("--eval-samples", type=int, help="Held-out frames measured at each speed.")
@click.option("--eval-speed-set", type=_SPEEDS, help="Speeds for held-out loss and `eval`. Default: those trained.")
@click.option("--lr-schedule.peak-lr", "lr_schedule__peak_lr", type=float, help="The rate after the warm-up.")
@click.option("--lr-schedule.warmup-steps", "lr_schedule__warmup_steps", type=int, help="Steps of linear warm-up.")
@click.option("--lr-schedule.decay-lr", "lr_schedule__decay_lr", type=float, help="Fall to this along a cosine.")
@click.option("--lr-schedule.decay-steps", "lr_schedule__decay_steps", type=int, help="Default: the whole run.")
@click.option("--optimizer.weight-decay", "optimizer__weight_decay", type=float, help="AdamW's weight decay.")
@click.option("--optimizer.clip-gradient-norm", "optimizer__clip_gradient_norm", type=float, help="The most allowed.")
@click.option("--ema-decay", type=float, help="The decay of the weights' moving average; 0 keeps none.")
@click.option("--action-loss-weight", type=float, help="The action loss's share of the loss.")
@click.option("--track-loss-weight", type=float, help="The track loss's share, in the track configs.")
@click.option("--trainable", metavar="[all|lora|expert|track_head]", help="What learns. `lora` suits small GPUs.")
@click.option("--precision", metavar="[mixed|bfloat16|float32]", help="`mixed` is bf16 compute on float32 weights.")
@click.option(
    "--device", type=click.Choice(DEVICES), default="auto", help="A full-size model takes a CPU only if told."
)
@click.option("--strategy", type=click.Choice(STRATEGIES), default="auto", help="auto shards a full-size model.")
@click.option("--gradient-accumulation", type=int, help="Pieces of each process's batch. Default: as few as fit.")
@click.option("--activation-checkpointing/--no-activation-checkpointing", default=None, help="Default: where needed.")
@click.option("--num-workers", type=int, help="Loader threads in each process; 0 works. Default: to suit the cores.")
@click.option("--wandb-enabled/--no-wandb-enabled", default=True, help="With no login, wandb logs offline.")
@click.option("--project-name", default=RunOptions.project_name, help="The wandb project.")
@click.option(
    "--model.pytorch-compile-mode",
    "compile_mode",
    type=click.Choice(["None", *COMPILE_MODES]),
    default="auto",
    help="torch.compile's mode. auto compiles a full-size model on a GPU.",
)
@click.option("--fast-paths/--no-fast-paths", default=True, help="Without them, the step is plain and eager.")
@click.option("--lora.rank", "lora__rank", type=int, help="The rank of Gemma's adapters.")
@click.option("--lora.expert-rank", "lora__expert_rank", type=int, help="The rank of the expert's adapters.")
@click.option("--model.state-input/--model.no-state-input", "model__state_input", default=None, help="Read the state.")
@click.option("--model.max-tokens", "model__max_tokens", type=int, help="The longest prompt, in tokens.")
@click.option("--model.action-horizon", "model__action_horizon", type=int, help="Steps in a chunk of actions.")
@click.option("--model.soft-prompt-p", "model__soft_prompt_p", type=int, help="Learned tokens for each speed.")
@click.option("--model.soft-prompt-speeds", "model__soft_prompt_speeds", type=_SPEEDS, help="Speeds that have them.")
@click.option(
    "--data.speed-integration",
    "model__speed_integration",
    type=click.Choice(SPEED_INTEGRATIONS),
    help="How the model is told the speed.",
)
@data_options()
def command(**flags: Any) -> None:
    """Train the preset CONFIG, such as pi05_libero or pi05_tiny. Flags with no default take the preset's value.

    Run it as it is for one process, or under torchrun for several. SIGTERM and Ctrl-C save before they stop it, and
    the same command then continues.
    """
    config, options = _settings(**flags)
    from robostage.train.training.run import train

    if stop_signal := train(config, options).stop_signal:
        raise SystemExit(128 + stop_signal)


def parse_arguments(arguments: Sequence[str]) -> tuple["TrainConfig", RunOptions]:
    """What the command would make of `arguments`."""
    try:
        return data_options()(_settings)(**command.make_context("run", list(arguments)).params)
    except click.UsageError as error:
        raise SettingsError(f"The trainer refuses its arguments: {error.format_message()}") from error


def _settings(config: str, data: dict[str, Any], resume: bool, **flags: Any) -> tuple["TrainConfig", RunOptions]:
    from robostage.train.configs import get_config

    preset = get_config(config)
    if resume and flags["overwrite"]:
        raise SettingsError("--resume and --overwrite contradict each other.", "Give one of them.")
    flags["fit_warmup"] = flags["lr_schedule__warmup_steps"] is None
    options = RunOptions(**{field.name: flags.pop(field.name) for field in dataclasses.fields(RunOptions)})
    changes = {name: value for name, value in flags.items() if value is not None}

    def take(part: str) -> dict[str, Any]:
        names = [name for name in changes if name.startswith(f"{part}__")]
        return {name.removeprefix(f"{part}__"): changes.pop(name) for name in names}

    changes["data"] = apply_data_options(preset.data, data)
    changes["model"] = _changed_model(preset.model, take("model"), changes["data"].speeds)
    for part in ("lr_schedule", "optimizer", "lora"):
        changes[part] = dataclasses.replace(getattr(preset, part), **take(part))
    if changes.get("ema_decay") == 0:
        changes["ema_decay"] = None
    return dataclasses.replace(preset, **changes), options


def _changed_model(model: Pi05Config, changes: dict[str, Any], speeds: tuple[float, ...]) -> Pi05Config:
    if changes.get("speed_integration", model.speed_integration) == "soft_prompt":
        changes.setdefault("soft_prompt_speeds", model.soft_prompt_speeds or speeds)
    elif "soft_prompt_p" in changes or "soft_prompt_speeds" in changes:
        raise SettingsError(
            "The --model.soft-prompt flags would do nothing, since this run has no soft prompt.",
            "Add --data.speed-integration soft_prompt, or drop them.",
        )
    return dataclasses.replace(model, **changes)
