"""Writing episodes as a dataset that robostage, and the format's own tools, can read."""

from collections.abc import Iterable
from pathlib import Path

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.files import atomic_file, atomic_folder
from robostage.core.writers.episode_data import EpisodeData
from robostage.core.writers.hdf5 import write_hdf5
from robostage.core.writers.lerobot import LeRobotWriter
from robostage.core.writers.rlds import write_rlds

__all__ = ["EpisodeData", "LeRobotWriter", "write_dataset"]

_FORMATS = ("lerobot", "rlds", "hdf5")


def write_dataset(
    path: str | Path, episodes: Iterable[EpisodeData], format: str = "lerobot", *, fps: float = 20, video: bool = True
) -> None:
    """Write a new dataset, whole or not at all: a LeRobot v2.1 folder, an RLDS suite's folder, or an HDF5 file.

    LIBERO's LeRobot column names become the format's usual ones. Without `video`, LeRobot holds PNGs.
    """
    path = Path(path)
    if format not in _FORMATS:
        raise SettingsError(f"{format!r} is not a format that can be written.", choices_hint(format, _FORMATS))
    if format == "hdf5":
        if path.exists():
            raise SettingsError(f"{path} already exists.", "Name a new file, such as demos.hdf5.")
        with atomic_file(path) as partial:
            write_hdf5(partial, episodes, fps)
        return
    with atomic_folder(path) as partial:
        if format == "rlds":
            write_rlds(partial, path.resolve().name, episodes)
        else:
            writer = LeRobotWriter(partial, fps=fps, video=video)
            for episode in episodes:
                writer.append(episode)
            writer.finish()
