"""Writing one shard. Memory holds one episode's columns and a row group of pictures, whatever the dataset's size."""

import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core.conversion.plan import Plan
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.conversion.steps import Steps
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file
from robostage.core.pictures import decode_image, picture_shape
from robostage.core.progress import Progress
from robostage.core.readers.rlds import RldsSource
from robostage.core.video import write_video
from robostage.core.writers import lerobot_v3 as v3

SHARD_BYTES = 100 << 20
SHARD_STEPS = 20_000
# lerobot finds a frame by its time in float32, to within 0.1 ms, and past 1,024 s that type is too coarse.
_SHARD_SECONDS = 600
_GROUP_PIXELS = 1 << 24  # of a row group's pictures, before they are encoded
KEYFRAME_INTERVAL = 10
_SAMPLED_SIDE = 48
STEPS_CHECKSUM = "source_steps_checksum"
_MUST_BE_FINITE = ("observation.state", "action")
_LEAVE_OUT = "Mend it, or leave that episode out with --episodes."


def source_checksum(episode: Episode, plan: Plan) -> int:
    """Tells whether an episode is still what was converted. It decodes no video."""
    if isinstance(episode.source, RldsSource):
        return episode.source.record_checksum(episode.index)
    checksum = zlib.crc32(json.dumps([episode.task, [episode.probe_camera(c) for c in plan.cameras.values()]]).encode())
    for column in plan.columns.values():
        checksum = zlib.crc32(episode.column(column).tobytes(), checksum)
    return checksum


