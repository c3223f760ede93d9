"""Results kept a line at a time, so that a killed run loses only the episodes in progress."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robostage.core.errors import DatasetError
from robostage.core.files import read_json

FORMAT_VERSION = 1


def read_journal(path: Path) -> list[dict[str, Any]]:
    """The records in `path`, without a last line that a kill or a full disk cut short."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(dict(json.loads(line)))
        except (ValueError, TypeError) as error:
            raise DatasetError(
                f"Line {number} of {path} is damaged.", "Delete that line; its episode is then run again."
            ) from error
    return records


class Journal:
    """Appends to `path`. Hold its folder's lock meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)

    def append(self, record: Mapping[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")


def read_versioned(path: Path) -> dict[str, Any]:
    """One of our JSON results, unless a newer robostage wrote it."""
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DatasetError(f"{path} is not one of robostage's results: it has no format_version.", "Move it away.")
    if version > FORMAT_VERSION:
        raise DatasetError(
            f"{path} has format version {version}, and this robostage reads {FORMAT_VERSION}.", "Upgrade robostage."
        )
    return content
