"""The files that users write: a config, a study and a robot's description."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from robostage.core.errors import SettingsError
from robostage.core.outputs import check_version

_VERSION = 1


def read_toml(path: Path) -> dict[str, Any]:
    """The file's table, less its `version`, which it may leave out."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    except ValueError as error:
        raise SettingsError(
            f"{path} is not TOML in UTF-8: {error}.", "Correct that place. Text needs quotes."
        ) from error
    check_version(path, table.pop("version", _VERSION), _VERSION, SettingsError)
    return table


@contextmanager
def errors_in(where: object) -> Iterator[None]:
    """Within the block, an error in settings also says `where` they were written."""
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"In {where}: {error.problem}", error.remedy) from error
