"""The files beside a dataset that say what its numbers mean: GR00T's modality.json, and our robot file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import read_json, write_json, write_text
from robostage.core.robot.columns import MODALITY_COLUMNS, MODALITY_FILE
from robostage.core.robot.file import usual_robot_file

# The column that an entry describes unless it has an `original_key`.
_USUAL_KEYS = MODALITY_COLUMNS | {"video": "observation.images.{}"}


def copy_descriptions(source: EpisodeSource, out: Path, renamed: Mapping[str, str]) -> None:
    """`renamed` goes from a name in the source to that in the output. Entries of anything left out are dropped.

    A file that the output has already stays, since the user may have corrected it.
    """
    if (robot_file := usual_robot_file(source.path)).is_file() and not usual_robot_file(out).exists():
        write_text(usual_robot_file(out), robot_file.read_text(encoding="utf-8"))
    if not (file := source.path / MODALITY_FILE).is_file() or (out / MODALITY_FILE).exists():
        return
    kept: dict[str, Any] = {}
    try:
        for role, entries in read_json(file).items():
            kept[role] = {}
            for name, entry in entries.items():
                key = entry.get("original_key") or _USUAL_KEYS.get(role, f"{role}.{{}}").format(name)
                if key in renamed:
                    kept[role][name] = entry if renamed[key] == key else entry | {"original_key": renamed[key]}
    except AttributeError as error:
        raise DatasetError(f"{file} does not list named parts.", "Mend that file, or move it away.") from error
    write_json(out / MODALITY_FILE, kept)
