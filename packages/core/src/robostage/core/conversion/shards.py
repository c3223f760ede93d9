"""Writing one shard. Memory holds one episode's columns and a row group of pictures, whatever the dataset's size."""

import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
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
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file
from robostage.core.pictures import picture_shape
from robostage.core.progress import Progress
from robostage.core.readers.rlds import RldsSource
from robostage.core.video import write_video
from robostage.core.writers import lerobot_v3 as v3

SHARD_BYTES = 100 << 20
SHARD_STEPS = 20_000
# lerobot finds a frame by its time in float32, to within 0.1 ms, and past 1,024 s that type is too coarse.
_SHARD_SECONDS = 600
_GROUP_PIXELS = 1 << 24  # of a row group's pictures, before they are encoded
_KEYFRAME_INTERVAL = 10
_LEAVE_OUT = "Mend it, or leave that episode out with --episodes."


def source_checksum(episode: Episode, plan: Plan) -> int:
    """Tells whether an episode is still what was converted. It decodes no video."""
    if isinstance(episode.source, RldsSource):
        return episode.source.record_checksum(episode.index)
    checksum = zlib.crc32(json.dumps([episode.task, [episode.probe_camera(c) for c in plan.cameras.values()]]).encode())
    for column in plan.columns.values():
        checksum = zlib.crc32(episode.column(column).tobytes(), checksum)
    return checksum


@dataclass
class ShardWriter:
    """`entries` are the rows of the episode table so far. The next shard's numbering goes on from them."""

    source: EpisodeSource
    root: Path
    plan: Plan
    settings: ConvertSettings
    entries: list[dict[str, Any]]
    tasks: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self.tasks = dict(zip(dict.fromkeys(entry["tasks"][0] for entry in self.entries), itertools.count()))

    def write(self, shard: int, progress: Progress) -> None:
        """Write the next episodes, until the shard is full. Its file of episodes comes last, and marks it as done."""
        place, first = v3.shard_place(shard), len(self.entries)
        most = min(SHARD_STEPS, _SHARD_SECONDS * self.plan.fps) if self.plan.videos and self.plan.fps else SHARD_STEPS
        with atomic_file(self.root / v3.DATA_PATH.format(**place)) as partial, ExitStack() as stack:
            writer, steps = None, 0
            while len(self.entries) < len(self.source):
                episode = self.source[len(self.entries)]
                if writer and (steps + episode.length > most or partial.stat().st_size > SHARD_BYTES):
                    break
                entry = self._entry(episode, place, steps)
                for table in self._row_groups(episode, entry):
                    writer = writer or stack.enter_context(self._writer(partial, table.schema))
                    writer.write_table(table)
                self.entries.append(entry)
                steps += episode.length
                progress.advance(0 if self.plan.videos else 1)  # with videos, an episode counts once they are written
        positions = range(first, len(self.entries))
        for number, (name, camera) in enumerate(self.plan.videos.items(), 1):
            frames = self._video_frames(positions, camera, progress if number == len(self.plan.videos) else None)
            video = self.root / v3.VIDEO_PATH.format(video_key=name, **place)
            write_video(video, frames, self.plan.fps or 1, crf=self.settings.crf, keyframe_interval=_KEYFRAME_INTERVAL)
        v3.write_table(self.root / v3.EPISODES_PATH.format(**place), pa.Table.from_pylist(self.entries[first:]))

    def _writer(self, path: Path, schema: pa.Schema) -> pq.ParquetWriter:
        # Pictures are compressed already, so parquet stores them as they are. Each can then be read with one seek.
        codec = "none" if self.plan.images else "snappy"
        return pq.ParquetWriter(path, schema, compression=codec, use_dictionary=False, write_batch_size=16)

    def _entry(self, episode: Episode, place: dict[str, int], steps_before: int) -> dict[str, Any]:
        if not episode.length:
            raise DatasetError(f"There are no steps in {episode}.", _LEAVE_OUT)
        task = episode.task if episode.task.strip() else self.settings.instruction
        self.tasks.setdefault(task, len(self.tasks))
        start = self.entries[-1]["dataset_to_index"] if self.entries else 0
        entry = {
            "episode_index": episode.index if self.settings.verbatim else len(self.entries),
            "tasks": [task],
            "length": episode.length,
            "dataset_from_index": start,
            "dataset_to_index": start + episode.length,
            "source_episode": episode.index,
            "source_split": episode.split or "",
            "source_checksum": source_checksum(episode, self.plan),
            "source_metadata": json.dumps(dict(episode.metadata), default=str),
        }
        for prefix in ("data", "meta/episodes", *(f"videos/{name}" for name in self.plan.videos)):
            entry |= {f"{prefix}/{key}": number for key, number in place.items()}
        for name in self.plan.videos:
            entry[f"videos/{name}/from_timestamp"] = steps_before / (self.plan.fps or 1)
            entry[f"videos/{name}/to_timestamp"] = (steps_before + episode.length) / (self.plan.fps or 1)
        return entry

    def _row_groups(self, episode: Episode, entry: dict[str, Any]) -> Iterator[pa.Table]:
        steps = np.arange(episode.length)
        counted = {
            "timestamp": (steps / (self.plan.fps or 1)).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, entry["episode_index"]),
            "index": steps + entry["dataset_from_index"],
            "task_index": np.full_like(steps, self.tasks[entry["tasks"][0]]),
        }
        columns = {
            name: episode.column(column).astype(self.source.columns[column].dtype, copy=False)
            for name, column in self.plan.columns.items()
        } | {name: counted[name] for name in self.plan.bookkeeping}
        pictures = {name: self._encoded(episode, camera) for name, camera in self.plan.images.items()}
        pixels = sum(int(np.prod(self.source.cameras[camera])) for camera in self.plan.images.values())
        rows = max(1, _GROUP_PIXELS // pixels) if pixels else len(steps)
        for start in range(0, len(steps), rows):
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

    def _video_frames(self, positions: range, camera: str, progress: Progress | None) -> Iterator[np.ndarray]:
        for episode in map(self.source.__getitem__, positions):
            for step, frame in enumerate(episode.iter_frames(camera)):
                self._require_size(episode, camera, step, frame.shape)
                yield frame
            if progress:
                progress.advance()

    def _require_size(self, episode: Episode, camera: str, step: int, shape: Sequence[int] | None) -> None:
        height, width = self.source.cameras[camera]
        if shape is None or tuple(shape[:2]) != (height, width):
            found = f"is {shape[1]}x{shape[0]}, and the camera's are {width}x{height}" if shape else "is no JPEG or PNG"
            raise DatasetError(f"Frame {step} of camera {camera!r} of {episode} {found}.", _LEAVE_OUT)
