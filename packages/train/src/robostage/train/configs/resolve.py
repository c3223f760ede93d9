"""The one place where a config is worked out.

Later layers win: the preset, a config file, a sweep's or a loop's own changes, and the flags. A run then keeps what it
recorded, or takes over its base's settings, wherever the user chose nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.core.retime.settings import STOCK_ACTION_LIMIT
from robostage.core.toml_files import errors_in
from robostage.train.configs.files import Changes, ConfigFile, is_config_file
from robostage.train.configs.options import RunOptions
from robostage.train.configs.pairs import PairsConfig
from robostage.train.configs.presets import find_preset, preset
from robostage.train.configs.rollouts import RolloutsConfig
from robostage.train.configs.settings import TrainConfig
from robostage.train.data.config import DataConfig
from robostage.train.model.pi05.config import Pi05Config

RETIME_SWITCH = "online_sliding_chunks"

_WARMUP_PARTS = 3  # the LIBERO presets warm up for a third of their own length, the most of any
# A preset's choice of these can change between releases, and a run that has begun keeps its own.
_KEPT = ("noises_per_prefix", "model.speed_integration", "model.soft_prompt_speeds")
_FROM_A_POLICY = (
    *(f"model.{name}" for name in ("action_horizon", "state_input", "max_tokens", "sampling_steps")),
    *(f"data.{name}" for name in ("relative_actions", "image_resize", "prompt_state_width", "joint_velocities")),
    "data.relative_fingers",
)
_SIZES = ("vision", "depth", "heads", "kv_heads", "head_dim", "vocab_size", "action_dim")
_WIDTHS = ("prefix_width", "prefix_mlp_width", "expert_width", "expert_mlp_width")


def get_config(name: str) -> TrainConfig:
    """The preset called `name`, or the config in the TOML file of that name. Change it with `dataclasses.replace`."""
    if not is_config_file(name):
        return preset(name)
    file = ConfigFile.read(name)
    with errors_in(file.path):
        return resolve_config(file.preset, file.changes)


def resolve_config(config: TrainConfig, *layers: Mapping[str, Any]) -> TrainConfig:
    """`config` with the nested changes of `layers`, and with what those imply for other settings."""
    changes = merged({"data": {}, "model": {}}, *map(_with_one_kind_of_speeds, layers))
    data, model = changes["data"], changes["model"]
    retime = data.pop(RETIME_SWITCH, None)
    if retime is False:
        if data.get("online_sliding_speeds") or data.get("speed_range"):
            raise SettingsError("Speeds were given, but online sliding chunks are turned off.", "Drop one of the two.")
        data |= {"online_sliding_speeds": (), "speed_range": None}
    if "action_limit" in data:
        data["limits_only_deltas"] = False
    elif data.get("action_space") == "absolute" and config.data.action_limit == STOCK_ACTION_LIMIT:
        data["action_limit"] = None  # that is the range of LIBERO's controller of deltas
    changes["data"] = config.data.updated(data)
    if retime and not changes["data"].retimes:
        say("No --data.online-sliding-speeds were given, so nothing is retimed.")
    if model.get("speed_integration", config.model.speed_integration) == "soft_prompt":
        model.setdefault(
            "soft_prompt_speeds", getattr(config.model, "soft_prompt_speeds", ()) or changes["data"].speeds
        )
    elif model.keys() & {"soft_prompt_p", "soft_prompt_speeds"}:
        raise SettingsError(
            "The --model.soft-prompt flags would do nothing, since this run has no soft prompt.",
            "Add --data.speed-integration soft_prompt, or drop them.",
        )
    if "lora" in changes and changes.get("trainable", config.trainable) != "lora":
        raise SettingsError("The --lora flags would do nothing in this run.", "Add --trainable lora, or drop them.")
    if changes.get("ema_decay") == 0:
        changes["ema_decay"] = None
    resolved = config.updated(changes)
    # Only the changes count, since a run that never read these has still recorded its release's defaults.
    if not resolved.reads_pairs and PairsConfig().updated(changes.get("pairs", {})) != PairsConfig():
        raise SettingsError("The --pairs flags would do nothing in this run.", "Add --pairs.folders, or drop them.")
    if not resolved.reads_rollouts and RolloutsConfig().updated(changes.get("rollouts", {})) != RolloutsConfig():
        raise SettingsError(
            "The --rollouts flags would do nothing in this run.", "Add --rollouts.datasets, or drop them."
        )
    return resolved


def _with_one_kind_of_speeds(layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """A set of speeds takes the place of an earlier layer's range, and a range that of its set."""
    data = layer.get("data", {})
    if "online_sliding_speeds" in data or data.get("speed_range"):
        return merged({"data": {"online_sliding_speeds": (), "speed_range": None}}, layer)
    return layer


