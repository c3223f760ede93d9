"""A robot's file, in which the user says what the dataset does not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.robot.columns import Columns, spell_places
from robostage.core.robot.parts import ActionPart
from robostage.core.toml_files import errors_in, read_toml

_KEYS = ("parts", "rate", "cameras")
_PART_KEYS = (
    "kind",
    "columns",
    "state",
    "degrees",
    "axes",
    "unit",
    "turn",
    "open",
    "closed",
    "max_velocity",
    "max_acceleration",
)


def usual_robot_file(dataset: Path) -> Path:
    """Where a dataset's own robot file lies: in its folder or, if it is one file, beside it."""
    return dataset / "robot.toml" if dataset.is_dir() else dataset.with_suffix(".robot.toml")


@dataclass(frozen=True)
class RobotFile:
    """All places are the dataset's own."""

    parts: tuple[ActionPart, ...] = ()
    matching_state: Mapping[int, int] = field(default_factory=dict)
    rate: float | None = None

    @classmethod
    def read(cls, path: Path, action: Columns, state: Columns) -> Self:
        table = _table(path)
        parts: list[ActionPart] = []
        matching_state: dict[int, int] = {}
        for name, entry in table.get("parts", {}).items():
            with errors_in(f"{path}, part {name!r}"):
                if not isinstance(entry, Mapping) or not {"kind", "columns"} <= entry.keys():
                    raise SettingsError("it lacks `kind` or `columns`.", "Give both.")
                if unknown := [key for key in entry if key not in _PART_KEYS]:
                    raise SettingsError(f"{unknown[0]!r} is unknown.", choices_hint(unknown[0], _PART_KEYS))
                columns = action.places(_words(entry["columns"]), "`columns`")
                if twice := [column for part in parts for column in part.columns if column in columns]:
                    raise SettingsError(f"an earlier part has {spell_places(twice)} too.", "Put each in one part.")
                own = {key: value for key, value in entry.items() if key != "state"}
                if entry.get("unit") == "degrees" and entry["kind"] in ("angle", "axis_angle", "euler"):
                    own["degrees"] = True
                parts.append(ActionPart.from_dict(own | {"name": name, "columns": columns}))
                if "state" in entry:
                    others = state.places(_words(entry["state"]), "`state`")
                    if len(others) != len(columns):
                        raise SettingsError(f"`state` has {len(others)} numbers.", f"Give {len(columns)}.")
                    matching_state |= dict(zip(columns, others, strict=True))
        return cls(tuple(parts), matching_state, table.get("rate"))


def camera_aliases(path: Path | None) -> dict[str, str]:
    """The dataset's own camera for each name by which others know it."""
    return dict(_table(path).get("cameras", {})) if path else {}


def _table(path: Path) -> dict[str, Any]:
    table = read_toml(path)
    if not table or table.keys() - set(_KEYS) or not all(isinstance(table.get(key, {}), dict) for key in _KEYS[::2]):
        remedy = "It takes a table for each part, such as [parts.arm] with `kind` and `columns`; `rate`; and [cameras]."
        raise SettingsError(f"{path} is not a description of a robot.", remedy)
    if type(rate := table.get("rate", 1)) not in (int, float) or not 0 < rate <= 10_000:
        raise SettingsError(f"In {path}, `rate` is {rate!r}.", "Give the steps in a second, up to 10,000.")
    if not all(isinstance(name, str) for name in table.get("cameras", {}).values()):
        raise SettingsError(f"In {path}, [cameras] has more than names.", 'Write each line as top = "fixed".')
    return table


def _words(value: Any) -> list[str]:
    return [str(item).strip() for item in (value if isinstance(value, list) else str(value).split(","))]