def sample_pixels(episode: Episode, camera: str) -> np.ndarray:
    """Some of the middle frame's pixels, as (N, 3)."""
    if episode.source.random_access or (stored := episode.encoded_frames(camera)) is None:
        frame = episode.frames(camera, [episode.length // 2])[0]
    else:
        frame = decode_image(next(itertools.islice(stored, episode.length // 2, None)), f"A frame of {episode}")
    stride = max(1, min(frame.shape[:2]) // _SAMPLED_SIDE)
    return frame[::stride, ::stride].reshape(-1, 3)


@dataclass
class ShardWriter:
    """`entries` are the rows of the episode table so far, without their statistics. The numbering goes on from them."""

    source: EpisodeSource
    root: Path
    plan: Plan
    settings: ConvertSettings
    entries: list[dict[str, Any]]
    tasks: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        texts = dict.fromkeys(text for entry in self.entries for text in entry["tasks"])
        self.tasks = dict(zip(texts, itertools.count()))

    def write(self, shard: int, progress: Progress) -> None:
        """Write the next episodes, until the shard is full. Its file of episodes comes last, and marks it as done."""
        place, first = v3.shard_place(shard), len(self.entries)
        most = min(SHARD_STEPS, _SHARD_SECONDS * self.plan.fps) if self.plan.videos and self.plan.fps else SHARD_STEPS
        with atomic_file(self.root / v3.DATA_PATH.format(**place)) as partial, ExitStack() as stack:
            writer, frames_so_far, statistics, ticks = None, 0, [], []
            while len(self.entries) < len(self.source):
                episode = self.source[len(self.entries)]
                steps = self._steps(episode)
                if writer and (frames_so_far + steps.frames > most or partial.stat().st_size > SHARD_BYTES):
                    break
                entry = self._entry(episode, steps, place, frames_so_far)
                columns = self._columns(episode, steps, entry)
                for table in self._row_groups(episode, columns):
                    writer = writer or stack.enter_context(self._writer(partial, table.schema))
                    writer.write_table(table)
                self.entries.append(entry)
                statistics.append(self._statistics(episode, columns))
                ticks.append(steps.ticks)
                frames_so_far += steps.frames
                progress.advance(0 if self.plan.videos else 1)  # with videos, an episode counts once they are written
        positions = range(first, len(self.entries))
        for number, (name, camera) in enumerate(self.plan.videos.items(), 1):
            frames = self._video_frames(
                zip(positions, ticks, strict=True), camera, progress if number == len(self.plan.videos) else None
            )
            video = self.root / v3.VIDEO_PATH.format(video_key=name, **place)
            # lerobot's merge joins videos without decoding them, which fails if their B-frames differ.
            write_video(
                video,
                frames,
                self.plan.fps or 1,
                crf=self.settings.crf,
                keyframe_interval=KEYFRAME_INTERVAL,
                b_frames=False,
            )
        self._write_entries(shard, self.entries[first:], statistics)

    def add_statistics(self, shard: int, positions: range) -> None:
        """Give a shard of format version 1, whose rows are right, the episode table of today."""
        entries, statistics = [self.entries[position] for position in positions], []
        for entry, episode in zip(entries, map(self.source.__getitem__, positions), strict=True):
            entry[STEPS_CHECKSUM] = 0
            statistics.append(self._statistics(episode, self._columns(episode, self._steps(episode), entry)))
        self._write_entries(shard, entries, statistics)

    def _write_entries(self, shard: int, entries: list[dict[str, Any]], statistics: list[dict[str, Any]]) -> None:
        table = pa.Table.from_pylist([entry | more for entry, more in zip(entries, statistics, strict=True)])
        v3.write_table(self.root / v3.EPISODES_PATH.format(**v3.shard_place(shard)), table)

    def _statistics(self, episode: Episode, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        """lerobot pools these when it deletes episodes or splits a dataset."""
        if self.settings.verbatim:
            return {}
        found = {name: v3.statistics([values], 1, values.shape[1:] or (1,)) for name, values in columns.items()}
        for name, camera in self.plan.cameras.items():
            found[name] = v3.picture_statistics(sample_pixels(episode, camera)) | {"count": [episode.length]}
        return {f"stats/{name}/{kind}": value for name, each in found.items() for kind, value in each.items()}

    def _steps(self, episode: Episode) -> Steps:
        if not episode.length:
            raise DatasetError(f"There are no steps in {episode}.", _LEAVE_OUT)
        steps = Steps.of(episode, self.plan.annotations, self.plan.fps)
        if self.plan.videos and steps.frames - episode.length > _SHARD_SECONDS * (self.plan.fps or 1):
            raise DatasetError(
                f"The timestamps of {episode} have gaps of over {_SHARD_SECONDS} s in all, too long to fill a video.",
                f"{_LEAVE_OUT} Or give --pictures images.",
            )
        return steps

    def _writer(self, path: Path, schema: pa.Schema) -> pq.ParquetWriter:
        # Pictures are compressed already, so parquet stores them as they are. Each can then be read with one seek.
        codec = "none" if self.plan.images else "snappy"
        return pq.ParquetWriter(path, schema, compression=codec, use_dictionary=False, write_batch_size=16)

    def _task(self, text: str) -> str:
        return text if text.strip() else self.settings.instruction

    def _entry(self, episode: Episode, steps: Steps, place: dict[str, int], frames_before: int) -> dict[str, Any]:
        tasks = list(dict.fromkeys(map(self._task, itertools.chain([episode.task], *steps.texts.values()))))
        for task in tasks:
            self.tasks.setdefault(task, len(self.tasks))
        start = self.entries[-1]["dataset_to_index"] if self.entries else 0
        entry = {
            "episode_index": episode.index if self.settings.verbatim else len(self.entries),
            "tasks": tasks,
            "length": episode.length,
            "dataset_from_index": start,
            "dataset_to_index": start + episode.length,
            "source_episode": episode.index,
            "source_split": episode.split or "",
            "source_checksum": source_checksum(episode, self.plan),
            STEPS_CHECKSUM: steps.checksum(),
            "source_metadata": json.dumps(dict(episode.metadata), default=str),
        }
        for prefix in ("data", "meta/episodes", *(f"videos/{name}" for name in self.plan.videos)):
            entry |= {f"{prefix}/{key}": number for key, number in place.items()}
        for name in self.plan.videos:
            entry[f"videos/{name}/from_timestamp"] = frames_before / (self.plan.fps or 1)
            entry[f"videos/{name}/to_timestamp"] = (frames_before + steps.frames) / (self.plan.fps or 1)
        return entry

    def _columns(self, episode: Episode, steps: Steps, entry: dict[str, Any]) -> dict[str, np.ndarray]:
        rows = np.arange(episode.length)
        counted = {
            "timestamp": (steps.ticks / (self.plan.fps or 1)).astype(np.float32),
            "frame_index": rows,
            "episode_index": np.full_like(rows, entry["episode_index"]),
            "index": rows + entry["dataset_from_index"],
            "task_index": np.full_like(rows, self.tasks[entry["tasks"][0]]),
        }
        columns = {
            name: episode.column(column).astype(self.source.columns[column].dtype, copy=False)
            for name, column in self.plan.columns.items()
        } | {name: counted[name] for name in self.plan.bookkeeping}
        for name, texts in steps.texts.items():
            numbers = [self.tasks[self._task(text)] for text in texts]
            columns[name] = np.array(numbers, columns[name].dtype).reshape(columns[name].shape)
        # Training checks its own copy, and has its own remedy.
        for name in () if self.settings.verbatim else columns.keys() & _MUST_BE_FINITE:
            if len(bad := np.argwhere(~np.isfinite(columns[name]))):
                column = self.plan.columns[name]
                raise DatasetError(f"In {episode}, {column!r} is NaN or infinite at step {bad[0, 0]}.", _LEAVE_OUT)
        return columns

    def _row_groups(self, episode: Episode, columns: dict[str, np.ndarray]) -> Iterator[pa.Table]:
        pictures = {name: self._encoded(episode, camera) for name, camera in self.plan.images.items()}
        pixels = sum(int(np.prod(self.source.cameras[camera])) for camera in self.plan.images.values())
        rows = max(1, _GROUP_PIXELS // pixels) if pixels else episode.length
        for start in range(0, episode.length, rows):
            table = {
                name: pa.array([{"bytes": bytes(one)} for one in itertools.islice(each, rows)], v3.PICTURE_TYPE)
                for name, each in pictures.items()
            }
            table |= {name: v3.column_array(each[start : start + rows]) for name, each in columns.items()}
            yield pa.table(table)

    def _encoded(self, episode: Episode, camera: str) -> Iterator[bytes | memoryview]:
        stored = episode.encoded_frames(camera)
        if stored is None:
            stored = (cv2.imencode(".png", frame[..., ::-1])[1].tobytes() for frame in episode.iter_frames(camera))
        for step, picture in enumerate(stored):
            self._require_size(episode, camera, step, picture_shape(picture))
            yield picture

    def _video_frames(
        self, episodes: Iterable[tuple[int, np.ndarray]], camera: str, progress: Progress | None
    ) -> Iterator[np.ndarray]:
        for position, ticks in episodes:
            episode, repeats = self.source[position], np.diff(ticks, append=ticks[-1] + 1)
            for step, frame in enumerate(episode.iter_frames(camera)):
                self._require_size(episode, camera, step, frame.shape)
                yield from itertools.repeat(frame, repeats[step])
            if progress:
                progress.advance()

    def _require_size(self, episode: Episode, camera: str, step: int, shape: Sequence[int] | None) -> None:
        height, width = self.source.cameras[camera]
        if shape is None or tuple(shape[:2]) != (height, width):
            found = f"is {shape[1]}x{shape[0]}, and the camera's are {width}x{height}" if shape else "is no JPEG or PNG"
            raise DatasetError(f"Frame {step} of camera {camera!r} of {episode} {found}.", _LEAVE_OUT)
