"""What robostage's stages share: episodes and their readers, errors, and the bundled sample."""

from typing import TYPE_CHECKING

from robostage.core.errors import DatasetError, MissingDependencyError, RobostageError, SettingsError
from robostage.core.lazy import lazy_names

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

__getattr__ = lazy_names(
    __name__,
    {
        "episodes": ("ColumnSpec", "Episode", "EpisodeSource"),
        "readers": ("open_dataset",),
        "sample": ("sample_path",),
        "writers": ("EpisodeData", "write_dataset"),
    },
)
