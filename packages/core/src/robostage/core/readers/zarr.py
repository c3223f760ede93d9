"""Diffusion Policy replay buffers: zarr arrays joined along time, in a folder or a zip."""

import itertools
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from robostage.core import limits
from robostage.core.cache import BoundedCache
from robostage.core.episodes import ColumnSpec, EpisodeSource
from robostage.core.errors import DatasetError, RobostageError, import_extra
from robostage.core.fingerprints import stream_fingerprint
from robostage.core.progress import say
from robostage.core.read_errors import read_error
from robostage.core.readers.episode_videos import EpisodeWithVideos, sidecar_camera, sidecar_video
from robostage.core.readers.pixel_arrays import PixelLayout
from robostage.core.roles import find_column

_FRAME_BLOCKS = BoundedCache(512 << 20)
_COLUMN_BLOCKS = BoundedCache(128 << 20)
_ENDS = "meta/episode_ends"
_ARRAY_MARKERS = (".zarray", "zarr.json")


@cache
def _register_image_codecs() -> None:
    """UMI stores its pictures as JPEG XL, and Diffusion Policy as JPEG 2000."""
    for module in ("imagecodecs.numcodecs", "imagecodecs.zarr"):
        import_extra(module, "core[zarr]", "Reading compressed pictures in zarr").register_codecs(verbose=False)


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
        except RobostageError:
            raise
        except (PermissionError, FileNotFoundError, MemoryError) as error:
            raise read_error(getattr(error, "filename", None) or self.path, error) from error
        except Exception as error:  # each codec has errors of its own
            raise DatasetError(
                f"In {self.path}, {what} cannot be read ({type(error).__name__}: {error}).",
                "Copy the dataset again; if a codec is named, install the package that provides it.",
            ) from error

    def has(self, key: str) -> bool:
        return (self._root / key).is_file()

    def has_array(self, key: str) -> bool:
        return any(self.has(f"{key}/{marker}") for marker in _ARRAY_MARKERS)

    def names_in(self, key: str) -> Iterator[str]:
        return (child.name for child in ((self._root / key).iterdir() if (self._root / key).is_dir() else ()))

    def array(self, key: str) -> Any:
        if key not in self._arrays:
            with self.reading(key):
                markers = [self._root / key / marker for marker in _ARRAY_MARKERS]
                if any(b"imagecodecs_" in marker.read_bytes() for marker in markers if marker.is_file()):
                    _register_image_codecs()
                array = zarr.open_array(self._store, path=self._prefix + key, mode="r")
                codecs = (*array.filters, *array.compressors)
            if any("pickle" in repr(codec).lower() for codec in codecs):
                raise DatasetError(f"In {self.path}, {key} is pickled, which can run code.", "Store it as numbers.")
            limits.require_within(limits.NUMBERS, math.prod(array.chunks), "numbers a chunk", f"{key} in {self.path}")
            self._arrays[key] = array
        return self._arrays[key]

    def require_chunks(self, key: str, rows: range) -> None:
        array = self.array(key)
        first, *rest = array.shards or array.chunks
        grid = [range(math.ceil(size / chunk)) for size, chunk in zip(array.shape[1:], rest, strict=True)]
        places = itertools.product(range(rows.start // first, math.ceil(rows.stop / first)), *grid)
        names = (f"{key}/{array.metadata.encode_chunk_key(place)}" for place in places)
        if absent := next((name for name in names if not self.has(name)), None):
            raise DatasetError(
                f"{self.path} lacks the chunk {absent}, which would read as zeros.",
                "Copy the dataset again. If those values really are zero, save it with write_empty_chunks=True.",
            )

    def blocks(self, key: str, rows: range) -> Iterator[range]:
        """The rows of each chunk that `rows` touches."""
        array = self.array(key)
        span, total = array.chunks[0], array.shape[0]
        return (range(start, min(start + span, total)) for start in range(rows.start // span * span, rows.stop, span))

    def read(self, key: str, rows: range, *, must_be_stored: bool) -> np.ndarray:
        if must_be_stored:
            self.require_chunks(key, rows)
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
        count = math.prod(self.store.array(_ENDS).shape)
        limits.require_within(limits.EPISODES, count, "episodes", path)
        ends = self.store.read(_ENDS, range(count), must_be_stored=True).ravel()
        self.starts = np.concatenate([[0], ends]).astype(np.int64)
        if np.any(np.diff(self.starts) <= 0):
            raise DatasetError(f"{_ENDS} in {path} does not increase.", "It must be the running total of the lengths.")
        limits.require_within(limits.STEPS, int(np.diff(self.starts).max(initial=0)), "steps in an episode", path)
        self.indices = range(len(ends))
        self.layouts: dict[str, PixelLayout] = {}
        self.columns = self._describe()
        self.cameras = sidecar_camera(path) | {name: layout.size for name, layout in self.layouts.items()}
        # zarr does not store chunks of zeros. In rewards they are ordinary; in states and actions, they are lost files.
        usual = (find_column(self, "state"), find_column(self, "action"))
        self.never_zero = {name for name in usual if name and self._has_values(f"data/{name}")}

    def _describe(self) -> dict[str, ColumnSpec]:
        columns = {}
        for name in sorted(name for name in self.store.names_in("data") if self.store.has_array(f"data/{name}")):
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
                layout = PixelLayout.of(array, f"data/{name} in {self.path}")
            if layout:
                self.layouts[name] = layout
            else:
                columns[name] = ColumnSpec(tuple(array.shape[1:]), np.dtype(array.dtype).name)
        return columns

    def _has_values(self, key: str) -> bool:
        """Whether any chunk is stored. An array of nothing but zeros has none."""
        return any(name not in _ARRAY_MARKERS and not name.startswith(".") for name in self.store.names_in(key))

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
        store, key, rows = self.source.store, f"data/{name}", self._rows
        read = partial(store.read, key, must_be_stored=name in self.source.never_zero)
        if store.array(key).chunks[0] <= len(rows):
            return read(rows)
        # A chunk usually holds thousands of episodes, and would be unpacked again for each.
        pieces = []
        for block in store.blocks(key, rows):
            values = _COLUMN_BLOCKS.get((store.token, key, block), partial(read, block))
            pieces.append(values[max(rows.start - block.start, 0) : rows.stop - block.start])
        return np.concatenate(pieces)

    def _episode_video(self, camera: str) -> Path | None:
        return None if camera in self.source.layouts else sidecar_video(self.source.path, self.index)

    def _stored_frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        store = self.source.store
        span = store.array(f"data/{camera}").chunks[0]
        for start, rows in itertools.groupby((indices + self._rows.start).tolist(), lambda row: row - row % span):
            block = range(start, min(start + span, self.source.starts[-1]))
            read = partial(self._read_block, camera, block)
            # Keeping a chunk pays when its other frames come later: by random access, or with the next episode.
            is_used_up = len(indices) > 1 and self._rows.start <= block.start and block.stop <= self._rows.stop
            pixels = read() if is_used_up or span == 1 else _FRAME_BLOCKS.get((store.token, camera, block), read)
            yield from (pixels[row - start].copy() for row in rows)

    def _probe_stored(self, camera: str) -> int:
        self.source.store.require_chunks(f"data/{camera}", self._rows)
        return 0

    def _read_block(self, camera: str, rows: range) -> np.ndarray:
        stored = self.source.store.read(f"data/{camera}", rows, must_be_stored=True)
        return self.source.layouts[camera].to_rgb(stored, f"data/{camera} in {self.source.path}")

    def _stored_fingerprint(self, camera: str) -> str:
        return stream_fingerprint(self.iter_frames(camera))
