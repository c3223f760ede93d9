"""What robostage's stages share: episodes and their readers, errors, and the bundled sample."""

import importlib
from typing import TYPE_CHECKING, Any

from robostage.core.errors import DatasetError, MissingDependencyError, RobostageError, SettingsError

if TYPE_CHECKING:
    from robostage.core.episodes import ColumnSpec, Episode, EpisodeSource
    from robostage.core.readers import open_dataset
    from robostage.core.sample import sample_path
    from robostage.core.writers import EpisodeData, write_dataset

__all__ = [
    "ColumnSpec",
    "DatasetError",
    "Episode",
    "EpisodeData",
    "EpisodeSource",
    "MissingDependencyError",
    "RobostageError",
    "SettingsError",
    "open_dataset",
    "sample_path",
    "write_dataset",
]

# Imported on first use, so that `robostage --help` does not wait for numpy.
_HOMES = {
    "ColumnSpec": "episodes",
    "Episode": "episodes",
    "EpisodeSource": "episodes",
    "open_dataset": "readers",
    "sample_path": "sample",
    "EpisodeData": "writers",
    "write_dataset": "writers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
