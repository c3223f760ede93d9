"""A folder of videos: each file is an episode with one camera and no columns."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, abridge, name_episodes
from robostage.core.fingerprints import file_fingerprint
from robostage.core.outputs import is_output
from robostage.core.readers.episode_videos import SIDECAR_CAMERA
from robostage.core.video import iter_video, quarter_turns, video_index

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".flv", ".gif")
_TASK_FILE = "task.txt"
# Videos that lie near one of these are the cameras of a dataset, and not episodes of their own.
_OF_A_DATASET = (".parquet", ".hdf5", ".h5", ".zarr")
_SAME_RATE = 1.01  # a phone's videos differ a little from their nominal rate
_DEEPEST = 3  # levels of subfolders, so that a mistyped path to a large tree is refused quickly


def find_videos(path: Path) -> list[Path]:
    """The videos in a folder and its subfolders, with 2 before 10. Empty if a dataset lies among them.

    Links are followed, and robostage's own outputs are passed over.
    """
    found, seen = [path] if path.is_file() else [], set()
    for folder, folders, files in path.walk(follow_symlinks=True):
        if folder.resolve() in seen or (folder != path and is_output(folder)):
            folders.clear()
            continue
        seen.add(folder.resolve())
        if any(name.lower().endswith(_OF_A_DATASET) for name in (*folders, *files)):
            return []
        is_deepest = len(folder.relative_to(path).parts) >= _DEEPEST
        folders[:] = [] if is_deepest else [name for name in folders if not name.startswith((".", "__MACOSX"))]
        folders.sort(key=lambda name: ((folder / name).is_symlink(), name))  # which of two names for a folder counts
        found += [folder / name for name in files if not name.startswith(".")]
    return sorted((file for file in found if file.suffix.lower() in VIDEO_SUFFIXES), key=_natural_order)


def _natural_order(path: Path) -> tuple[list[Any], Path]:
    parts = re.split("([0-9]+)", path.as_posix().lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


class VideoSource(EpisodeSource):
    """Episodes are numbered in the order of their names. They may differ in size; `cameras` has the first one's."""

    format = "videos"

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, find_videos(path)
        self.folder = path.parent if path.is_file() else path
        self.indices, self.columns = range(len(self.files)), {}
        self.cameras = {SIDECAR_CAMERA: (0, 0)}
        for file in self.files:
            try:
                self.cameras = {SIDECAR_CAMERA: _upright_size(file)}
                break
            except DatasetError:
                continue  # reported when its episode is read, so that the others can still be selected

    @cached_property
    def fps(self) -> float | None:  # type: ignore[override]
        """The rate of the selected videos, if they agree on one."""
        rates = []
        for index in self.indices:
            with suppress(DatasetError):  # reported when its episode is read
                if len(seconds := video_index(self.files[index]).seconds) > 1:
                    rates.append((len(seconds) - 1) / (seconds[-1] - seconds[0]))
        return round(float(np.median(rates)), 2) if rates and max(rates) <= _SAME_RATE * min(rates) else None

    def require_one_size(self) -> None:
        """Refuse selected videos of several sizes, and make `cameras` give theirs."""
        by_size: dict[tuple[int, int], list[int]] = {}
        for index in self.indices:
            with suppress(DatasetError):
                by_size.setdefault(_upright_size(self.files[index]), []).append(index)
        if len(by_size) > 1:
            sizes = [f"{width}x{height}: {name_episodes(numbers)}" for (height, width), numbers in by_size.items()]
            raise DatasetError(
                f"A LeRobot camera has one size, and the videos in {self.path} have several:{abridge(sizes)}",
                "Convert one size at a time with --episodes. pbrl reads the folder as it is.",
            )
        self.cameras = {SIDECAR_CAMERA: next(iter(by_size), self.cameras[SIDECAR_CAMERA])}

    def _episode(self, index: int) -> Episode:
        return VideoEpisode(self, index)


def _upright_size(file: Path) -> tuple[int, int]:
    height, width = video_index(file).size
    return (width, height) if quarter_turns(file) % 2 else (height, width)


class VideoEpisode(Episode):
    def __init__(self, source: VideoSource, index: int) -> None:
        super().__init__(source, index)
        self._file = source.files[index]
        self._folder, self._name = source.folder, self._file.relative_to(source.folder)

    def __str__(self) -> str:
        return f"episode {self.index} ({self._name}) of {self.source.path}"

    @property
    def length(self) -> int:
        return len(video_index(self._file))

    @property
    def task(self) -> str:
        """The text of the nearest task.txt, from the video's own folder up to the one that was opened."""
        for folder in self._name.parents:
            if (file := self._folder / folder / _TASK_FILE).is_file():
                try:
                    return " ".join(file.read_text(encoding="utf-8-sig").split())
                except UnicodeDecodeError as error:
                    raise DatasetError(f"{file} is not UTF-8 text.", "Save it as UTF-8.") from error
        return ""

    @property
    def metadata(self) -> Mapping[str, Any]:
        return {"file": self._name.as_posix()}

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return [] if self._file.is_file() else [self._file]

    def _column(self, name: str) -> np.ndarray:
        raise KeyError(name)  # `column` has already refused every name

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        turns = quarter_turns(self._file)
        return (np.ascontiguousarray(np.rot90(frame, turns)) for frame in iter_video(self._file, indices))

    def _camera_fingerprint(self, camera: str) -> str:
        return file_fingerprint(self._file)
