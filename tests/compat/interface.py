"""The flags, names, presets and Make targets of the installed robostage, as values that JSON can hold."""

import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import click

from robostage.train import get_config
from robostage.train.configs import CONFIG_NAMES
from robostage.train.experiments import EXPERIMENTS, SHARED_NORM_CONTROLS
from tests.compat.jobs import main_command

NO_DEFAULT, OTHER_DEFAULT = "<required>", "<an object>"
_EXAMPLES = ("3", "0.5", "none", "1 2", "0.5 2", "0-2 5")


def plain(value):
    return json.loads(json.dumps(value, default=str))


def commands(command=None, words=()):
    """Every command, by the words that follow `robostage`."""
    command = command or main_command()
    if not isinstance(command, click.Group):
        return {" ".join(words): command}
    context, found = click.Context(command), {}
    for name in command.list_commands(context):
        found |= commands(command.get_command(context, name), (*words, name))
    return found


def parameters(command):
    """A command's options by each of their flags, and its arguments by their places."""
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    options = [param for param in command.params if isinstance(param, click.Option) and not param.hidden]
    return {f"argument {place}": param for place, param in enumerate(arguments, 1)} | {
        flag.replace("_", "-"): option for option in options for flag in (*option.opts, *option.secondary_opts)
    }


def accepts(command, words):
    try:
        command.make_context(command.name, list(words))
    except click.MissingParameter:
        pass  # click looks for what is required only after it has accepted what was given
    except click.UsageError:
        return False
    return True


def value_of(command, flag, words=()):
    """What the command gets for `flag` from the command line `words`. The ways of saying "nothing" all give None."""
    values = command.make_context(command.name, list(words), resilient_parsing=True).params
    value = plain(values.get(parameters(command)[flag].name))
    return None if value in ([], "None", "none", ["none"], "Sentinel.UNSET") else value


def describe_flag(command, flag):
    param = parameters(command)[flag]
    described = {"type": param.type.name, "required": param.required, "default": value_of(command, flag)}
    if isinstance(param, click.Argument):
        return described | {"many": param.nargs == -1}
    kind = getattr(param.type, "item", param.type)
    if param.is_flag:
        examples = [""]
    elif choices := getattr(kind, "choices", None) or re.findall(r"[\[|](\w+)", param.metavar or ""):
        examples = described["choices"] = list(choices)
    elif kind.name.lower() in ("text", "path") and param.type.name != "episodes...":
        examples = ["word", *(["one two"] if kind is not param.type else [])]
    else:
        examples = [example for example in _EXAMPLES if " " not in example or kind is not param.type]
    lines = {example: [flag, *example.split()] for example in examples}
    parses = {example: value_of(command, flag, line) for example, line in lines.items() if accepts(command, line)}
    return described | {"parses": parses}


def describe_signature(function):
    """Each parameter's name, kind and default; None for what cannot be called."""
    with contextlib.suppress(TypeError, ValueError):
        return [
            [param.name, param.kind.name.lower(), _default(param.default)]
            for param in inspect.signature(function).parameters.values()
            if not param.name.startswith("_")
        ]
    return None


def _default(value):
    if value is inspect.Parameter.empty:
        return NO_DEFAULT
    return plain(value) if isinstance(value, None | int | float | str | tuple | Path) else OTHER_DEFAULT


def members(kind):
    """The public attributes that robostage gives a class, with the fields of a dataclass."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("robostage.")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {name for name in (*fields, *(name for base in ours for name in vars(base))) if not name.startswith("_")}


def resolve(path):
    """`module:Name.member` as an object. A field with no default is no attribute of its class, and gives None."""
    module, _, names = path.partition(":")
    name, _, member = names.partition(".")
    found = getattr(importlib.import_module(module), name)
    if not member:
        return found
    if member not in members(found) and not hasattr(found, member):
        raise AttributeError(f"{name} has no {member}")
    return getattr(found, member, None)


def presets():
    experiments = (*EXPERIMENTS, *SHARED_NORM_CONTROLS)
    return plain(
        {name: get_config(name).to_dict() for name in CONFIG_NAMES}
        | {one.name: {key: getattr(one, key) for key in ("speeds", "exp_name", "asset_id")} for one in experiments}
    )


def dry_run(repository, line):
    """The words of the commands that `make` would run for `line`."""
    command = ["make", "--dry-run", "--no-print-directory", *shlex.split(line)]
    done = subprocess.run(command, cwd=repository, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return shlex.split(done.stdout)
