"""An action's parts as the user describes them, in the file that `--data.robot-file` names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.robot.columns import Columns, spell_places
from robostage.core.robot.parts import ActionPart
from robostage.core.toml_files import errors_in, read_toml

_KEYS = ("kind", "columns", "state", "degrees", "axes")


def read_parts(path: Path, action: Columns, state: Columns) -> tuple[list[ActionPart], dict[int, int]]:
    """The parts, and the state's number for each column that is given one. All places are the dataset's own."""
    table = read_toml(path)
    entries = table.get("parts")
    if table.keys() != {"parts"} or not isinstance(entries, Mapping) or not entries:
        remedy = "It needs a table for each part, such as [parts.arm], with `kind` and `columns`, and nothing else."
        raise SettingsError(f"{path} is not a description of an action's parts.", remedy)
    parts: list[ActionPart] = []
    matching_state: dict[int, int] = {}
    for name, entry in entries.items():
        with errors_in(f"{path}, part {name!r}"):
            if not isinstance(entry, Mapping) or not {"kind", "columns"} <= entry.keys():
                raise SettingsError("it lacks `kind` or `columns`.", "Give both.")
            if unknown := [key for key in entry if key not in _KEYS]:
                raise SettingsError(f"{unknown[0]!r} is unknown.", choices_hint(unknown[0], _KEYS))
            columns = action.places(_words(entry["columns"]), "`columns`")
            if twice := [column for part in parts for column in part.columns if column in columns]:
                raise SettingsError(f"an earlier part has {spell_places(twice)} too.", "Put each column in one part.")
            own = {key: value for key, value in entry.items() if key != "state"}
            parts.append(ActionPart.from_dict(own | {"name": name, "columns": columns}))
            if "state" in entry:
                others = state.places(_words(entry["state"]), "`state`")
                if len(others) != len(columns):
                    raise SettingsError(f"`state` has {len(others)} numbers.", f"Give {len(columns)}, like `columns`.")
                matching_state |= dict(zip(columns, others, strict=True))
    return parts, matching_state


def _words(value: Any) -> list[str]:
    return [str(item).strip() for item in (value if isinstance(value, list) else str(value).split(","))]
