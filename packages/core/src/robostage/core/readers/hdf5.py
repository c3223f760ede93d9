"""HDF5 demonstrations: robomimic's, LIBERO's, and rollouts with one flat observation."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from robostage.core.episodes import ColumnSpec, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import refuse_lfs_pointer
from robostage.core.fingerprints import bytes_fingerprint
from robostage.core.readers.episode_videos import EpisodeWithVideos, sidecar_camera, sidecar_video
from robostage.core.readers.pixel_arrays import PixelLayout

_FILE_NAME = re.compile(r"[^.].*\.(hdf5|h5)", re.IGNORECASE)
_GROUP_NAME = re.compile(r"(?:demo|episode)_(\d+)")
_JOINED_COLUMNS = {
    "obs": ("object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos"),  # robomimic's default
    "state": ("ee_states", "gripper_states"),  # LIBERO's 8-D state
}
# LIBERO stores these upside down. Its RLDS and LeRobot copies, and its evaluation, rotate them by 180 degrees.
_UPSIDE_DOWN_CAMERAS = ("agentview_rgb", "eye_in_hand_rgb")


@dataclass(frozen=True)
class _Entry:
    file: Path
    group: str
    number: int
    length: int
    task: str


@contextmanager
def _reading(path: Path) -> Iterator[h5py.File]:
    try:
        # Without locking, which read-only and network mounts refuse.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except PermissionError:
        raise
    except OSError as error:
        refuse_lfs_pointer(path)
        raise DatasetError(f"{path} is truncated, damaged or not HDF5: {error}.", "Download it again.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _json_attribute(group: h5py.Group, name: str) -> dict[str, Any]:
    try:
        value = json.loads(_plain(group.attrs.get(name, "{}")))
    except (TypeError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _list_episodes(path: Path) -> list[_Entry]:
    entries = []
    with _reading(path) as file:
        data = file.get("data")
        if not isinstance(data, h5py.Group):
            raise DatasetError(f"{path} has no group called data.", "Episodes belong in data/demo_<i>.")
        # Some LIBERO files hold the instruction in quotes, or as a list of its pieces.
        shared_task = "".join(_json_attribute(data, "problem_info").get("language_instruction", "")).strip('"')
        for name, group in data.items():
            if match := _GROUP_NAME.fullmatch(name):
                if "actions" not in group:
                    raise DatasetError(f"data/{name} in {path} has no actions.", "Remove it, or export it again.")
                task = _json_attribute(group, "ep_meta").get("lang") or shared_task
                # The length is that of the actions, since the num_samples attribute is wrong in some rollout files.
                entries.append(_Entry(path, f"data/{name}", int(match[1]), len(group["actions"]), task))
    return sorted(entries, key=lambda entry: entry.number)


class Hdf5Source(EpisodeSource):
    """One file, or a folder's files in the order of their names: a LIBERO suite has a file for each task."""

    format = "hdf5"

    def __init__(self, path: Path) -> None:
        self.path = path
        files = [path] if path.is_file() else sorted(file for file in path.iterdir() if _FILE_NAME.fullmatch(file.name))
        entries = [entry for file in files for entry in _list_episodes(file)]
        numbers = [entry.number for entry in entries]
        keeps_numbers = len(files) == 1 and len(set(numbers)) == len(numbers)
        self.entries = dict(zip(numbers if keeps_numbers else range(len(entries)), entries, strict=True))
        self.indices = list(self.entries)
        self.parts: dict[str, tuple[str, ...]] = {}  # for each column or camera, the HDF5 datasets that make it up
        self.layouts: dict[str, PixelLayout] = {}
        self.columns = {}
        if entries:
            with _reading(entries[0].file) as file:
                self.columns = self._describe(file[entries[0].group])
                self.fps = _json_attribute(file["data"], "env_args").get("env_kwargs", {}).get("control_freq")
        sidecar = sidecar_camera(files[0]) if keeps_numbers else {}
        self.cameras = sidecar | {name: layout.size for name, layout in self.layouts.items()}

    def _describe(self, group: h5py.Group) -> dict[str, ColumnSpec]:
        keys = list(group)
        if isinstance(group.get("obs"), h5py.Group):
            keys += [f"obs/{name}" for name in group["obs"]]
        columns = {}
        for key in keys:
            array = group[key]
            if not (isinstance(array, h5py.Dataset) and array.ndim and array.dtype.kind in "buif"):
                continue
            name = key if key.removeprefix("obs/") in self.parts else key.removeprefix("obs/")
            self.parts[name] = (key,)
            if layout := PixelLayout.of(array):
                self.layouts[name] = layout
            else:
                columns[name] = ColumnSpec(array.shape[1:], array.dtype.name)
        for name, parts in _JOINED_COLUMNS.items():
            if name not in columns and all(part in columns for part in parts):
                self.parts[name] = tuple(self.parts[part][0] for part in parts)
                dtype = np.result_type(*(columns[part].dtype for part in parts))
                columns[name] = ColumnSpec((sum(columns[part].shape[0] for part in parts),), dtype.name)
        return columns

    def _episode(self, index: int) -> "Hdf5Episode":
        return Hdf5Episode(self, index)


class Hdf5Episode(EpisodeWithVideos):
    source: Hdf5Source

    def __init__(self, source: Hdf5Source, index: int) -> None:
        super().__init__(source, index)
        self._entry = source.entries[index]

    @property
    def length(self) -> int:
        return self._entry.length

    @property
    def task(self) -> str:
        return self._entry.task

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The attributes of the file's data group and of this episode's, with `ep_meta` unpacked."""
        with _reading(self._entry.file) as file:
            group = file[self._entry.group]
            attributes = {name: _plain(value) for name, value in (*file["data"].attrs.items(), *group.attrs.items())}
            return attributes | _json_attribute(group, "ep_meta")

    def _arrays(self, file: h5py.File, name: str) -> list[h5py.Dataset]:
        arrays = []
        for part in self.source.parts[name]:
            array = file.get(f"{self._entry.group}/{part}")
            if array is None or len(array) != self.length:
                raise DatasetError(
                    f"{self._entry.group}/{part} in {self._entry.file} has {0 if array is None else len(array)} rows "
                    f"for {self.length} actions.",
                    "Export that episode again, or leave it out.",
                )
            arrays.append(array)
        return arrays

    def _column(self, name: str) -> np.ndarray:
        with _reading(self._entry.file) as file:
            parts = [array[()] for array in self._arrays(file, name)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _episode_video(self, camera: str) -> Path | None:
        return None if camera in self.source.layouts else sidecar_video(self._entry.file, self._entry.number)

    def _stored_frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        step = -1 if camera in _UPSIDE_DOWN_CAMERAS else 1
        with _reading(self._entry.file) as file:
            (array,) = self._arrays(file, camera)
            # Compressed chunks often span many frames, and reading one frame unpacks them all.
            span = array.chunks[0] if array.chunks else 1
            for block in np.unique(indices // span):
                stored = array[block * span : (block + 1) * span][indices[indices // span == block] % span]
                pixels = self.source.layouts[camera].to_rgb(stored, f"Camera {camera!r} of {self}")
                yield from np.ascontiguousarray(pixels[:, ::step, ::step])

    def _stored_fingerprint(self, camera: str) -> str:
        with _reading(self._entry.file) as file:
            return bytes_fingerprint(self._arrays(file, camera)[0][()].tobytes())
