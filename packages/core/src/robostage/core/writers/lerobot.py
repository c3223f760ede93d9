"""Episodes as a LeRobot v2.1 dataset, written so that a stopped recording can resume."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError, abridge, import_extra
from robostage.core.files import atomic_file, read_json, read_json_lines, remove_partials, write_json, write_text
from robostage.core.fingerprints import differences, to_jsonable
from robostage.core.outputs import check_record
from robostage.core.video import write_video
from robostage.core.writers.episode_data import EpisodeData

_FORMAT_VERSION = 1
_RECORD_FILE = "meta/robostage.json"
_CHUNK = 1000
_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def _statistics(values: np.ndarray, axes: tuple[int, ...]) -> dict[str, Any]:
    measures: dict[str, Any] = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std}
    found = {name: measure(values.astype(np.float64), axes, keepdims=True)[0] for name, measure in measures.items()}
    found["count"] = len(values)
    return {name: np.atleast_1d(np.nan_to_num(value)).tolist() for name, value in found.items()}


def _write_lines(path: Path, values: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))


class LeRobotWriter:
    """Appends episodes in order; `finish` makes the folder a dataset. `count` says how many it already holds.

    Opening a folder that this class wrote, finished or not, resumes after its last whole episode, provided that
    `settings` (whatever decides the content) and the other arguments are the same. Lock the folder first if two
    processes might write to it.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        fps: float,
        video: bool = True,
        crf: int = 23,
        keyframe_interval: int = 10,
        settings: Any = None,
    ) -> None:
        self._path = Path(path)
        self._fps = int(fps) if float(fps).is_integer() else fps
        self._video: dict[str, Any] | None = {"crf": crf, "keyframe_interval": keyframe_interval} if video else None
        self._pending = self._path / "meta" / "pending"
        record = to_jsonable({"version": _FORMAT_VERSION, "fps": self._fps, "video": self._video, "settings": settings})
        check_record(self._path, _RECORD_FILE, record)
        write_json(self._path / _RECORD_FILE, record)
        remove_partials(self._path)
        self._features: dict[str, Any] = {}
        self._entries: list[dict[str, Any]] = []
        self._statistics: list[dict[str, Any]] = []
        self._load_finished()
        while (marker := self._pending / f"{self.count}.json").is_file():
            self._remember(read_json(marker))

    @property
    def count(self) -> int:
        return len(self._entries)

    def append(self, episode: EpisodeData) -> None:
        steps = np.arange(len(episode))
        columns = {
            **episode.columns,
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, self.count),
            "index": steps + sum(entry["length"] for entry in self._entries),
            "task_index": np.full_like(steps, [*self._tasks(), episode.task].index(episode.task)),
        }
        features = self._describe(columns, episode.frames)
        if self._entries and (changes := differences(self._features, features)):
            raise DatasetError(
                f"Episode {self.count} differs from the others in {self._path}:{abridge(changes)}",
                "A dataset's episodes need the same columns and cameras.",
            )
        self._write_files(columns, episode.frames)
        statistics = {name: _statistics(values, (0,)) for name, values in columns.items()}
        for name, frames in episode.frames.items():
            statistics[name] = _statistics(frames[::4, ::4, ::4].transpose(0, 3, 1, 2) / 255, (0, 2, 3))
        entry = {**episode.metadata, "episode_index": self.count, "tasks": [episode.task], "length": len(episode)}
        marker = to_jsonable({"entry": entry, "statistics": statistics, "features": features})
        write_json(self._pending / f"{self.count}.json", marker, indent=None)
        self._remember(marker)

    def finish(self) -> None:
        meta, tasks = self._path / "meta", self._tasks()
        _write_lines(meta / "episodes.jsonl", self._entries)
        _write_lines(
            meta / "episodes_stats.jsonl", ({"episode_index": n, "stats": s} for n, s in enumerate(self._statistics))
        )
        _write_lines(meta / "tasks.jsonl", ({"task_index": n, "task": task} for n, task in enumerate(tasks)))
        videos = sum(feature["dtype"] == "video" for feature in self._features.values())
        info = {
            "codebase_version": "v2.1",
            "robot_type": None,
            "total_episodes": self.count,
            "total_frames": sum(entry["length"] for entry in self._entries),
            "total_tasks": len(tasks),
            "total_videos": videos * self.count,
            "total_chunks": -(-self.count // _CHUNK),
            "chunks_size": _CHUNK,
            "fps": self._fps,
            "splits": {"train": f"0:{self.count}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if videos else None,
            "features": self._features,
        }
        write_json(meta / "info.json", info)
        shutil.rmtree(self._pending, ignore_errors=True)

    def _load_finished(self) -> None:
        meta = self._path / "meta"
        if (meta / "info.json").is_file():
            info = read_json(meta / "info.json")
            count = info["total_episodes"]  # the .jsonl files list more if `finish` was interrupted
            self._features = info["features"]
            self._entries = read_json_lines(meta / "episodes.jsonl")[:count]
            self._statistics = [line["stats"] for line in read_json_lines(meta / "episodes_stats.jsonl")[:count]]

    def _remember(self, marker: dict[str, Any]) -> None:
        self._features = marker["features"]
        self._entries.append(marker["entry"])
        self._statistics.append(marker["statistics"])

    def _tasks(self) -> list[str]:
        return list(dict.fromkeys(entry["tasks"][0] for entry in self._entries))

    def _describe(self, columns: Mapping[str, np.ndarray], cameras: Mapping[str, np.ndarray]) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for name, frames in cameras.items():
            kind = "video" if self._video else "image"
            features[name] = {"dtype": kind, "shape": list(frames.shape[1:]), "names": ["height", "width", "channel"]}
        for name, values in columns.items():
            features[name] = {"dtype": values.dtype.name, "shape": list(values.shape[1:]) or [1], "names": None}
        return features

    def _write_files(self, columns: Mapping[str, np.ndarray], cameras: Mapping[str, np.ndarray]) -> None:
        parquet = import_extra("pyarrow.parquet", "core[lerobot]", "Writing a LeRobot dataset")
        import cv2
        import pyarrow as pa

        place = {"episode_chunk": self.count // _CHUNK, "episode_index": self.count}
        table = {}
        for name, frames in cameras.items():
            if self._video:
                write_video(self._path / _VIDEO_PATH.format(video_key=name, **place), frames, self._fps, **self._video)
            else:
                pngs = (cv2.imencode(".png", frame[..., ::-1])[1].tobytes() for frame in frames)
                table[name] = pa.array([{"bytes": png, "path": f"frame_{n:06d}.png"} for n, png in enumerate(pngs)])
        for name, values in columns.items():
            table[name] = pa.array(values.ravel())
            for size in reversed(values.shape[1:] if values.shape[1:] != (1,) else ()):
                table[name] = pa.FixedSizeListArray.from_arrays(table[name], size)
        with atomic_file(self._path / _DATA_PATH.format(**place)) as partial:
            parquet.write_table(pa.table(table), partial)
