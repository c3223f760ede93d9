"""LeRobot datasets: v2.0 and v2.1 with a file for each episode, and v3.0 with many episodes to a file.

Metadata goes stale when a dataset is edited, merged or converted. Where the data settles a contradiction, the data is
followed and a note says so. Where it does not, the error names the file, the key and the episode.
"""

import contextlib
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core import limits
from robostage.core.alignment import frames_for_rows
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import file_stamp, read_json, tree_stamp
from robostage.core.fingerprints import fingerprint, stream_fingerprint
from robostage.core.pictures import decode_image
from robostage.core.readers.episode_videos import video_fingerprint
from robostage.core.readers.lerobot_features import rate_of, settle_features, stored_features
from robostage.core.readers.lerobot_tables import EpisodeTable, read_tasks, whole_number
from robostage.core.readers.lerobot_videos import Placement, SharedVideos, refuse_anothers_video
from robostage.core.readers.parquet import ParquetRows, parquet_rows
from robostage.core.readers.parquet_images import encoded_images, require_pictures
from robostage.core.video import iter_video, probe_video, video_index

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_BOOKKEEPING = ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index")
# For a template that is null, by whether episodes share their files.
_USUAL_PATHS = {
    ("data_path", False): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    ("video_path", False): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ("data_path", True): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    ("video_path", True): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_EXPORT_AGAIN = "Download or export the dataset again, or leave that episode out."


class LeRobotSource(EpisodeSource):
    def __init__(self, path: Path) -> None:
        self.path, self.info_file = path, path / "meta" / "info.json"
        self.info = read_json(self.info_file)
        if not isinstance(self.info, dict) or not isinstance(self.info.get("features"), dict):
            raise self._malformed("features")
        self.version = self._version()
        self.format, self.shares_files = f"lerobot {self.version}", self.version == "v3.0"
        self._root, self._chunk_size = f"{path}/", whole_number(self.info.get("chunks_size")) or 1000
        self._templates = {key: self._template(key) for key in ("data_path", "video_path")}
        self.table = EpisodeTable(path / "meta", self.version)
        self.indices = sorted(self.table.rows)
        self.known_lengths: Mapping[int, int] = {}
        self.shared_videos: dict[str, SharedVideos] = {}
        self.expect_columns(())
        self._check_count()
        self._describe()

    def _malformed(self, key: str) -> DatasetError:
        value = self.info.get(key) if isinstance(self.info, dict) else None
        return DatasetError(
            f"{self.info_file} is malformed: {key!r} is {value!r:.80}.", "Correct it, or download it again."
        )

    def _version(self) -> str:
        declared = str(self.info.get("codebase_version") or "").strip().lower()
        if declared and f"v{declared.removeprefix('v')}" not in _VERSIONS:
            raise DatasetError(
                f"{self.path} is LeRobot {declared}, and robostage reads {', '.join(_VERSIONS)}.",
                "Convert it to one of those.",
            )
        version, meta = f"v{declared.removeprefix('v')}", self.path / "meta"
        has_lines, has_table = (meta / "episodes.jsonl").exists(), (meta / "episodes").is_dir()
        if not declared or (has_lines != has_table and has_table != (version == "v3.0")):
            version = "v3.0" if has_table else "v2.1"
            message = f"In {self.info_file}, 'codebase_version' is {declared or None}, but the files are {version}'s."
            self.note("version", message, True)
        return version

    def _template(self, key: str) -> str:
        template = self.info.get(key) or _USUAL_PATHS[key, self.shares_files]
        fields = dict.fromkeys(("episode_index", "episode_chunk", "chunk_index", "file_index"), 0)
        try:
            template.format(video_key="", **fields)
        except (AttributeError, LookupError, ValueError):
            raise self._malformed(key) from None
        return template

    def _check_count(self) -> None:
        """A list longer than total_episodes is harmless. A shorter one has lost episodes, or the total is stale."""
        total, listed = whole_number(self.info.get("total_episodes")) or 0, len(self.indices)
        if listed >= total:
            return
        counts = f"{self.table.path} lists {listed} different episodes, but 'total_episodes' in info.json is {total}"
        stored = len(self.episodes_by_file) if self.shares_files else len(self._data_files())
        if stored > listed or not listed:
            raise DatasetError(f"{counts}.", "Download that folder again, or correct the list and total_episodes.")
        self.note("count", f"{counts}. The data holds no others.", True)

    def _describe(self) -> None:
        declared = self.info["features"]
        present = (
            next((each for each in map(self._episode, order) if each.has_data()), None)
            for order in (self.indices, reversed(self.indices))
        )
        episodes = list(filter(None, present))
        evidence = [stored_features(each.listed_data_file, each.video_name, list(declared)) for each in episodes]
        features = settle_features(self.info_file, declared, evidence)
        self.columns, self.cameras, self.names = features.columns, features.cameras, features.names
        self.videos = features.videos
        for correction in features.corrections:
            self.note(correction, f"{correction} It is read as it is stored.", True)
        with contextlib.suppress(TypeError, ValueError):
            self.fps = fps if 0 < (fps := float(self.info.get("fps"))) < math.inf else None
        if self.fps is None and episodes:
            with contextlib.suppress(DatasetError):
                self.fps = rate_of(episodes[0].clock("timestamp"))
            if self.fps:
                message = f"In {self.info_file}, 'fps' is {self.info.get('fps')!r}. The timestamps give {self.fps:g}."
                self.note("fps", message, True)

    def file_name(self, template: str, episode: int, prefix: str, camera: str = "") -> str:
        """A file's path as text, since making a `Path` costs more than the rest of an episode's bookkeeping."""
        if self.shares_files:
            row, keys = self.table.rows[episode], (f"{prefix}/chunk_index", f"{prefix}/file_index")
            chunk, file = whole_number(self.table.column(keys[0])[row]), whole_number(self.table.column(keys[1])[row])
            if chunk is None or file is None:
                raise self.table.fault(episode, keys[0] if chunk is None else keys[1])
        else:
            chunk, file = episode // self._chunk_size, episode
        name = self._templates[template].format(
            episode_index=episode, episode_chunk=chunk, chunk_index=chunk, file_index=file, video_key=camera
        )
        return name if name.startswith("/") else self._root + name

    def _data_files(self) -> list[Path]:
        pattern = re.sub(r"(\{[^}]*\})+", "*", self._templates["data_path"])
        found = () if pattern.startswith("/") else self.path.glob(pattern)
        return sorted(file for file in found if not file.name.startswith("."))

    @cached_property
    def episodes_by_file(self) -> dict[int, list[tuple[str, range]]]:
        """Where each episode's rows really are. It reads every v3.0 data file, so only a stale table needs it."""
        found: dict[int, list[tuple[str, range]]] = {}
        for file in map(str, self._data_files()):
            with contextlib.suppress(DatasetError):  # a damaged file is reported with the episodes listed for it
                for episode, runs in parquet_rows(file).runs("episode_index").items():
                    found.setdefault(episode, []).extend((file, rows) for rows in runs)
        return found

    @cached_property
    def episodes_by_length(self) -> dict[int | None, list[int]]:
        found: dict[int | None, list[int]] = {}
        for episode, row in self.table.rows.items():
            found.setdefault(whole_number(self.table.column("length")[row]), []).append(episode)
        return found

    @cached_property
    def task_table(self) -> tuple[Path, dict[int, str]]:
        return read_tasks(self.path / "meta")

    def stamp(self) -> str | None:
        tops = {template.partition("/")[0] for template in self._templates.values()}
        if not all(re.fullmatch(r"[\w-]+", top) for top in tops):
            return None
        return tree_stamp(self.path / top for top in sorted({"meta", *tops}))

    def listed_steps(self) -> int:
        lengths, rows = self.table.column("length"), self.table.rows
        return sum(min(whole_number(lengths[rows[number]]) or 0, limits.STEPS) for number in self.indices)

    def expect_columns(self, names: Sequence[str]) -> None:
        parts = (part for name in names for part in self.joined.get(name, (name,)))
        self.read_together = (*parts, "task_index", *(() if self.shares_files else ("episode_index",)))

    def expect_lengths(self, lengths: Mapping[int, int]) -> None:
        self.known_lengths = lengths

    def _episode(self, index: int) -> "LeRobotEpisode":
        return LeRobotEpisode(self, index)


@lru_cache(maxsize=256)
def _shared_video_fingerprint(path: str, version: object) -> str:
    return video_fingerprint(path)


class LeRobotEpisode(Episode):
    source: LeRobotSource

    def _listed(self, key: str) -> Any:
        return self.source.table.column(key)[self.source.table.rows[self.index]]

    @cached_property
    def length(self) -> int:
        if (known := self.source.known_lengths.get(self.index)) is not None:
            return known
        try:
            return len(self.rows)
        except DatasetError:
            # Reading a column raises this again. The cameras, and a summary, can do without the data file.
            if (listed := whole_number(self._listed("length"))) is None:
                raise
            return listed

    @property
    def weight(self) -> int:
        listed = whole_number(self._listed("length"))
        return self.length if listed is None else listed

    @property
    def listed_task(self) -> str:
        tasks = self._listed("tasks") or [""]
        return tasks if isinstance(tasks, str) else str(tasks[0] or "") if isinstance(tasks, list) else ""

    @cached_property
    def task(self) -> str:
        """The first row's task, from the task table. The episode's own list of tasks is unordered and often stale."""
        source = self.source
        table, tasks = source.task_table
        if not self.has_data() or not self.rows or "task_index" not in self._data:
            return self.listed_task
        numbers = self._data.numbers("task_index", self.rows, source.read_together)
        if numbers is None:
            numbers = self._data.numbers("task_index", self.rows[:1], source.read_together)
        first = None if numbers is None else whole_number(numbers.item(0))
        if numbers is None or first not in tasks:
            problem = f"The first row of episode {self.index} in {self._data.path} has the 'task_index' {first}"
            problem += f", which {table} lacks." if tasks else f", and {table.parent} has no task table."
            if tasks and not self.listed_task:
                raise DatasetError(problem, "Add that task to the table, or leave the episode out.")
            source.note("task", f"{problem} Its task is taken from the list of episodes.", bool(tasks))
            return self.listed_task
        if numbers.item(-1) != first or numbers.item(len(numbers) // 2) != first:
            source.note("tasks", f"The task changes within {self}. Training takes that of its first row.")
        if (listed := self._listed("tasks")) and isinstance(listed, list | str) and tasks[first] not in listed:
            message = f"By {table}, the task of episode {self.index} is {tasks[first]!r}, and not {listed!r}"
            source.note("listed task", f"{message} as the list of episodes has it. The task table is followed.")
        return tasks[first]

    def step_tasks(self, column: str = "task_index") -> list[str] | None:
        table, tasks = self.source.task_table
        if column != "task_index" and not (table.parent / "modality.json").is_file():
            return None  # only GR00T's layout has further columns of tasks
        if not tasks or column not in self._data or (stored := self._data.numbers(column, self.rows)) is None:
            return None
        numbers, places = np.unique(stored, return_inverse=True)
        if column == "task_index" and len(numbers) == 1:
            return None
        if unknown := [number for number in numbers.tolist() if number not in tasks]:
            raise DatasetError(
                f"In {self}, {column!r} has {unknown[0]}, which {table} lacks.",
                "Add that task to the table, or leave the episode out.",
            )
        return [tasks[numbers.item(place)] for place in places.ravel()]

    @property
    def metadata(self) -> Mapping[str, Any]:
        entry = self.source.table.entry(self.source.table.rows[self.index])
        return {key: value for key, value in entry.items() if key not in _BOOKKEEPING and "/" not in key}

    @cached_property
    def listed_data_file(self) -> str:
        """Where the metadata puts the rows, or "" if it does not say."""
        try:
            return self.source.file_name("data_path", self.index, "data")
        except DatasetError:
            return ""

    def has_data(self) -> bool:
        if "_located" in self.__dict__ or os.path.isfile(self.listed_data_file):
            return True
        return self.source.shares_files and self.index in self.source.episodes_by_file

    def data_file(self) -> Path:
        if self.source.shares_files and self.has_data():
            return self._data.path
        return Path(self.source.file_name("data_path", self.index, "data"))

    def video_name(self, camera: str) -> str:
        return self.source.file_name("video_path", self.index, f"videos/{camera}", camera)

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        names = [] if self.has_data() else [self.listed_data_file]
        for camera in cameras:
            with contextlib.suppress(DatasetError):  # an entry that names no file is a fault, which a read reports
                names += [self.video_name(camera)] if camera in self.source.videos else []
        return [Path(name) for name in names if name and not os.path.isfile(name)]

    @property
    def _data(self) -> ParquetRows:
        return self._located[0]

    @property
    def rows(self) -> range:
        """Where this episode lies in its data file."""
        return self._located[1]

    @cached_property
    def _located(self) -> tuple[ParquetRows, range]:
        listed = whole_number(self._listed("length"))
        file, rows = self._in_shared_file(listed) if self.source.shares_files else self._in_own_file(listed)
        if len(rows) != listed:
            counts = f"{file.path} has {len(rows)} rows for episode {self.index}, and its 'length' is {listed}"
            if not rows:
                raise DatasetError(f"{counts}.", _EXPORT_AGAIN)
            self.source.note("length", f"{counts} in {self.source.table.path}. The rows are followed.", True)
        return file, rows

    def _in_own_file(self, listed: int | None) -> tuple[ParquetRows, range]:
        file = parquet_rows(self.listed_data_file)
        rows = range(len(file))
        limits.require_within(limits.STEPS, len(rows), "steps", file.name)
        has_numbers = rows and "episode_index" in file
        numbers = file.numbers("episode_index", rows, self.source.read_together) if has_numbers else None
        if numbers is not None and not numbers.item(0) == numbers.item(-1) == self.index:
            other = numbers.item(-1) if numbers.item(0) == self.index else numbers.item(0)
            problem = f"{file.name} should hold episode {self.index}, and its rows have the 'episode_index' {other}."
            if listed not in (None, len(rows)):
                raise DatasetError(f"{problem} It has {len(rows)} rows, and the metadata says {listed}.", _EXPORT_AGAIN)
            self.source.note("episode_index", f"{problem} That is harmless only if it was just renumbered.", True)
        return file, rows

    def _in_shared_file(self, listed: int | None) -> tuple[ParquetRows, range]:
        source, name, fault = self.source, self.listed_data_file, None
        try:
            file = parquet_rows(name or source.file_name("data_path", self.index, "data"))
            runs = file.runs("episode_index").get(self.index, ())
            if len(runs) == 1 and len(runs[0]) == listed:
                return file, runs[0]
        except DatasetError as error:
            fault = error
        places = source.episodes_by_file.get(self.index, [])
        if not places:
            if fault:
                raise fault
            return file, range(0)
        if len(places) > 1 and len(places := [place for place in places if len(place[1]) == listed]) != 1:
            files = ", ".join(dict.fromkeys(found for found, _ in source.episodes_by_file[self.index]))
            raise DatasetError(
                f"The rows with the 'episode_index' {self.index} are not in one run: {files}.", _EXPORT_AGAIN
            )
        if fault and os.path.isfile(name):
            raise fault
        if Path(places[0][0]) != Path(name):
            message = f"'data/file_index' in {source.table.path} is stale: episode {self.index} is in {places[0][0]}."
            source.note("file_index", f"{message} Such episodes are read from where they are.")
        return parquet_rows(places[0][0]), places[0][1]

    def _column(self, name: str) -> np.ndarray:
        spec, (file, rows) = self.source.columns[name], self._located
        if not rows:
            return np.empty((0, *spec.shape), spec.dtype)
        values = file.numbers(name, rows, self.source.read_together)
        if values is None or values.shape[1] != math.prod(spec.shape):
            raise DatasetError(
                f"Column {name!r} of episode {self.index} in {file.path} has rows that are empty or not of shape "
                f"{spec.shape}.",
                _EXPORT_AGAIN,
            )
        return values.reshape(len(rows), *spec.shape).copy()

    def clock(self, name: str) -> np.ndarray | None:
        """The rows' "timestamp" or "frame_index", if they have one."""
        values = self._data.numbers(name, self.rows) if name in self._data and self.rows else None
        return None if values is None else values[:, 0].astype(np.float64)

    def _placement(self, camera: str) -> Placement:
        source, video, rows = self.source, self.video_name(camera), self.length
        if source.shares_files:
            index = video_index(video)
            if camera not in source.shared_videos:
                source.shared_videos[camera] = SharedVideos(source.table, camera)
            available = source.shared_videos[camera].span(self.index, index, rows)
            size, checksum = index.size, index.checksum
        else:
            count, size, checksum = probe = probe_video(video)
            available = range(count)
            if count > rows + 1:
                others = [source._episode(number) for number in source.episodes_by_length.get(count, ())[:9]]
                suspects = [(other.index, other.video_name(camera)) for other in others if other.index != self.index]
                refuse_anothers_video(video, probe, rows, suspects)
        frames = available if len(available) == rows else self._align(video, available)
        return Placement(video, frames, available, size, checksum)

    def _align(self, video: str, available: range) -> Sequence[int]:
        source, rows = self.source, self.length
        seconds = video_index(video).seconds[available.start : available.stop]
        clocks = (self.clock("timestamp"), self.clock("frame_index")) if self.has_data() else (None, None)
        places = frames_for_rows(seconds, rows, source.fps or rate_of(seconds) or 1, *clocks) if rows else None
        span = " in this episode's span" if source.shares_files else ""
        counts = f"The video {video} has {len(available)} frames{span}"
        if places is None:
            raise DatasetError(
                f"{counts}, but {self} has {rows} steps.", "Download or export it again, or leave that episode out."
            )
        uneven = f"{counts}, for {rows} steps."
        if np.array_equal(places, np.arange(rows)):
            if len(available) > rows + 1:
                source.note("spare frames", f"{uneven} Such episodes use their first frames.")
            return available[:rows]
        source.note("timed frames", f"{uneven} In such episodes each row takes the frame of its time.")
        return (places + available.start).tolist()

    def probe_camera(self, camera: str) -> int:
        if camera not in self.source.videos:
            require_pictures(self._data, camera, self.rows)
            return 0
        video, frames, _, size, checksum = self._placement(camera)
        if size != self.source.cameras[camera]:
            message = f"The video {video} of episode {self.index} is {size[1]}x{size[0]}, unlike the 'shape' of"
            self.source.note("size", f"{message} {camera!r} in {self.source.info_file}.", True)
        return zlib.crc32(b"%d" % frames[0], checksum) if frames else 0

    def encoded_frames(self, camera: str) -> Iterator[bytes | memoryview] | None:
        return None if camera in self.source.videos else self._encoded(camera, range(self.length))

    def extra_frame(self, camera: str) -> np.ndarray | None:
        self.source.require_cameras([camera])
        if self.source.shares_files or camera not in self.source.videos:
            return None
        placement = self._placement(camera)
        has_one = placement.is_one_to_one and len(placement.available) > self.length
        return next(iter_video(placement.video, [self.length])) if has_one else None

    def _encoded(self, camera: str, indices: Iterable[int]) -> Iterator[bytes | memoryview]:
        if len(self.rows) != self.length:
            problem = f"{self._data.path} now has {len(self.rows)} rows for episode {self.index}, not {self.length}."
            raise DatasetError(problem, _EXPORT_AGAIN)
        return encoded_images(self._data, camera, (self.rows[index] for index in indices), self.source.path)

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        if camera in self.source.videos:
            placement = self._placement(camera)
            return iter_video(placement.video, [placement.frames[index] for index in indices.tolist()])
        return (
            decode_image(encoded, f"Frame {index} of camera {camera!r}, episode {self.index}, in {self._data.name}")
            for index, encoded in zip(indices, self._encoded(camera, indices), strict=True)
        )

    def _camera_fingerprint(self, camera: str) -> str:
        if camera not in self.source.videos:
            return stream_fingerprint(self._encoded(camera, range(self.length)))
        placement = self._placement(camera)
        video, frames = placement.video, placement.frames
        if not self.source.shares_files:
            whole = video_fingerprint(video)
            return whole if placement.is_one_to_one else fingerprint([whole, frames])
        whole = _shared_video_fingerprint(video, file_stamp(video))
        return fingerprint([whole, frames[0] if placement.is_one_to_one else frames, self.length])