def resolve_experiment(config: TrainConfig, *layers: Mapping[str, Any]) -> TrainConfig:
    """`resolve_config` for a sweep, whose policy is always told the speed, and is measured at those that it learns."""
    changes = merged({"data": {}, "model": {}}, *map(_with_one_kind_of_speeds, layers))
    given = {name: changes["data"][name] for name in changes["data"].keys() & {"online_sliding_speeds", "speed_range"}}
    speeds = config.data.updated(given).speeds
    usual = {"none": {"speed_integration": "text"}, "soft_prompt": {"soft_prompt_speeds": speeds}}
    model = {} if "speed_integration" in changes["model"] else usual.get(config.model.speed_integration, {})
    return resolve_config(config, {"eval_speed_set": speeds, "model": model}, changes)


def resolve_options(options: Mapping[str, Any], *chosen: Mapping[str, Any], resume: bool = False) -> RunOptions:
    """`chosen` are the layers of the config that the user wrote."""
    if resume and options.get("overwrite"):
        raise SettingsError("--resume and --overwrite contradict each other.", "Give one of them.")
    names = {*(options.get("chosen_settings") or ()), *(name for layer in chosen for name in _dotted_names(layer))}
    fitted = {"fit_warmup": False} if "lr_schedule.warmup_steps" in names else {}
    return RunOptions.from_dict({**options, **fitted, "chosen_settings": sorted(names)})


def resolve_run(
    config: str, changes: Changes, options: Changes, resolved: Mapping[str, Any] | None = None, resume: bool = False
) -> tuple[TrainConfig, RunOptions]:
    """The settings of `robostage train run`. `resolved` is what `handed_over` gave."""
    handed = {"config": {}, "options": {}, **(resolved or {})}
    # A sweep says what its user chose, since it hands over settings of its own too.
    chosen = [changes] if "chosen_settings" in handed["options"] else [changes, handed["config"]]
    if is_config_file(config):
        file = ConfigFile.read(config)
        chosen.append(file.changes)
        handed["options"] = file.options | handed["options"]
        if file.experiments or file.seeds:
            say(f"This leaves out the experiments and seeds of {config}. `robostage train ablate --study` runs them.")
    run_options = resolve_options(handed["options"] | options, *chosen, resume=resume)
    return resolve_config(get_config(config).updated(handed["config"]), changes), run_options


def handed_over(config: TrainConfig, options: RunOptions | None = None) -> Changes:
    """What another process needs, beside the preset's name, to arrive at the same settings."""
    handed = {"config": _changes_from(preset(config.preset_name).to_dict(), config.to_dict())}
    if options is not None:
        # The other process may have another working folder.
        handed["options"] = _changes_from(RunOptions("-").to_dict() | {"project_root": None}, options.to_dict())
    return handed


