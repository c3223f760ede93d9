"""A dataset as it is once some of its episodes are trimmed."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource, Note
from robostage.core.fingerprints import fingerprint
from robostage.core.labels.settings import Selection


def selected(source: EpisodeSource, selection: Selection) -> EpisodeSource:
    """`source` itself, less the episodes that are left out, or a view of it if any is trimmed."""
    if left_out := set(selection.left_out):
        source.indices = [number for number in source.indices if number not in left_out]
    return trimmed(source, selection.kept_spans)


def trimmed(source: EpisodeSource, spans: Mapping[int, tuple[int, int]]) -> EpisodeSource:
    return TrimmedSource(source, spans) if spans else source


def untrimmed(source: EpisodeSource) -> EpisodeSource:
    return source.whole if isinstance(source, TrimmedSource) else source


def spans_of(source: EpisodeSource | None) -> Mapping[int, tuple[int, int]]:
    return source.spans if isinstance(source, TrimmedSource) else {}


class TrimmedSource(EpisodeSource):
    def __init__(self, whole: EpisodeSource, spans: Mapping[int, tuple[int, int]]) -> None:
        self.whole, self.spans = whole, spans
        self.format, self.path, self.indices, self.fps = whole.format, whole.path, whole.indices, whole.fps
        self.columns, self.cameras, self.names, self.joined = whole.columns, whole.cameras, whole.names, whole.joined
        self.random_access, self.info = whole.random_access, getattr(whole, "info", {})
        self.all_indices = whole.all_indices

    @property
    def notes(self) -> dict[str, list[Note]]:
        return self.whole.notes

    def join_columns(self, name: str, parts: Sequence[str]) -> None:
        self.whole.join_columns(name, parts)
        self.columns, self.names, self.joined = self.whole.columns, self.whole.names, self.whole.joined

    def expect_columns(self, names: Sequence[str]) -> None:
        self.whole.expect_columns(names)

    def stamp(self) -> str | None:
        return (stamp := self.whole.stamp()) and fingerprint([stamp, sorted(self.spans.items())])

    def _episode(self, index: int) -> Episode:
        whole = self.whole._episode(index)
        return TrimmedEpisode(self, whole, *self.spans[index]) if index in self.spans else whole


class TrimmedEpisode(Episode):
    def __init__(self, source: TrimmedSource, whole: Episode, start: int, end: int) -> None:
        super().__init__(source, whole.index, split=whole.split)
        self.whole, self.rows = whole, slice(start, end)

    @property
    def length(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def weight(self) -> int:
        return self.whole.weight

    @property
    def task(self) -> str:
        return self.whole.task

    def step_tasks(self, column: str = "task_index") -> list[str] | None:
        return (texts := self.whole.step_tasks(column)) and texts[self.rows]

    @property
    def metadata(self) -> Mapping[str, Any]:
        # A simulator's starting state is that of the first row, so a later start cannot be replayed.
        return {key: value for key, value in self.whole.metadata.items() if key != "start" or not self.rows.start}

    def probe_camera(self, camera: str) -> int:
        return zlib.crc32(str(self.rows).encode(), self.whole.probe_camera(camera))

    def encoded_frames(self, camera: str) -> Iterator[bytes | memoryview] | None:
        stored = self.whole.encoded_frames(camera)
        return None if stored is None else itertools.islice(stored, self.rows.start, self.rows.stop)

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return self.whole.missing_files(cameras)

    def _column(self, name: str) -> np.ndarray:
        return self.whole.column(name)[self.rows]

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        return self.whole.iter_frames(camera, indices + self.rows.start)

    def _camera_fingerprint(self, camera: str) -> str:
        return fingerprint([self.whole.camera_fingerprint(camera), self.rows.start, self.rows.stop])
