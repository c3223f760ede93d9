"""The trainer's flags, which several commands share, and the config and options that they resolve to."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import SettingsError
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.core.settings import declared_settings
from robostage.train.config_files import ConfigFile, is_config_file
from robostage.train.configs import TrainConfig, get_config
from robostage.train.training.options import RunOptions

type Changes = dict[str, Any]
type Callback = Callable[..., Any]

_RETIME = "online_sliding_chunks"


def config_flags(omit: Collection[str] = (), short: Collection[str] = ()) -> Callable[[Callback], Callback]:
    """Add the flags of `TrainConfig` to a command, whose function receives those that were given as `changes`."""

    def decorate(function: Callback) -> Callback:
        @functools.wraps(function)
        def with_retime_switch(changes: Changes, retime: bool | None = None, **rest: Any) -> Any:
            if retime is not None:
                changes.setdefault("data", {})[_RETIME] = retime
            return function(changes=changes, **rest)

        decorated: Callback = with_retime_switch
        if "data.online_sliding_speeds" not in omit:
            prefixes = ["data.", *[""] * ("data.online_sliding_speeds" in short)]
            names = [f"--{prefix}online-sliding-chunks/--{prefix}no-online-sliding-chunks" for prefix in prefixes]
            text = "Retime chunks as they are sampled. Giving speeds implies it."
            decorated = click.option(*names, "retime", default=None, help=text)(decorated)
        return settings_flags(TrainConfig, "changes", preset=True, omit=omit, short=short)(decorated)

    return decorate


def all_but(*names: str) -> list[str]:
    """For `omit`: the other settings and groups of `TrainConfig`."""
    return [name for name in declared_settings(TrainConfig) if name not in names]


def _read_json(context: click.Context, parameter: click.Parameter, text: str) -> Any:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise click.BadParameter(f"it must be a JSON object ({error}).") from error


resolved_option = click.option(
    "--resolved",
    default="{}",
    callback=_read_json,
    show_default=False,
    help='Settings as the sweep hands them over, in JSON: {"config": {...}, "options": {...}}. Flags win over them.',
)


def resolve_config(preset: TrainConfig, changes: Mapping[str, Any]) -> TrainConfig:
    """`preset` with the flags in `changes`, and with what those imply for other settings."""
    data = dict(changes.get("data", {}))
    retime = data.pop(_RETIME, None)
    if retime is False and (data.setdefault("online_sliding_speeds", ()) or data.get("speed_range")):
        raise SettingsError("Speeds were given, but online sliding chunks are turned off.", "Drop one of the two.")
    config = preset.changed({**changes, "data": data})
    if retime and not config.data.retimes:
        say("No --data.online-sliding-speeds were given, so nothing is retimed.")
    return config


def resolve_run(
    config: str | TrainConfig,
    changes: Changes,
    options: Changes,
    resolved: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> tuple[TrainConfig, RunOptions]:
    resolved = resolved or {}
    options = {**resolved.get("options", {}), **options}
    if resume and options.get("overwrite"):
        raise SettingsError("--resume and --overwrite contradict each other.", "Give one of them.")
    if "warmup_steps" in changes.get("lr_schedule", {}):
        options["fit_warmup"] = False
    # A sweep hands over what its user chose, among settings of its own.
    layers = [changes] if "chosen_settings" in options else [changes, resolved.get("config", {})]
    if isinstance(config, str) and is_config_file(config):
        file = ConfigFile.read(config, TrainConfig)
        layers.append(file.changes)
        if file.experiments or file.seeds:
            say(f"This leaves out the experiments and seeds of {config}. `robostage train ablate --study` runs them.")
    options["chosen_settings"] = sorted({*(options.get("chosen_settings") or ()), *setting_names(*layers)})
    preset = (get_config(config) if isinstance(config, str) else config).updated(resolved.get("config", {}))
    return resolve_config(preset, changes), RunOptions.from_dict(options)


def setting_names(*layers: Mapping[str, Any]) -> set[str]:
    """The settings that any of `layers` changes, such as "seed" or "model.action_horizon"."""
    nested = {f"{group}.{name}" for layer in layers for group in ("model", "data") for name in layer.get(group, ())}
    return nested.union(*layers)


def run_flags(function: Callback) -> Callback:
    """Every flag of `robostage train run`. `function` receives the arguments of `resolve_run` but for `config`."""
    resume = click.option("--resume", is_flag=True, help="Continue from the newest checkpoint. This is the default.")
    name = click.option(
        "--exp-name", help="The run's name, which is required: it is kept in checkpoints/CONFIG/<name>."
    )

    @functools.wraps(function)
    def with_name(exp_name: str | None, options: Changes, **rest: Any) -> Any:
        return function(options=options if exp_name is None else options | {"exp_name": exp_name}, **rest)

    return name(resume(settings_flags(RunOptions, "options")(config_flags()(resolved_option(with_name)))))


def parse_run_flags(words: Sequence[str]) -> dict[str, Any]:
    """What a function under `run_flags` would receive for `words`."""
    command = cli.command("run")(run_flags(lambda **given: given))
    try:
        with command.make_context("run", list(words)) as context:
            return context.invoke(command.callback, **context.params)  # type: ignore[arg-type]
    except click.UsageError as error:
        raise SettingsError(f"The trainer refuses its arguments: {error.format_message()}") from error


def merged(*layers: Mapping[str, Any]) -> Changes:
    """Nested changes laid over one another; the last wins."""
    result: Changes = {}
    for layer in layers:
        for name, value in layer.items():
            result[name] = merged(result.get(name) or {}, value) if isinstance(value, Mapping) else value
    return result


def changes_from(base: Mapping[str, Any], values: Mapping[str, Any]) -> Changes:
    """The nested entries in which `values` differs from `base`."""
    return {
        name: changes_from(base[name], value) if isinstance(value, Mapping) and base[name] else value
        for name, value in values.items()
        if value != base[name]
    }
