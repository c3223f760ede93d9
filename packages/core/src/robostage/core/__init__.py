"""What robostage's stages share: episodes and their readers, errors, and the bundled sample."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.core.episodes import ColumnSpec, Episode, EpisodeSource
    from robostage.core.errors import DatasetError, MissingDependencyError, RobostageError, SettingsError
    from robostage.core.readers import open_dataset
    from robostage.core.sample import sample_path
    from robostage.core.writers import EpisodeData, write_dataset
else:
    __getattr__, __all__ = lazy_exports(__name__)
