"""A resumed run reads its data as it did when it began. Importing this does not import torch."""

from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.configs import CONFIG_NAMES, TrainConfig, get_config
from robostage.train.data.config import DataConfig
from robostage.train.model.config import Pi05Config
from robostage.train.training.options import RunOptions

# What a run takes from a published policy, unless the user chose it.
_ADOPTED = {
    "model": ("action_horizon", "state_input", "max_tokens", "sampling_steps"),
    "data": ("relative_actions", "image_resize", "prompt_state_width", "joint_velocities"),
}
_SIZES = ("vision", "depth", "heads", "kv_heads", "head_dim", "vocab_size", "action_dim")
_WIDTHS = ("prefix_width", "prefix_mlp_width", "expert_width", "expert_mlp_width")


def checkpoint_to_resume(run_dir: Path, overwrite: bool) -> Checkpoint | None:
    return Checkpoint.open(run_dir) if saved_steps(run_dir) and not overwrite else None


def as_recorded(config: TrainConfig, options: RunOptions) -> TrainConfig:
    """`config`, with what it leaves to the data or to the base taken from the run's checkpoint, if it has one."""
    saved = checkpoint_to_resume(run_folder(options.project_root, config.name, options.exp_name), options.overwrite)
    if saved is None:
        return config
    if not is_chosen("noises_per_prefix", config, options):
        config = replace(config, noises_per_prefix=saved.config.noises_per_prefix)
    if (recorded := saved.config.data).statistics_from is not None:
        config = with_settings_of(saved.config, with_sizes_of(saved.config, config), options)
        left_open = [name for name in ("statistics_from", "cameras") if getattr(config.data, name) is None]
        config = config.updated({"data": {name: getattr(recorded, name) for name in left_open}})
    return replace(config, data=config.data.resuming(recorded))


def is_chosen(name: str, config: TrainConfig, options: RunOptions) -> bool:
    """Whether the user set `name`, such as "model.action_horizon". From Python, that means changing the preset's."""
    if options.chosen_settings is not None:
        return name in options.chosen_settings
    has_preset = config.preset_name in CONFIG_NAMES
    preset = get_config(config.preset_name) if has_preset else TrainConfig(config.name, Pi05Config(), DataConfig())
    return bool(attrgetter(name)(config) != attrgetter(name)(preset))


def with_sizes_of(other: TrainConfig, config: TrainConfig) -> TrainConfig:
    return config.updated({"model": {name: getattr(other.model, name) for name in (*_SIZES, *_WIDTHS)}})


def with_settings_of(other: TrainConfig, config: TrainConfig, options: RunOptions) -> TrainConfig:
    """`config` with the prompt, the horizon and the actions' form of `other`, but for what the user chose."""
    changes: dict[str, Any] = {}
    for group, names in _ADOPTED.items():
        free = [name for name in names if not is_chosen(f"{group}.{name}", config, options)]
        changes[group] = {name: getattr(getattr(other, group), name) for name in free}
    return config.updated(changes)
