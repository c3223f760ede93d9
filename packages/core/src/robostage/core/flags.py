"""A command's flags, made from a `Settings` class."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import MISSING
from pathlib import Path
from typing import Any

import click

from robostage.core.cli import ValueList
from robostage.core.settings import Setting, Settings, declared_settings

_NONE = object()  # the word `none`, since click uses None itself for a flag that was not given
_TYPES: dict[type, Any] = {int: click.INT, float: click.FLOAT, str: click.STRING, Path: click.Path(path_type=Path)}


class _OrNone(click.ParamType):
    """A value of another type, or the word `none`, with which a flag can unset a preset's value."""

    def __init__(self, other: click.ParamType) -> None:
        self._other = other
        self.name = other.name

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(getattr(self._other, 'choices', [self.name.upper()]))}|none]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return _NONE if str(value).lower() == "none" else self._other.convert(value, param, ctx)


def settings_flags[Function: Callable[..., Any]](
    cls: type[Settings], argument: str, *, preset: bool = False, omit: Collection[str] = (), short: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Add the flags of `cls` and of its nested groups to a command.

    The command's function receives, as `argument`, a nested dict of only those that were given. It passes that to
    `cls.from_dict`, or to a preset's `updated`.

    Args:
        preset: The defaults come from a preset, so `--help` does not show the class's own.
        omit: Fields or groups to leave out, such as "seed" or "data.episodes".
        short: Fields whose flag is also offered without the class's prefix.
    """

    def decorate(function: Function) -> Function:
        for path, declared in reversed(list(_flagged_settings(cls, "", omit))):
            flags = [*declared.flags, *([f"--{declared.name.replace('_', '-')}"] if path in short else [])]
            presence: dict[str, Any] = {"required": True} if declared.default is MISSING else {"default": None}
            function = click.option(
                *(map(_with_negation, flags) if declared.kind is bool else flags),
                f"{argument}__{path.replace('.', '__')}",
                type=None if declared.kind is bool else declared.flag_type or _flag_type(declared),
                help=_help(declared, preset),
                expose_value=False,
                callback=functools.partial(_collect, argument, path),
                **presence,
            )(function)
        return function

    return decorate


def _flagged_settings(cls: type[Settings], prefix: str, omit: Collection[str]) -> Iterator[tuple[str, Setting]]:
    for name, declared in declared_settings(cls).items():
        if prefix + name in omit:
            continue
        if declared.is_group:
            yield from _flagged_settings(declared.kind, f"{prefix}{name}.", omit)
        elif declared.flags:
            yield prefix + name, declared


def _with_negation(flag: str) -> str:
    """`--data.augment` becomes `--data.augment/--data.no-augment`. A flag that names its own negation stays."""
    group, dot, name = flag.removeprefix("--").rpartition(".")
    return flag if "/" in flag else f"{flag}/--{group}{dot}no-{name}"


def _flag_type(declared: Setting) -> click.ParamType:
    kind: click.ParamType = click.Choice(declared.choices) if declared.choices else _TYPES[declared.kind]
    if declared.is_list:
        return ValueList(kind)
    takes_none = declared.kind in (int, float) or (declared.choices and "none" not in declared.choices)
    return _OrNone(kind) if declared.is_optional and takes_none else kind


def _help(declared: Setting, preset: bool) -> str:
    shown, default = declared.shown_default, declared.default
    if shown is None and not preset and default is not MISSING and default is not False:
        shown = "on" if default is True else " ".join(map(str, default or ())) if declared.is_list else default
    return declared.help if shown in (None, "") else f"{declared.help}  [default: {shown}]"


def _collect(argument: str, path: str, ctx: click.Context, param: click.Parameter, value: Any) -> None:
    given = ctx.params.setdefault(argument, {})
    if value is not None:
        *groups, name = path.split(".")
        for group in groups:
            given = given.setdefault(group, {})
        given[name] = None if value is _NONE else value
