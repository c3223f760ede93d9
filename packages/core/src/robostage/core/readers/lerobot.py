"""LeRobot datasets: v2.0 and v2.1 with a file for each episode, and v3.0 with many episodes to a file."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from robostage.core.episodes import ColumnSpec, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import file_stamp, read_json, read_json_lines
from robostage.core.fingerprints import bytes_fingerprint, file_fingerprint, fingerprint
from robostage.core.readers.episode_videos import EpisodeWithVideos
from robostage.core.readers.parquet import ParquetRows, parquet_rows, reading, to_numpy
from robostage.core.readers.parquet_images import decode_image, encoded_images
from robostage.core.video import iter_video, video_index

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_NUMBER_TYPES = ("float", "int", "uint", "bool")
_BOOKKEEPING = ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index")


def _picture_size(feature: Mapping[str, Any]) -> tuple[int, int]:
    shape = feature["shape"]
    return (shape[1], shape[2]) if shape[0] <= 4 < shape[-1] else (shape[0], shape[1])


class LeRobotSource(EpisodeSource):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.info = read_json(path / "meta" / "info.json")
        try:
            self._describe()
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise DatasetError(
                f"The metadata in {path / 'meta'} is incomplete or malformed ({type(error).__name__}: {error}).",
                "Download or export that folder again.",
            ) from error

    def _describe(self) -> None:
        self.version = self.info["codebase_version"]
        if self.version not in _VERSIONS:
            raise DatasetError(
                f"{self.path} is LeRobot {self.version}, and robostage reads {', '.join(_VERSIONS)}.",
                "Convert it to one of those.",
            )
        self.format = f"lerobot {self.version}"
        self.fps = float(self.info["fps"])
        features = self.info["features"]
        for feature in features.values():  # a camera whose type was edited to "Video" must not vanish
            feature["dtype"] = feature["dtype"].strip().lower()
        self.cameras = {
            name: _picture_size(feature) for name, feature in features.items() if feature["dtype"] in ("image", "video")
        }
        self.columns = {
            name: ColumnSpec(() if list(feature["shape"]) == [1] else tuple(feature["shape"]), feature["dtype"])
            for name, feature in features.items()
            if feature["dtype"].startswith(_NUMBER_TYPES)
        }
        listing = self._listing()
        self.entries = {int(entry["episode_index"]): entry | {"length": int(entry["length"])} for entry in listing}
        self.indices = sorted(self.entries)
        # An episode list longer than total_episodes is harmless. A shorter one has lost episodes.
        if len(self.entries) < max(len(listing), self.info.get("total_episodes", 0)):
            raise DatasetError(
                f"The episode list in {self.path / 'meta'} has {len(self.entries)} different episodes in "
                f"{len(listing)} entries, but info.json counts {self.info.get('total_episodes')}.",
                "Download that folder again, or correct the list and total_episodes.",
            )
        if self.indices:
            LeRobotEpisode(self, self.indices[0]).missing_files(self.cameras)  # raises now if a path template is broken

    def _listing(self) -> list[dict[str, Any]]:
        meta = self.path / "meta"
        if self.version != "v3.0":
            if not self.info.get("total_episodes") and not (meta / "episodes.jsonl").exists():
                return []
            return read_json_lines(meta / "episodes.jsonl")
        entries = []
        for file in sorted(meta.glob("episodes/*/[!.]*.parquet")):
            with reading(file):
                names = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
                entries += pq.read_table(file, columns=names, use_threads=False).to_pylist()
        return entries

    def _episode(self, index: int) -> "LeRobotEpisode":
        return LeRobotEpisode(self, index)


@lru_cache(maxsize=4096)
def _episode_numbers(file: ParquetRows) -> np.ndarray:
    return to_numpy(file.read("episode_index", range(len(file))), (), f"Column 'episode_index' of {file.path}")


@lru_cache(maxsize=256)
def _shared_video_fingerprint(path: Path, version: object) -> str:
    return file_fingerprint(path)


class LeRobotEpisode(EpisodeWithVideos):
    source: LeRobotSource

    def __init__(self, source: LeRobotSource, index: int) -> None:
        super().__init__(source, index)
        self._entry: dict[str, Any] = source.entries[index]
        self._shares_files = source.version == "v3.0"

    @property
    def length(self) -> int:
        return self._entry["length"]

    @property
    def task(self) -> str:
        tasks = self._entry.get("tasks") or [""]
        return tasks if isinstance(tasks, str) else str(tasks[0])

    @property
    def metadata(self) -> Mapping[str, Any]:
        return {key: value for key, value in self._entry.items() if key not in _BOOKKEEPING and "/" not in key}

    def data_file(self) -> Path:
        return self._file("data_path", "data")

    def video_file(self, camera: str) -> Path | None:
        if self.source.info["features"][camera]["dtype"] != "video":
            return None
        return self._file("video_path", f"videos/{camera}", video_key=camera)

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return [file for file in (self.data_file(), *map(self.video_file, cameras)) if file and not file.is_file()]

    def _file(self, template: str, prefix: str, **fields: Any) -> Path:
        info = self.source.info
        if self._shares_files:
            fields |= {key: self._entry[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        else:
            fields |= {"episode_index": self.index, "episode_chunk": self.index // info.get("chunks_size", 1000)}
        return self.source.path / info[template].format(**fields)

    @cached_property
    def _data(self) -> ParquetRows:
        return parquet_rows(self.data_file())

    @cached_property
    def rows(self) -> range:
        """Where this episode lies in its data file."""
        file = self._data
        rows = range(len(file))
        if self._shares_files and len(file):
            places = np.flatnonzero(_episode_numbers(file) == self.index)
            rows = range(places[0], places[-1] + 1) if len(places) else range(0)
        if len(rows) != self.length or not rows:
            raise DatasetError(
                f"{file.path} has {len(rows)} rows for episode {self.index}, and the metadata says {self.length}.",
                "Download or export the dataset again, or leave that episode out.",
            )
        return rows

    def _column(self, name: str) -> np.ndarray:
        file = self._data
        where = f"Column {name!r} of episode {self.index} in {file.path}"
        return to_numpy(file.read(name, self.rows), self.source.columns[name].shape, where)

    def _episode_video(self, camera: str) -> Path | None:
        return None if self._shares_files else self.video_file(camera)

    def _first_frame(self, camera: str, video: Path) -> int:
        """The frame at which this episode starts, in a video that several share."""
        index = video_index(video)
        seconds = index.timestamps * index.seconds_per_tick
        start, half_frame = self._entry[f"videos/{camera}/from_timestamp"], 0.5 / self.source.info["fps"]
        first, stop = np.searchsorted(seconds + half_frame, [start, self._entry[f"videos/{camera}/to_timestamp"]])
        if stop - first < self.length or abs(seconds[first] - start) > half_frame:
            raise DatasetError(
                f"The video {video} has {stop - first} frames from {start:g} s, but {self} has {self.length} steps.",
                "Download or export that video again.",
            )
        return int(first)

    def _encoded(self, camera: str, indices: Iterable[int]) -> Iterator[bytes | memoryview]:
        rows = (self.rows[index] for index in indices)
        return encoded_images(self._data, camera, rows, self.source.path)

    def _stored_frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        if video := self.video_file(camera):
            return iter_video(video, indices + self._first_frame(camera, video))
        return (
            decode_image(encoded, f"Frame {index} of camera {camera!r} in {self}")
            for index, encoded in zip(indices, self._encoded(camera, indices), strict=True)
        )

    def _stored_fingerprint(self, camera: str) -> str:
        if video := self.video_file(camera):
            first = self._first_frame(camera, video)
            return fingerprint([_shared_video_fingerprint(video, file_stamp(video)), first, self.length])
        return bytes_fingerprint(*self._encoded(camera, range(self.length)))
