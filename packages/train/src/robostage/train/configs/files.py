"""A config file, which extends a preset, and a study file, which is one that also lists experiments and seeds."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import click

from robostage.core.cli import ValueList
from robostage.core.errors import SettingsError, choices_hint
from robostage.core.settings import Setting, Settings, declared_settings
from robostage.core.toml_files import errors_in, read_toml
from robostage.train.configs.options import RunOptions
from robostage.train.configs.presets import preset
from robostage.train.configs.settings import TrainConfig

type Changes = dict[str, Any]

_SUFFIX = ".toml"
_SHORT_KEYS = {"speeds": "data.online_sliding_speeds", "speed_range": "data.speed_range"}
_PATHS = ("data.repo_id", "data.extra_repo_ids", "data.robot_file")
_OPTIONS = ("pytorch_weight_path", "tokenizer")
_NOT_IN_FILES = ("name", "extends", "data.robot", "data.selection", "data.chunk_steps", "model_kind")


def is_config_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIX)


def config_name(name: str) -> str:
    """What the config's folders are called: a preset's name, or a file's without its folder and suffix."""
    return Path(name).stem if is_config_file(name) else name


@dataclass(frozen=True)
class ConfigFile:
    """`changes`, and each experiment's, are nested like a config's stored form."""

    path: Path
    preset: TrainConfig
    """The one that the file extends, under the file's name and still without its changes."""
    changes: Changes
    seeds: tuple[int, ...] = ()
    experiments: Mapping[str, Changes] = field(default_factory=dict)
    options: Changes = field(default_factory=dict)
    """The base weights and the tokenizer, which a flag overrides."""

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read the file at `path`, whose keys are the names of settings or of their flags."""
        path = Path(path).expanduser().absolute()
        table = read_toml(path)
        extends, seeds, experiments = table.pop("extends", None), table.pop("seeds", []), table.pop("experiments", {})
        with errors_in(path):
            if not isinstance(extends, str):
                raise SettingsError("no preset is named.", 'Start it with a line such as: extends = "pi05"')
            if not isinstance(seeds, list) or any(type(seed) is not int for seed in seeds):
                raise SettingsError(f"`seeds` is {seeds!r}.", "List whole numbers, such as [1, 2, 3].")
            if not isinstance(experiments, Mapping) or not all(isinstance(e, Mapping) for e in experiments.values()):
                raise SettingsError("`experiments` holds no tables.", "Start each with a line such as [experiments.a].")
            settings = replace(preset(extends), name=path.stem, extends=extends)
            keys = {key: name for key in table if (name := key.replace("-", "_")) in _OPTIONS}
            options = {name: _from_folder(table.pop(key), path.parent) for key, name in keys.items()}
            RunOptions.from_dict({"exp_name": "-", **options})
            changes = _changes(table, settings, path.parent)
        own = {}
        for name, entries in experiments.items():
            with errors_in(f"{path}, experiment {name!r}"):
                own[name] = _changes(entries, settings, path.parent)
        return cls(path, settings, changes, tuple(dict.fromkeys(seeds)), own, options)


def _changes(table: Mapping[str, Any], settings: Settings, folder: Path) -> Changes:
    known = _keys(settings)
    changes: Changes = {}
    for key, value in _flattened(table):
        key = _SHORT_KEYS.get(key, key)
        if (name := key.rpartition(".")[2]) in _OPTIONS:
            raise SettingsError(f"{name} holds for the whole file.", "Move it to the top, above any [table].")
        if key not in known and key in (launch := _keys(RunOptions("-"))):
            raise SettingsError(
                f"{key} belongs to a launch, and not to a config.", f"Give it as {launch[key][1].flags[0]}."
            )
        if key not in known:
            same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
            misplaced = same_name or key.rpartition(".")[2] in ("seeds", "extends")
            hint = choices_hint(key, known).partition("Choose from")[0] + "A key is the name of a flag of `train run`."
            where = f"{known[same_name[0]][0] if same_name else key.rpartition('.')[2]!r}"
            remedy = f"Did you mean {where}? A key belongs to the last [table] above it." if misplaced else hint
            raise SettingsError(f"the setting {key!r} is unknown.", remedy)
        path, declared = known[key]
        *groups, name = path.split(".")
        group: Changes = functools.reduce(lambda outer, inner: outer.setdefault(inner, {}), groups, changes)
        if name in group:
            raise SettingsError(f"{path} is given twice.", "Keep one.")
        value = _value(value, declared, key)
        group[name] = _from_folder(value, folder) if path in _PATHS else value
    return changes


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        name = prefix + key.replace("-", "_")
        yield from _flattened(value, f"{name}.") if isinstance(value, Mapping) else [(name, value)]


def _keys(settings: Settings, prefix: str = "") -> dict[str, tuple[str, Setting]]:
    """Each setting's place in the config and its declaration, under that place and under each of its flags."""
    keys: dict[str, tuple[str, Setting]] = {}
    for name, declared in declared_settings(type(settings)).items():
        if prefix + name in _NOT_IN_FILES:
            continue
        if declared.is_group:
            keys |= _keys(getattr(settings, name), f"{prefix}{name}.")
        else:
            spellings = (flag.partition("/")[0].removeprefix("--").replace("-", "_") for flag in declared.flags)
            keys |= dict.fromkeys((prefix + name, *spellings), (prefix + name, declared))
    return keys


def _value(value: Any, declared: Setting, key: str) -> Any:
    """TOML has no null, and a flag may take words, such as a range of episodes, so text is read as the flag's is."""
    if declared.flag_type is not None:
        words = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return _as_a_flag(words, declared.flag_type, key) if words else ()
    if value == "none" and declared.is_optional and "none" not in declared.choices:
        return None
    if declared.is_list:
        items = value if isinstance(value, list) else [value]
        if declared.kind is not str and isinstance(value, str):
            return _as_a_flag(value, ValueList(declared.kind), key)
        if key.endswith(("_dims", "cameras")):  # a task or a path may itself hold a comma
            items = [part.strip() for item in items for part in str(item).split(",")]
        return [str(item) for item in items] if declared.kind is str else items
    return value


def _as_a_flag(words: str, flag_type: click.ParamType, key: str) -> Any:
    try:
        return flag_type.convert(words, None, None)
    except click.BadParameter as error:
        raise SettingsError(f"{key}: {error.message}") from error


def _from_folder(value: Any, folder: Path) -> Any:
    """A path counts from the file's folder. One that is not there may be a Hub id, and stays as it is."""
    if isinstance(value, list | tuple):
        return [_from_folder(item, folder) for item in value]
    if isinstance(value, str) and value and os.path.exists(path := folder / os.path.expanduser(value)):
        return os.path.abspath(path)
    return value