def as_started(config: TrainConfig, options: RunOptions, recorded: TrainConfig | None) -> TrainConfig:
    """`config` for a new run, or for one that `recorded` its own settings.

    A warm-up that is left to the preset shrinks to fit a short new run.
    """
    schedule, usual = config.lr_schedule, find_preset(config.preset_name)
    if options.fit_warmup and usual and schedule.warmup_steps == usual.lr_schedule.warmup_steps:
        fitted = min(schedule.warmup_steps, config.num_train_steps // _WARMUP_PARTS)
        steps = recorded.lr_schedule.warmup_steps if recorded else fitted
        config = replace(config, lr_schedule=replace(schedule, warmup_steps=steps))
    if recorded is None or recorded.model_kind != config.model_kind:
        return config
    left_open = ["split_seed", "held_out_share", "relative_actions", "tracking_lag", "selection"]
    if recorded.data.statistics_from is not None:  # the run began from a published policy
        config = with_settings_of(recorded, with_sizes_of(recorded, config), options)
        left_open.append("statistics_from")
    if options.pytorch_weight_path or recorded.data.statistics_from:  # a base decides their order
        left_open += ["cameras", "state_dims", "action_dims"]
    config = with_unchosen(recorded, _KEPT, config, options)
    return replace(config, data=_resumed_data(config.data, recorded.data, left_open))


def _resumed_data(data: DataConfig, recorded: DataConfig, left_open: list[str]) -> DataConfig:
    # A robot's file is read again, and other dims are other actions. Either is then compared with the record.
    kept = {name: getattr(recorded, name) for name in left_open if getattr(data, name) is None}
    same_dims = all(
        kept.get(name, getattr(data, name)) == getattr(recorded, name) for name in ("state_dims", "action_dims")
    )
    for name in ("action_space", "gripper_columns", "robot") if data.robot_file is None and same_dims else ():
        kept[name] = getattr(recorded, name) if getattr(data, name) is None else getattr(data, name)
    if recorded.action_space == "absolute" and data.has_inherited_limit:
        kept["action_limit"] = None
    return replace(data, **kept)


def is_chosen(name: str, config: TrainConfig, options: RunOptions) -> bool:
    """Whether the user set `name`, such as "model.action_horizon". From Python, that means changing the preset's."""
    if options.chosen_settings is not None:
        return name in options.chosen_settings
    usual = find_preset(config.preset_name) or TrainConfig(config.name, Pi05Config(), DataConfig())
    return usual.model_kind != config.model_kind or bool(attrgetter(name)(config) != attrgetter(name)(usual))


def with_sizes_of(policy: TrainConfig, config: TrainConfig) -> TrainConfig:
    sizes = {name: size for name, size in policy.model.to_dict().items() if name in (*_SIZES, *_WIDTHS)}
    return config.updated({"model": sizes})


def with_settings_of(policy: TrainConfig, config: TrainConfig, options: RunOptions) -> TrainConfig:
    """`config` with the prompt, the horizon and the actions' form of `policy`, but for what the user chose."""
    return with_unchosen(policy, _FROM_A_POLICY, config, options)


def with_unchosen(other: TrainConfig, names: Iterable[str], config: TrainConfig, options: RunOptions) -> TrainConfig:
    """`config` with the values that `other` has for `names`, but for what the user chose."""
    changes: Changes = {}
    known = set(_dotted_names(config.to_dict()))
    for name in names:
        if name in known and not is_chosen(name, config, options):
            group, _, field = name.rpartition(".")
            (changes.setdefault(group, {}) if group else changes)[field] = attrgetter(name)(other)
    return config.updated(changes)


def _dotted_names(layer: Mapping[str, Any]) -> list[str]:
    groups = {group: names for group, names in layer.items() if isinstance(names, Mapping)}
    return [*layer, *(f"{group}.{name}" for group, names in groups.items() for name in names)]


def merged(*layers: Mapping[str, Any]) -> Changes:
    """Nested changes laid over one another; the last wins."""
    result: Changes = {}
    for layer in layers:
        for name, value in layer.items():
            result[name] = merged(result.get(name) or {}, value) if isinstance(value, Mapping) else value
    return result


def _changes_from(base: Mapping[str, Any], values: Mapping[str, Any]) -> Changes:
    """The nested entries in which `values` differs from `base`."""
    return {
        name: _changes_from(base[name], value) if isinstance(value, Mapping) and base[name] else value
        for name, value in values.items()
        if value != base[name]
    }
