"""The little that the checks keep of a camera's video, and the cache that spares them decoding it again."""

import contextlib
import io
import itertools
import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from robostage.core.cache import cache_folder, drop_unused
from robostage.core.episodes import Episode, EpisodeSource, evenly_spread
from robostage.core.files import path_stamp
from robostage.core.fingerprints import fingerprint
from robostage.core.pictures import decode_image

USUAL_RATE = 20.0  # for a dataset that does not record its own
KEYFRAMES = 8
_VERSION = 1
_SAMPLES_A_SECOND = 2
_MOST_SAMPLES = 64
_SIDE = 32


@dataclass(frozen=True, eq=False)
class CameraSamples:
    """Of N frames that are evenly spread over an episode. Levels are from 0 to 255."""

    frames: np.ndarray  # (N,) their numbers
    brightest: np.ndarray  # (N,)
    contrast: np.ndarray  # (N,) between a frame's brightest and darkest parts
    change: np.ndarray  # (N - 1,) of the part of the picture that changed most since the sample before
    look: np.ndarray  # (8, 8, 3) the usual picture
    keyframes: np.ndarray  # (KEYFRAMES, 32, 32, 3) from the first frame to the last, or none if sampled briefly

    @classmethod
    def of(cls, episode: Episode, camera: str, *, briefly: bool) -> Self:
        wanted = int(episode.length * _SAMPLES_A_SECOND / (episode.source.fps or USUAL_RATE)) + 2
        numbers = evenly_spread(episode.length, KEYFRAMES if briefly else min(max(wanted, KEYFRAMES), _MOST_SAMPLES))
        size = (_SIDE, _SIDE)
        small = np.stack(
            [cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in frames_of(episode, camera, numbers)]
        )
        # Averaging again leaves little of a codec's noise, which differs even between copies of one frame.
        coarse = _shrunk(small, 2)
        keyframes = small[np.linspace(0, len(small) - 1, 0 if briefly else KEYFRAMES).round().astype(int)]
        return cls(
            np.array(numbers),
            coarse.max(axis=(1, 2, 3)),
            np.ptp(coarse, axis=(1, 2)).max(axis=1),
            np.abs(np.diff(coarse, axis=0)).max(axis=(1, 2, 3)),
            _shrunk(small, 4).mean(axis=0).astype(np.uint8),
            keyframes,
        )

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        for field in fields(self):
            np.save(buffer, getattr(self, field.name))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        buffer = io.BytesIO(stored)
        return cls(*(np.load(buffer, allow_pickle=False) for _ in fields(cls)))


def frames_of(episode: Episode, camera: str, numbers: list[int]) -> Iterator[np.ndarray]:
    """`iter_frames`, but a dataset that is read record by record is decoded without loading TensorFlow."""
    if episode.source.random_access or (stored := episode.encoded_frames(camera)) is None:
        return episode.iter_frames(camera, numbers)
    chosen = itertools.compress(stored, np.isin(np.arange(numbers[-1] + 1), numbers))
    return (decode_image(picture, f"A frame of camera {camera!r} of {episode}") for picture in chosen)


def _shrunk(pictures: np.ndarray, by: int) -> np.ndarray:
    return pictures.reshape(len(pictures), _SIDE // by, by, _SIDE // by, by, 3).mean(axis=(2, 4), dtype=np.float32)


class SampleCache:
    """One dataset's samples, each saved as soon as it is made. Threads may share it.

    A cache that cannot be read or written costs only time.
    """

    def __init__(self, source: EpisodeSource, *, briefly: bool) -> None:
        self._source, self._briefly, self._lock = source, briefly, threading.Lock()
        file = cache_folder("checks") / f"{fingerprint([_VERSION, source.path, briefly])}.sqlite"
        self._database: sqlite3.Connection | None = None
        with contextlib.suppress(OSError, sqlite3.Error):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            drop_unused(file.parent, pattern="*.sqlite")
            self._database = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS samples (name TEXT PRIMARY KEY, content TEXT, value BLOB)"
            )

    def close(self) -> None:
        with self._lock:
            if self._database is not None:
                self._database.close()
                self._database = None

    @cached_property
    def stamp(self) -> str:
        """Changes whenever any of the dataset's files does."""
        return self._source.stamp() or path_stamp(self._source.path)

    def samples(self, episode: Episode, camera: str) -> CameraSamples:
        name = f"{episode.index} {camera}"
        content = f"{episode.length} {episode.probe_camera(camera) or self.stamp}"
        if (stored := self.get(name, content)) is not None:
            with contextlib.suppress(ValueError, EOFError):
                return CameraSamples.from_bytes(stored)
        samples = CameraSamples.of(episode, camera, briefly=self._briefly)
        self.put(name, content, samples.to_bytes())
        return samples

    def get(self, name: str, content: str) -> bytes | None:
        rows = self._run("SELECT value FROM samples WHERE name = ? AND content = ?", name, content)
        return rows[0][0] if rows else None

    def put(self, name: str, content: str, value: bytes) -> None:
        self._run("REPLACE INTO samples VALUES (?, ?, ?)", name, content, value)

    def _run(self, statement: str, *values: object) -> list[tuple[bytes]]:
        with self._lock, contextlib.suppress(sqlite3.Error):
            if self._database is not None:
                return self._database.execute(statement, values).fetchall()
        return []
