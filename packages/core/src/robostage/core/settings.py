"""Settings that are declared once, as the fields of a frozen dataclass.

    @dataclass(frozen=True)
    class AdamW(Settings):
        flag_prefix = "optimizer."
        weight_decay: float = setting(0.0, "AdamW's weight decay.", at_least=0)

The check of a value and its stored form follow from that line, and so does the flag (see `robostage.core.flags`).
"""

import dataclasses
import functools
import math
import numbers
import operator
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.fingerprints import to_jsonable

_BOUNDS = {
    "at_least": (operator.ge, "{:,} or more"),
    "above": (operator.gt, "above {:,}"),
    "at_most": (operator.le, "at most {:,}"),
    "below": (operator.lt, "below {:,}"),
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text", Path: "a path"}


def setting(
    default: Any = MISSING,
    help: str = "",
    *,
    flags: Sequence[str] = (),
    flag_type: Any = None,
    shown_default: str | None = None,
    **bounds: float,
) -> Any:
    """A field of a `Settings` class. It has a flag if it has help.

    Args:
        flags: The flag's spellings, where it is not just the class's prefix and the field's name.
        flag_type: A click type, where the annotation does not say how to parse the flag.
        shown_default: What `--help` says of a default that is worked out later.
        bounds: Any of `at_least`, `above`, `at_most` and `below`. In a list, they hold for each item.
    """
    if unknown := bounds.keys() - _BOUNDS.keys():
        raise TypeError(f"setting() has no argument {unknown.pop()!r}")
    declared = {"help": help, "flags": tuple(flags), "flag_type": flag_type, "shown_default": shown_default}
    return dataclasses.field(default=default, metadata={**declared, "bounds": bounds})


@dataclass(frozen=True)
class Setting:
    """What one field declares. `kind` is its annotation, less `| None` and, in a list, less `tuple[..., ...]`."""

    name: str
    default: Any
    kind: Any
    is_optional: bool
    is_list: bool
    help: str = ""
    flags: tuple[str, ...] = ()
    flag_type: Any = None
    shown_default: str | None = None
    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    @property
    def is_group(self) -> bool:
        return isinstance(self.kind, type) and issubclass(self.kind, Settings) and not self.is_list

    def error(self, value: object, remedy: str) -> SettingsError:
        shown = str(value) if isinstance(value, Path) else value
        return SettingsError(f"{self.flags[0] if self.flags else self.name} is {shown!r}.", remedy)

    def checked(self, value: Any) -> Any:
        """`value` in the declared type, such as a tuple for a list and a `Path` for text."""
        if value is None and self.is_optional:
            return None
        if not self.is_list:
            return self._checked_item(value)
        if isinstance(value, Mapping) or not isinstance(value, Iterable):
            raise self.error(value, "It must be a list.")
        return tuple(map(self._checked_item, [value] if isinstance(value, str) else value))

    def _checked_item(self, value: Any) -> Any:
        if self.choices and value not in self.choices:
            raise self.error(value, choices_hint(str(value), self.choices))
        if self.is_group and not isinstance(value, Settings):
            return self.kind.from_dict(value)
        if self.kind not in _TYPE_NAMES:
            return value
        if not _has_type(value, self.kind):
            raise self.error(value, f"It must be {_TYPE_NAMES[self.kind]}.")
        if not all(_BOUNDS[name][0](value, bound) for name, bound in self.bounds.items()):
            wanted = " and ".join(_BOUNDS[name][1].format(bound) for name, bound in self.bounds.items())
            raise self.error(value, f"It must be {wanted}.")
        return self.kind(value)


def _has_type(value: Any, kind: type) -> bool:
    if kind is bool:
        return value in (True, False)
    if kind in (str, Path):
        return isinstance(value, str | os.PathLike)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    return is_number and (kind is float or value == int(value))


def _unwrap(annotation: Any) -> tuple[Any, bool, bool]:
    """An annotation's `kind`, `is_optional` and `is_list`. Of `Path | str`, the first is the kind."""
    if isinstance(annotation, typing.TypeAliasType):
        return _unwrap(annotation.__value__)
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        kind, _, is_list = _unwrap(parts[0])
        return kind, type(None) in parts, is_list
    if origin is tuple:
        return _unwrap(parts[0])[0], False, True
    return annotation, False, False


def _read_declarations(cls: Any) -> dict[str, Setting]:
    annotations, found = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls):
        declared = dict(field.metadata)
        if declared.get("help") and not declared["flags"]:
            declared["flags"] = (f"--{cls.flag_prefix}{field.name.replace('_', '-')}",)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        found[field.name] = Setting(field.name, default, *_unwrap(annotations[field.name]), **declared)
    return found


# The fields of a `Settings` class, by name.
declared_settings: Callable[[type], dict[str, Setting]] = functools.cache(_read_declarations)


class Settings:
    """The base of a frozen dataclass of settings. A field whose type is another such class is a nested group.

    Checks that involve several fields go in the subclass's `__post_init__`, after `super().__post_init__()`.
    """

    flag_prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, declared in declared_settings(type(self)).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))

    def require(self, name: str, holds: bool, wanted: str) -> None:
        """Unless `holds`, raise an error that names the field's flag and says "It must be <wanted>."."""
        if not holds:
            raise declared_settings(type(self))[name].error(getattr(self, name), f"It must be {wanted}.")

    def to_dict(self) -> dict[str, Any]:
        """The stored form: nested, and of plain JSON values."""
        return to_jsonable(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Missing keys take their defaults."""
        return cls._merged({name: declared.default for name, declared in declared_settings(cls).items()}, values)

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, which are nested like `to_dict`. What they leave out stays as it is."""
        return self._merged({name: getattr(self, name) for name in declared_settings(type(self))}, changes)

    @classmethod
    def _merged(cls, values: dict[str, Any], changes: Mapping[str, Any]) -> Self:
        if not isinstance(changes, Mapping):
            raise SettingsError(f"The settings of {cls.__name__} are {changes!r}.", "They must be names with values.")
        for name, change in changes.items():
            if name not in values:
                raise SettingsError(
                    f"The setting {cls.flag_prefix}{name} is unknown.",
                    f"{choices_hint(str(name), values)} If a newer robostage wrote it, upgrade this one.",
                )
            is_group = isinstance(values[name], Settings) and isinstance(change, Mapping)
            values[name] = values[name].updated(change) if is_group else change
        if missing := [name for name, value in values.items() if value is MISSING]:
            raise SettingsError(f"The setting {cls.flag_prefix}{missing[0]} is missing.", "It has no default.")
        return cls(**values)
