"""What every command shares: spelling of flags, list flags, and errors without tracebacks.

Modules that define commands import only this and the standard library at the top, so that `--help` is quick.
"""

import errno
import getpass
import importlib
import os
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import click

from robostage.core.errors import RobostageError

_OS_REMEDIES = {
    errno.ENOSPC: "Free some space or choose another output, then run the same command again.",
    errno.EDQUOT: "Free some of your quota or choose another output, then run the same command again.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EROFS: "Choose a path that can be written.",
    errno.ENOTDIR: "A part of that path is a file; choose another path.",
    errno.EEXIST: "Choose another path, or move what is there.",
    errno.EISDIR: "Give the path of a file.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


class ValueList(click.ParamType):
    """A flag's values as a tuple, typed as `--speeds 0.75 1` or `--speeds 0.75,1`."""

    def __init__(self, item: Any = str) -> None:
        self.item = click.types.convert_type(item)
        self.name = f"{self.item.name}..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        if isinstance(value, str):
            # Quoted lists, as a shell variable gives them, are split at spaces too unless a name may hold one.
            separators = "," if self.item is click.STRING else r"[,\s]"
            value = [part.strip() for part in re.split(separators, value) if part.strip()]
            if not value:
                self.fail("give at least one value.", param, ctx)
        return tuple(self.item.convert(part, param, ctx) for part in value)

    def _continues_with(self, word: str) -> bool:
        is_number = re.fullmatch(r"-?\.?\d[\d.,eE+\-\s]*", word) is not None
        if isinstance(self.item, click.types.FloatParamType | click.types.IntParamType):
            return is_number
        return is_number or not word.startswith("-")


class SpeedList(ValueList):
    """Speeds, among which may be `auto` or `auto:3`."""

    def __init__(self) -> None:
        super().__init__(str)
        self.name = "speeds..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        parts = super().convert(value.replace(" ", ",") if isinstance(value, str) else value, param, ctx)
        return tuple(part if self._is_auto(part) else click.FLOAT.convert(part, param, ctx) for part in parts)

    def _continues_with(self, word: str) -> bool:
        return self._is_auto(word) or ValueList(float)._continues_with(word)

    def _is_auto(self, word: str) -> bool:
        return re.fullmatch(r"([\d.,]+,)?auto(:[\d.]+)?(,.*)?", word.lower()) is not None


class EpisodeList(ValueList):
    """Episode numbers and inclusive ranges, such as `0-39 45`."""

    def __init__(self) -> None:
        super().__init__(str)
        self.name = "episodes..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        numbers: list[int] = []
        for part in super().convert(value.replace(" ", ",") if isinstance(value, str) else value, param, ctx):
            match = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", part)
            if match is None or int(match[2] or match[1]) < int(match[1]):
                self.fail(f"{part!r} is not an episode number or a range such as 0-39.", param, ctx)
            numbers.extend(range(int(match[1]), int(match[2] or match[1]) + 1))
        return tuple(numbers)


class LastOnly(click.ParamType):
    """A value whose flag users repeat in the hope of giving several. The last one wins, with `advice` in a warning."""

    name = "path"

    def __init__(self, advice: str) -> None:
        self.advice = advice


def _name_the_user() -> None:
    """torch names its caches after the user, and fails for a uid with no account (pytorch issue 140765)."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = f"uid{os.getuid()}"


class Command(click.Command):
    """A command whose flags take dashes or underscores, and whose user errors are one message."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings = {
            "help_option_names": ["-h", "--help"],
            "show_default": True,
            "max_content_width": 110,
            **self.context_settings,
        }

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            flag.replace("_", "-"): (flag, param)
            for param in self.params
            if isinstance(param, click.Option)
            for flag in (*param.opts, *param.secondary_opts)
        }
        words, rest = [], list(args)
        earlier: dict[click.Option, list[str]] = {}
        while rest and rest[0] != "--":
            word = rest.pop(0)
            name, equals, value = word.partition("=")
            if name.replace("_", "-") not in options:
                words.append(word)
                continue
            flag, option = options[name.replace("_", "-")]
            values = [value] if equals else []
            if not (equals or option.is_flag or option.count):
                values, rest = rest[: option.nargs], rest[option.nargs :]
            if isinstance(option.type, ValueList) and values:
                while rest and option.type._continues_with(rest[0]):
                    values.append(rest.pop(0))
                values = [",".join(values)]
            if isinstance(option.type, LastOnly) and values:
                if earlier.setdefault(option, values) != values:
                    click.echo(f"Warning: {flag} is repeated, and only the last counts. {option.type.advice}", err=True)
                earlier[option] = values
            words += [f"{flag}={values[0]}"] if equals else [flag, *values]
        return super().parse_args(ctx, words + rest)

    def invoke(self, ctx: click.Context) -> Any:
        _name_the_user()
        try:
            return super().invoke(ctx)
        except RobostageError as error:
            if os.environ.get("ROBOSTAGE_TRACEBACK"):
                raise
            raise click.ClickException(str(error)) from error
        except OSError as error:
            if error.errno not in _OS_REMEDIES or os.environ.get("ROBOSTAGE_TRACEBACK"):
                raise
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{where}{error.strerror}. {_OS_REMEDIES[error.errno]}") from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(130)


def command(name: str, **settings: Any) -> Callable[[Callable[..., Any]], Command]:
    """`click.command`, with the behaviour of `Command`."""
    return click.command(name, cls=Command, **settings)


class PackageGroup(click.Group):
    """A group with a command for each public module of `package`: `norm_stats.command` becomes `norm-stats`."""

    def __init__(self, name: str, package: str, help: str) -> None:
        super().__init__(name, help=help, context_settings={"help_option_names": ["-h", "--help"]})
        self._package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self._package).__path__)
        return sorted(module.name.replace("_", "-") for module in modules if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.replace("_", "-") not in self.list_commands(ctx):
            return None
        return importlib.import_module(f"{self._package}.{cmd_name.replace('-', '_')}").command
