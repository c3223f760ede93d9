"""The JSON files of results. Episodes are saved a line at a time, so a killed run loses only those in progress."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robostage.core.errors import DatasetError
from robostage.core.files import read_json
from robostage.core.outputs import check_version

FORMAT_VERSION = 1


def read_jsonl(path: Path) -> list[dict[str, Any]]:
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


def append_jsonl(path: Path, record: Mapping[str, Any]) -> None:
    """Add a line, in place of a last one that was cut short. Hold the folder's lock meanwhile."""
    with path.open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(json.dumps(record, allow_nan=False).encode() + b"\n")


def read_versioned(path: Path) -> dict[str, Any]:
    """An evaluation.json or a replay.json, unless a newer robostage wrote it."""
    content = read_json(path)
    check_version(path, content.get("format_version") if isinstance(content, dict) else None, FORMAT_VERSION)
    return content
