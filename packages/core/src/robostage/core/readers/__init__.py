"""Finding the reader for a path. A reader's libraries are imported only when it is chosen."""

import pkgutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from robostage.core import limits
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, abridge, import_extra
from robostage.core.files import refuse_lfs_pointer
from robostage.core.hub import local_dataset
from robostage.core.outputs import is_output
from robostage.core.read_errors import read_error
from robostage.core.readers.rlds import RldsSource, find_rlds
from robostage.core.readers.video import VideoSource, find_videos


@dataclass(frozen=True)
class Reader:
    """How to recognise a format, and the `EpisodeSource` that reads it."""

    source: str  # "module:Class" in this package; the module's name is also the extra that installs `library`
    library: str
    description: str
    markers: tuple[str, ...] = ()  # globs, of which a dataset's folder matches one
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None  # the first bytes of a dataset that is one file

    def recognises(self, path: Path) -> bool:
        return path.name.lower().endswith(self.suffixes) or any(any(path.glob(marker)) for marker in self.markers)

    def open(self, path: Path) -> EpisodeSource:
        import_extra(self.library, f"core[{self.source.partition(':')[0]}]", f"Reading {path}")
        return pkgutil.resolve_name(f"{__name__}.{self.source}")(path)


_HDF5 = Reader("hdf5:Hdf5Source", "h5py", "a robomimic, LIBERO or ALOHA HDF5 file", (), (".hdf5", ".h5"), b"\x89HDF")
# RLDS is not listed, since `find_rlds` has to search version folders for it.
READERS = [
    Reader("lerobot:LeRobotSource", "pyarrow", "a LeRobot folder (with meta/info.json)", ("meta/info.json",)),
    _HDF5,
    Reader("zarr:ZarrSource", "zarr", "a zarr folder or zip", (".zgroup", "zarr.json"), (".zarr", ".zarr.zip"), b"PK"),
]


def open_dataset(path: str | Path, episodes: Iterable[int] | None = None) -> EpisodeSource:
    """Open a dataset of any format, by its path or Hub name. `episodes` keeps only those numbers, in that order."""
    source = _open(local_dataset(path))
    if not len(source):
        raise DatasetError(f"{source.path} is empty: it has no episodes.", "Give a dataset with at least one.")
    limits.require_within(limits.EPISODES, len(source), "episodes", source.path)
    for name, size in source.cameras.items():
        limits.require_frame_size(size, f"Camera {name!r} of {source.path}")
    source.all_indices = source.indices
    if episodes is not None:
        source.indices = selection(source, [int(index) for index in episodes])
    return source


def selection(source: EpisodeSource, wanted: list[int]) -> list[int]:
    known = set(source.indices)
    have = f"It has {len(known)}, numbered {min(known)} to {max(known)}."
    if not wanted:
        raise SettingsError(f"No episodes of {source.path} were selected.", have)
    for index, count in Counter(wanted).items():
        if index not in known:
            raise SettingsError(f"{source.path} has no episode {index}.", have)
        if count > 1:
            raise SettingsError(f"Episode {index} of {source.path} was selected {count} times.", "Name it once.")
    return wanted


def _open(path: Path) -> EpisodeSource:
    if path.is_symlink() and not path.exists():
        raise read_error(path, FileNotFoundError())
    if not path.exists():
        raise DatasetError(f"There is no dataset at {path}: that path does not exist.", "Check its spelling.")
    start = b""
    if path.is_file():
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            start = file.read(16)
    by_magic = [reader for reader in READERS if reader.magic and start.startswith(reader.magic)]
    if readers := by_magic or [reader for reader in READERS if reader.recognises(path)]:
        return readers[0].open(path)
    if path.is_file() and find_videos(path):
        return VideoSource(path)
    if path.is_file():
        is_part = ".tfrecord" in path.name or path.suffix == ".parquet"
        raise DatasetError(f"{path} is not a dataset.", "Give the folder that holds it." if is_part else _formats())
    if any(path.glob("meta/*.json*")) or any(path.glob("data/chunk-*")):
        raise DatasetError(
            f"{path} is an unfinished LeRobot dataset: it has no meta/info.json.",
            "Run the download, recording or labelling that made it again.",
        )
    return _open_contents(path)


def _open_contents(folder: Path) -> EpisodeSource:
    """The one dataset inside `folder`. Several HDF5 files count as one, as in a LIBERO suite."""
    children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    rlds = list(find_rlds(folder).values())
    others = [child for child in children if any(reader.recognises(child) for reader in READERS)]
    if others and not rlds and all(not child.is_dir() and _HDF5.recognises(child) for child in others):
        return _HDF5.open(folder)
    if all(map(is_output, found := rlds + others)) and find_videos(folder):
        return VideoSource(folder)
    if len(found) > 1:
        raise DatasetError(f"{folder} holds {len(found)} datasets:{abridge(found)}", "Give the path of one.")
    if not found:
        raise DatasetError(f"{folder} is {'not a dataset' if children else 'empty'}.", _formats())
    return RldsSource(rlds[0]) if rlds else _open(others[0])


def _formats() -> str:
    listed = ", ".join(reader.description for reader in READERS)
    return f"robostage reads {listed}, a folder of videos, or an RLDS folder (with *.tfrecord shards)."
