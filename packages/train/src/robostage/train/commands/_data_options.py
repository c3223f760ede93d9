"""The `--data.*` flags, shared by every command that reads demonstrations."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from robostage.core.cli import EpisodeList, ValueList
from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.train.data.config import ACTION_SPACES, NORM_SOURCES, SCHEMES, DataConfig

type _Callback = Callable[..., Any]

_NONE = "none"


class _OrNone(click.ParamType):
    """A number, or the word `none`. The word is kept, since None itself means that a flag was not given."""

    def __init__(self, number: click.ParamType) -> None:
        self._number = number
        self.name = f"{number.name}|{_NONE}"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return _NONE if str(value).lower() == _NONE else self._number.convert(value, param, ctx)


_SWITCH = None
# Keyed by the field of DataConfig, but for online_sliding_chunks, which has none.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "repo_id": (str, "The dataset's path: LeRobot, HDF5 or zarr. Default: the bundled sample."),
    "asset_id": (str, "The folder under assets/<config>/ that holds the statistics."),
    "episodes": (EpisodeList(), "Use only these episodes, such as 0-39 45."),
    "state_column": (str, "The robot's state, if it has no usual name."),
    "action_column": (str, "The actions, if they have no usual name."),
    "cameras": (ValueList(str), "Up to three cameras, the main view first."),
    "default_prompt": (str, "The prompt of episodes that have no task text."),
    "action_space": (click.Choice(ACTION_SPACES), "Needed to retime data that is not in LIBERO's conventions."),
    "gripper_columns": (ValueList(_OrNone(click.INT)), "Places in an action, from 0, to copy and never blend."),
    "online_sliding_chunks": (_SWITCH, "Retime chunks as they are sampled. Giving speeds implies it."),
    "online_sliding_speeds": (ValueList(float), "The speeds that samples draw from."),
    "retime_scheme": (click.Choice(SCHEMES), "Ours (anchored, the default), or the published one."),
    "action_limit": (_OrNone(click.FLOAT), "Slow down where a retimed motion would exceed this."),
    "gripper_dwell": (int, "Source steps after a gripper switch that run no faster than 1x."),
    "catch_up": (float, "How much faster free motion may go to win back the dwell: 0.25 allows 25%."),
    "shared_prefix": (_SWITCH, "With modulation, train on a chunk at every speed from one prefix pass."),
    "norm_source": (click.Choice(NORM_SOURCES), "The actions that statistics come from. Default: 1x."),
    "norm_speeds": (ValueList(float), "The speeds of retimed statistics, if not the run's own."),
    "held_out_share": (float, "The share of episodes kept out of training; 0 keeps none out. Default: 0.02."),
    "augment": (_SWITCH, "Crop, rotate and recolour training images. Default: on."),
    "cache_mb": (int, "Memory for the resized frames of a small dataset. Default: 2048."),
}


def _flag(name: str, negated: bool = False, prefixed: bool = True) -> str:
    prefix = ("data.assets." if name == "asset_id" else "data.") if prefixed else ""
    return f"--{prefix}{'no-' if negated else ''}{name.replace('_', '-')}"


def data_options(*, omit: Collection[str] = (), short: Collection[str] = ()) -> Callable[[_Callback], _Callback]:
    """Add the data flags to a command, whose function receives those that were given as one dict, `data`.

    `omit` leaves flags out, and `short` also offers them without their prefix, as `--repo-id`. Both take field names.
    """
    names = [name for name in _OPTIONS if name not in omit]

    def decorate(function: _Callback) -> _Callback:
        @functools.wraps(function)
        def gather(*args: Any, **kwargs: Any) -> Any:
            values = {name: kwargs.pop(f"data_{name}_option") for name in names}
            return function(*args, data={name: v for name, v in values.items() if v is not None}, **kwargs)

        decorated: _Callback = gather
        for name in reversed(names):
            kind, description = _OPTIONS[name]
            forms = (False, True) if name in (*short, "norm_source") else (True,)
            flags = [
                _flag(name, prefixed=form) + (f"/{_flag(name, True, form)}" if kind is _SWITCH else "")
                for form in forms
            ]
            decorated = click.option(*flags, f"data_{name}_option", type=kind, default=None, help=description)(
                decorated
            )
        return decorated

    return decorate


def apply_data_options(config: DataConfig, data: Mapping[str, Any]) -> DataConfig:
    """`config` with the flags in `data` applied."""
    changes = dict(data)
    retime = changes.pop("online_sliding_chunks", None)
    if retime is False:
        if changes.get("online_sliding_speeds"):
            raise SettingsError("Speeds were given, but online sliding chunks are turned off.", "Drop one of the two.")
        changes["online_sliding_speeds"] = ()
    elif retime and not changes.get("online_sliding_speeds", config.online_sliding_speeds):
        say("No --data.online-sliding-speeds were given, so nothing is retimed.")
    if _NONE in changes.get("gripper_columns", ()):
        if len(changes["gripper_columns"]) > 1:
            raise SettingsError("--data.gripper-columns has both numbers and `none`.", "Give one or the other.")
        changes["gripper_columns"] = ()
    if changes.get("action_space") == "absolute":
        # A preset's limit is the range of LIBERO's controller, which means nothing for absolute targets.
        changes.setdefault("action_limit", _NONE)
    if changes.get("action_limit") == _NONE:
        changes["action_limit"] = None
    return dataclasses.replace(config, **changes)


def data_arguments(data: Mapping[str, Any]) -> list[str]:
    """The flags that give another process the same `data`."""
    words = []
    for name, value in data.items():
        if _OPTIONS[name][0] is _SWITCH:
            words.append(_flag(name, negated=not value))
        elif isinstance(value, tuple):
            words.append(f"{_flag(name)}={_ranges(value) if name == 'episodes' else ','.join(map(str, value))}")
        else:
            words.append(f"{_flag(name)}={value}")
    return words


def _ranges(numbers: tuple[int, ...]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
