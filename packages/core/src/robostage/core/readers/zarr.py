"""Diffusion Policy replay buffers: zarr arrays joined along time, in a folder or a zip."""

import itertools
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from robostage.core.episodes import ColumnSpec, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import bytes_fingerprint
from robostage.core.progress import say
from robostage.core.readers.cache import BoundedCache
from robostage.core.readers.episode_videos import EpisodeWithVideos, sidecar_camera, sidecar_video
from robostage.core.readers.pixel_arrays import PixelLayout
from robostage.core.roles import find_column

_FRAME_BLOCKS = BoundedCache(512 << 20)
_ENDS = "meta/episode_ends"
_ARRAY_MARKERS = (".zarray", "zarr.json")


class _Store:
    """The open arrays of one zarr folder or zip. Each process needs its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.process = os.getpid()
        self.token = os.urandom(8)  # part of the frame cache's keys, so that reopening reads the file again
        self._arrays: dict[str, Any] = {}
        self._prefix = ""
        self._root: Path | zipfile.Path = path
        self._store: Any = path
        if path.is_file():
            with self.reading("its list of files"):
                archive = zipfile.ZipFile(path)
            # Zipping the folder itself, rather than its contents, puts everything under its name.
            prefixes = (name.split(_ENDS)[0] for name in archive.namelist() if _ENDS in name)
            self._prefix = min(prefixes, key=len, default="")
            self._root, self._store = zipfile.Path(archive, self._prefix), zarr.storage.ZipStore(path, mode="r")

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (DatasetError, PermissionError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            raise DatasetError(
                f"In {self.path}, {what} cannot be read ({type(error).__name__}: {error}).",
                "Copy the dataset again; if a codec is named, install the package that provides it.",
            ) from error

    def has(self, key: str) -> bool:
        return (self._root / key).is_file()

    def has_array(self, key: str) -> bool:
        return any(self.has(f"{key}/{marker}") for marker in _ARRAY_MARKERS)

    def data_names(self) -> list[str]:
        children = (self._root / "data").iterdir() if (self._root / "data").is_dir() else ()
        return sorted(child.name for child in children if self.has_array(f"data/{child.name}"))

    def array(self, key: str) -> Any:
        if key not in self._arrays:
            with self.reading(key):
                array = zarr.open_array(self._store, path=self._prefix + key, mode="r")
                codecs = (*array.filters, *array.compressors)
            if any("pickle" in repr(codec).lower() for codec in codecs):
                raise DatasetError(f"In {self.path}, {key} is pickled, which can run code.", "Store it as numbers.")
            self._arrays[key] = array
        return self._arrays[key]

    def absent_chunks(self, key: str, rows: range) -> list[str]:
        """The chunks behind `rows` that are not stored, which zarr would read as zeros."""
        array = self.array(key)
        first, *rest = array.shards or array.chunks
        grid = [range(math.ceil(size / chunk)) for size, chunk in zip(array.shape[1:], rest, strict=True)]
        places = itertools.product(range(rows.start // first, math.ceil(rows.stop / first)), *grid)
        return [name for place in places if not self.has(name := f"{key}/{array.metadata.encode_chunk_key(place)}")]

    def read(self, key: str, rows: range, *, must_be_stored: bool) -> np.ndarray:
        if must_be_stored and (absent := self.absent_chunks(key, rows)):
            raise DatasetError(
                f"{self.path} lacks the chunk {absent[0]}, which would read as zeros.",
                "Copy the dataset again. If those values really are zero, save it with write_empty_chunks=True.",
            )
        with self.reading(f"rows {rows.start} to {rows.stop} of {key}"):
            return self.array(key)[rows.start : rows.stop]


class ZarrSource(EpisodeSource):
    format = "zarr"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._store: _Store | None = None
        if not self.store.has_array(_ENDS):
            raise DatasetError(
                f"{path} has no {_ENDS}, so it is not a replay buffer.",
                "Give the zarr that holds data/ and meta/, and check that its hidden .zarray files were copied.",
            )
        ends = self.store.read(_ENDS, range(self.store.array(_ENDS).shape[0]), must_be_stored=True)
        self.starts = np.concatenate([[0], ends]).astype(np.int64)
        if np.any(np.diff(self.starts) <= 0):
            raise DatasetError(f"{_ENDS} in {path} does not increase.", "It must be the running total of the lengths.")
        self.indices = range(len(ends))
        self.layouts: dict[str, PixelLayout] = {}
        self.columns = self._describe()
        self.cameras = sidecar_camera(path) | {name: layout.size for name, layout in self.layouts.items()}
        # zarr does not store chunks of zeros. In rewards they are ordinary; in states and actions, they are lost files.
        usual = (find_column(self, "state"), find_column(self, "action"))
        self.never_zero = {name for name in usual if name and self._has_values(f"data/{name}")}

    def _describe(self) -> dict[str, ColumnSpec]:
        columns = {}
        for name in self.store.data_names():
            try:
                array = self.store.array(f"data/{name}")
            except DatasetError as error:
                say(f"Leaving out {name!r}. {error}")
                continue
            if not array.ndim or np.dtype(array.dtype).kind not in "buif":
                continue
            if array.shape[0] < self.starts[-1]:
                raise DatasetError(
                    f"data/{name} in {self.path} has {array.shape[0]} rows, but its episodes end at {self.starts[-1]}.",
                    "Export the dataset again.",
                )
            with self.store.reading(f"data/{name}"):
                layout = PixelLayout.of(array)
            if layout:
                self.layouts[name] = layout
            else:
                columns[name] = ColumnSpec(tuple(array.shape[1:]), np.dtype(array.dtype).name)
        return columns

    def _has_values(self, key: str) -> bool:
        return bool(self.store.read(key, range(self.starts[-1]), must_be_stored=False).any())

    @property
    def store(self) -> _Store:
        # A forked worker would otherwise share the parent's position in the zip.
        if self._store is None or self._store.process != os.getpid():
            self._store = _Store(self.path)
        return self._store

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_store": None}

    def _episode(self, index: int) -> "ZarrEpisode":
        return ZarrEpisode(self, index)


class ZarrEpisode(EpisodeWithVideos):
    source: ZarrSource

    @property
    def _rows(self) -> range:
        return range(self.source.starts[self.index], self.source.starts[self.index + 1])

    @property
    def length(self) -> int:
        return len(self._rows)

    def _column(self, name: str) -> np.ndarray:
        return self.source.store.read(f"data/{name}", self._rows, must_be_stored=name in self.source.never_zero)

    def _episode_video(self, camera: str) -> Path | None:
        return None if camera in self.source.layouts else sidecar_video(self.source.path, self.index)

    def _stored_frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        store = self.source.store
        span = store.array(f"data/{camera}").chunks[0]
        for row in indices + self._rows.start:
            block = range(row - row % span, min(row - row % span + span, self.source.starts[-1]))
            pixels = _FRAME_BLOCKS.get((store.token, camera, block), partial(self._read_block, camera, block))
            yield pixels[row % span].copy()

    def _read_block(self, camera: str, rows: range) -> np.ndarray:
        stored = self.source.store.read(f"data/{camera}", rows, must_be_stored=True)
        return self.source.layouts[camera].to_rgb(stored, f"data/{camera} in {self.source.path}")

    def _stored_fingerprint(self, camera: str) -> str:
        return bytes_fingerprint(self.frames(camera).data)
