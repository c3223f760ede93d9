"""The trainer's flags, which several commands share."""

import functools
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import SettingsError
from robostage.core.flags import settings_flags
from robostage.core.settings import declared_settings
from robostage.train.configs.files import Changes
from robostage.train.configs.options import RunOptions
from robostage.train.configs.resolve import RETIME_SWITCH
from robostage.train.configs.settings import TrainConfig

type Callback = Callable[..., Any]


def config_flags(omit: Collection[str] = (), short: Collection[str] = ()) -> Callable[[Callback], Callback]:
    """Add the flags of `TrainConfig` to a command, whose function receives those that were given as `changes`."""

    def decorate(function: Callback) -> Callback:
        @functools.wraps(function)
        def with_retime_switch(changes: Changes, retime: bool | None = None, **rest: Any) -> Any:
            if retime is not None:
                changes.setdefault("data", {})[RETIME_SWITCH] = retime
            return function(changes=changes, **rest)

        decorated: Callback = with_retime_switch
        if "data.online_sliding_speeds" not in omit:
            prefixes = ["data.", ""] if "data.online_sliding_speeds" in short else ["data."]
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
