"""Finding the right reader for a path. Each reader's libraries are imported only when it is chosen."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, abridge, import_extra
from robostage.core.files import refuse_lfs_pointer

_HDF5_SUFFIXES = (".hdf5", ".h5")
_ZARR_MARKERS = (".zgroup", "zarr.json")
_FORMATS = (
    "robostage reads a LeRobot folder (with meta/info.json), an RLDS folder (with *.tfrecord shards), "
    "a robomimic or LIBERO HDF5 file, or a Diffusion Policy zarr folder or zip."
)


def open_dataset(path: str | Path, episodes: Iterable[int] | None = None) -> EpisodeSource:
    """Open the dataset at `path`, whatever its format. `episodes` keeps only those numbers, in that order."""
    source = _open(Path(path).expanduser().absolute())
    if not len(source):
        raise DatasetError(f"{source.path} is empty: it has no episodes.", "Give a dataset with at least one.")
    if episodes is not None:
        source.indices = _selection(source, [int(index) for index in episodes])
    return source


def _selection(source: EpisodeSource, wanted: list[int]) -> list[int]:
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
    if not path.exists():
        raise DatasetError(f"There is no dataset at {path}: that path does not exist.", "Check its spelling.")
    if path.is_file():
        return _open_file(path)
    if (path / "meta" / "info.json").is_file():
        import_extra("pyarrow", "core[lerobot]", f"Reading {path}")
        from robostage.core.readers.lerobot import LeRobotSource

        return LeRobotSource(path)
    if _is_zarr(path):
        return _open_zarr(path)
    if any(path.glob("meta/*.json*")) or any(path.glob("data/chunk-*")):
        raise DatasetError(
            f"{path} is an unfinished LeRobot dataset: it has no meta/info.json.",
            "Run the download, recording or labelling that made it again.",
        )
    return _open_contents(path)


def _open_file(path: Path) -> EpisodeSource:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"\x89HDF") or path.suffix.lower() in _HDF5_SUFFIXES:
        return _open_hdf5(path, [path])
    if start.startswith(b"PK") or path.suffix.lower() == ".zip":
        return _open_zarr(path)
    hint = "Give the folder that holds it." if ".tfrecord" in path.name or path.suffix == ".parquet" else _FORMATS
    raise DatasetError(f"{path} is not a dataset.", hint)


def _open_contents(folder: Path) -> EpisodeSource:
    """A folder that is no dataset by its own markers may hold one: RLDS shards, HDF5 files, or a single other."""
    from robostage.core.readers.rlds import RldsSource, find_rlds

    children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    if not children:
        raise DatasetError(f"{folder} is empty.", _FORMATS)
    suites = list(find_rlds(folder).values())
    hdf5_files = [child for child in children if child.suffix.lower() in _HDF5_SUFFIXES and child.is_file()]
    others = [child for child in children if _is_zarr(child) or (child / "meta" / "info.json").is_file()]
    if hdf5_files and not suites and not others:
        return _open_hdf5(folder, hdf5_files)
    found = [*suites, *others, *hdf5_files]
    if len(found) > 1:
        raise DatasetError(f"{folder} holds {len(found)} datasets:{abridge(found)}", "Give the path of one.")
    if not found:
        raise DatasetError(f"{folder} is not a dataset.", _FORMATS)
    return RldsSource(suites[0]) if suites else _open(others[0])


def _is_zarr(path: Path) -> bool:
    return path.name.endswith((".zarr", ".zarr.zip")) or any((path / marker).is_file() for marker in _ZARR_MARKERS)


def _open_hdf5(path: Path, files: list[Path]) -> EpisodeSource:
    import_extra("h5py", "core[hdf5]", f"Reading {path}")
    from robostage.core.readers.hdf5 import Hdf5Source

    return Hdf5Source(path, files)


def _open_zarr(path: Path) -> EpisodeSource:
    import_extra("zarr", "core[zarr]", f"Reading {path}")
    from robostage.core.readers.replay_buffer import ZarrSource

    return ZarrSource(path)
