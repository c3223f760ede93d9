"""Claiming an output folder, and checking the version of what is read back from one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from robostage.core.errors import DatasetError, RobostageError, SettingsError, abridge
from robostage.core.files import exclusive, read_json, remove_partials, write_json
from robostage.core.fingerprints import differences, to_jsonable

LOCK_FILE = ".lock"
_SAME_OR_ANOTHER = "Use the same settings again, or choose another output."


def is_output(folder: Path) -> bool:
    """Whether robostage wrote `folder`, or keeps a project in it. A claimed folder keeps its lock file."""
    return (folder / LOCK_FILE).is_file() or any(folder.glob(f"checkpoints/*/*/{LOCK_FILE}"))


def check_version(where: object, version: object, newest: int, error: type[RobostageError] = DatasetError) -> None:
    """Accept the format versions from 1 to `newest`. `where` names the file that `version` came from."""
    if type(version) is not int or version < 1:
        found = "no format version" if version is None else f"the invalid format version {version!r}"
        raise error(f"{where} has {found}.", "It is damaged, or robostage did not write it: restore or move it.")
    if version > newest:
        raise error(
            f"{where} has format version {version}, and this robostage reads up to {newest}.", "Upgrade robostage."
        )


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose "format_version" is no newer than `newest`."""
    content = read_json(path)
    check_version(path, content.get("format_version") if isinstance(content, dict) else None, newest)
    return content


def require_same_settings(where: object, saved: Any, wanted: Any, remedy: str = _SAME_OR_ANOTHER) -> None:
    """Refuse to mix two settings in one output, and list those that differ."""
    if changes := differences(saved, wanted):
        raise SettingsError(f"{where} was made with other settings or data:{abridge(changes)}", remedy)


def saved_record(file: Path, newest: int) -> dict[str, Any] | None:
    """The record that `claim_output` left in an output, or None if there is none yet."""
    if not file.is_file():
        return None
    saved = read_json(file)
    check_version(file, saved.get("version") if isinstance(saved, dict) else None, newest)
    return saved


def check_record(folder: Path, name: str, record: Mapping[str, Any], remedy: str = _SAME_OR_ANOTHER) -> None:
    """Raise unless `folder` is new or empty, or its JSON file `name` equals `record`. Its "version" may be older."""
    if (saved := saved_record(folder / name, record["version"])) is not None:
        require_same_settings(folder, {**saved, "version": record["version"]}, record, remedy)
    elif folder.is_file() or any(file.is_file() for file in folder.rglob("[!.]*")):
        raise SettingsError(f"{folder} already holds other files.", "Choose a new or empty folder.")


@contextmanager
def claim_output(
    folder: Path,
    name: str | None = None,
    record: Mapping[str, Any] | None = None,
    *,
    remedy: str = _SAME_OR_ANOTHER,
    sweep: bool = True,
) -> Iterator[None]:
    """Lock `folder` for the block, and delete the partial files that killed runs left in it.

    Given the `name` of a JSON file and the `record` of what decides the content, this first applies `check_record`,
    and then saves the record. An output that keeps its settings elsewhere calls `require_same_settings` in the block.
    Without `sweep`, the caller calls `remove_partials` when and where that is safe.
    """
    if name and record:
        check_record(folder, name, record, remedy)  # first without the lock, to leave no file in a foreign folder
    with exclusive(folder / LOCK_FILE, str(folder)):
        if name and record:
            check_record(folder, name, record, remedy)
            write_json(folder / name, to_jsonable(record))
        if sweep:
            remove_partials(folder)
        yield
