"""HDF5 demonstrations: robomimic's, LIBERO's, ALOHA's, and rollouts with one flat observation."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from robostage.core import limits
from robostage.core.episodes import ColumnSpec, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import stream_fingerprint
from robostage.core.pictures import decode_image, is_depth, picture_shape
from robostage.core.readers.episode_videos import EpisodeWithVideos, sidecar_camera, sidecar_video
from robostage.core.readers.hdf5_layouts import ROOT, json_attribute, list_episodes, member, plain, reading
from robostage.core.readers.pixel_arrays import PixelLayout

_FILE_NAME = re.compile(r"[^.].*\.(hdf5|h5)", re.IGNORECASE)
_JOINED_COLUMNS = {
    "obs": ("object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos"),  # robomimic's default
    "state": ("ee_states", "gripper_states"),  # LIBERO's 8-D state
}
_OBSERVATION_GROUPS = ("obs", "observations", "observations/images")
# LIBERO stores these upside down. Its RLDS and LeRobot copies, and its evaluation, rotate them by 180 degrees.
_UPSIDE_DOWN_CAMERAS = ("agentview_rgb", "eye_in_hand_rgb")
_BLOCK_BYTES = 4 << 20


def _in_number_order(file: Path) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", file.name))]


def _blocks(array: h5py.Dataset) -> Iterator[np.ndarray]:
    """The array's rows, a few whole chunks at a time."""
    chunk_rows = array.chunks[0] if array.chunks else 1
    span = chunk_rows * max(1, _BLOCK_BYTES * len(array) // max(array.nbytes * chunk_rows, 1))
    return (array[start : start + span] for start in range(0, len(array), span))


def _encoded_size(array: h5py.Dataset) -> tuple[int, int] | None:
    """The size of the pictures, if each row is a JPEG or PNG: padded to one length, or a string of bytes."""
    is_padded = array.ndim == 2 and array.dtype == np.uint8 and array.shape[1] <= limits.NUMBERS
    if not len(array) or not (is_padded or (array.ndim == 1 and array.dtype.kind in "SOV")):
        return None
    shape = picture_shape(_row_bytes(array[0]))
    return shape and shape[:2]


def _row_bytes(row: Any) -> bytes:
    return row.tobytes() if isinstance(row, np.ndarray | np.void) else row if isinstance(row, bytes) else b""


class Hdf5Source(EpisodeSource):
    """One file, or a folder's files in the order of their names: a LIBERO suite has a file for each task."""

    format = "hdf5"

    def __init__(self, path: Path) -> None:
        self.path = path
        files = [path] if path.is_file() else sorted(file for file in path.iterdir() if _FILE_NAME.fullmatch(file.name))
        entries = [entry for file in files for entry in list_episodes(file)]
        self.is_aloha = bool(entries) and entries[0].group == ROOT
        if other := next((entry for entry in entries if (entry.group == ROOT) != self.is_aloha), None):
            raise DatasetError(f"{entries[0].file} and {other.file} have different layouts.", "Keep them apart.")
        if self.is_aloha:
            entries.sort(key=lambda entry: _in_number_order(entry.file))
        numbers = [entry.number for entry in entries if entry.number is not None]
        keeps_numbers = (len(files) == 1 or self.is_aloha) and len(set(numbers)) == len(entries)
        self.entries = dict(zip(numbers if keeps_numbers else range(len(entries)), entries, strict=True))
        self.indices = list(self.entries)
        self.parts: dict[str, tuple[str, ...]] = {}  # for each column or camera, the HDF5 datasets that make it up
        self.layouts: dict[str, PixelLayout] = {}
        self.encoded: dict[str, tuple[int, int]] = {}
        self.columns = {}
        if entries:
            with reading(entries[0].file) as file:
                self.columns = self._describe(file[entries[0].group], entries[0].file)
                settings = {} if self.is_aloha else json_attribute(file["data"], "env_args").get("env_kwargs") or {}
                self.fps = settings.get("control_freq")
        sidecar = sidecar_camera(files[0]) if keeps_numbers else {}
        self.cameras = sidecar | {name: layout.size for name, layout in self.layouts.items()} | self.encoded

    def _describe(self, group: h5py.Group, path: Path) -> dict[str, ColumnSpec]:
        keys = [name for name in group if name != "compress_len"]  # ALOHA's JPEG lengths, a row for each camera
        for parent in _OBSERVATION_GROUPS:
            if isinstance(observations := member(group, parent, path), h5py.Group):
                keys += [f"{parent}/{name}" for name in observations]
        columns = {}
        for key in keys:
            array = member(group, key, path)
            if not (isinstance(array, h5py.Dataset) and array.ndim):
                continue
            name = key if key.rpartition("/")[2] in self.parts else key.rpartition("/")[2]
            if array.chunks:
                limits.require_within(limits.NUMBERS, int(np.prod(array.chunks)), "numbers a chunk", f"{key} in {path}")
            if size := _encoded_size(array):
                if is_depth(name):
                    continue
                self.encoded[name] = size
            elif array.dtype.kind not in "buif":
                continue
            elif layout := PixelLayout.of(array, f"{key} in {path}"):
                self.layouts[name] = layout
            else:
                columns[name] = ColumnSpec(array.shape[1:], array.dtype.name)
            self.parts[name] = (key,)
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
        self._entry = source.entries[index]
        super().__init__(source, index, split=self._entry.split)

    @property
    def length(self) -> int:
        return self._entry.length

    @property
    def task(self) -> str:
        return self._entry.task

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The attributes of the file's data group and of this episode's, with `ep_meta` unpacked."""
        with reading(self._entry.file) as file:
            group = file[self._entry.group]
            shared = {} if self.source.is_aloha else file["data"].attrs
            attributes = {name: plain(value) for name, value in (*shared.items(), *group.attrs.items())}
            return attributes | json_attribute(group, "ep_meta")

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return ([] if self._entry.file.is_file() else [self._entry.file]) + super().missing_files(cameras)

    def _arrays(self, file: h5py.File, name: str) -> list[h5py.Dataset]:
        arrays = []
        for part in self.source.parts[name]:
            key = f"{self._entry.group}/{part}".lstrip("/")
            array = member(file, key, self._entry.file)
            rows = len(array) if isinstance(array, h5py.Dataset) and array.ndim else 0
            if array is None or rows != self.length:
                raise DatasetError(
                    f"{key} in {self._entry.file} has {rows} rows for {self.length} actions.",
                    "Export that episode again, or leave it out.",
                )
            limits.require_within(limits.NUMBERS, array.size // max(rows, 1), "numbers a step", f"{key} in {self}")
            arrays.append(array)
        return arrays

    def _column(self, name: str) -> np.ndarray:
        with reading(self._entry.file) as file:
            arrays = self._arrays(file, name)
            if (width := sum(array.size for array in arrays)) != self.length * self.source.width(name):
                raise DatasetError(
                    f"{name} of {self._entry.group} in {self._entry.file} has {width // self.length} numbers a step, "
                    f"and the first episode's has {self.source.width(name)}.",
                    "Export that episode again, or leave it out.",
                )
            parts = [array[()] for array in arrays]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _episode_video(self, camera: str) -> Path | None:
        return None if camera in self.source.parts else sidecar_video(self._entry.file, self.index)

    def _stored_frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        step, where = -1 if camera in _UPSIDE_DOWN_CAMERAS else 1, f"{camera!r} of episode {self.index}"
        with reading(self._entry.file) as file:
            (array,) = self._arrays(file, camera)
            if camera in self.source.encoded:
                # ALOHA hands RGB to OpenCV, which takes it for BGR, so its JPEGs have red and blue exchanged.
                channels = -1 if self.source.is_aloha else 1
                for row in indices.tolist():
                    pixels = decode_image(_row_bytes(array[row]), f"Frame {row} of {where}, in {self._entry.file},")
                    yield np.ascontiguousarray(pixels[::step, ::step, ::channels])
                return
            # Compressed chunks often span many frames, and reading one frame unpacks them all.
            span = array.chunks[0] if array.chunks else 1
            for block in np.unique(indices // span):
                stored = array[block * span : (block + 1) * span][indices[indices // span == block] % span]
                pixels = self.source.layouts[camera].to_rgb(stored, f"Camera {where} in {self._entry.file}")
                yield from np.ascontiguousarray(pixels[:, ::step, ::step])

    def _probe_stored(self, camera: str) -> int:
        with reading(self._entry.file) as file:
            (array,) = self._arrays(file, camera)
            if not self.length:
                return 0
            # Unpacking a chunk of many frames would be much of a full decode.
            is_cheap = not array.compression or array.chunks[0] == 1
            return zlib.crc32(_row_bytes(array[self.length - 1])) if is_cheap else 0

    def _stored_fingerprint(self, camera: str) -> str:
        with reading(self._entry.file) as file:
            (array,) = self._arrays(file, camera)
            return stream_fingerprint(map(_row_bytes, array) if array.dtype.kind in "OV" else _blocks(array))
