"""An episode's pictures, whether they are in its dataset or in a file beside it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import file_fingerprint
from robostage.core.readers.episode_videos import has_extra_frame
from robostage.core.video import iter_video


class Video(ABC):
    """One frame for each of `steps`, and perhaps one more, taken after the last action."""

    def __init__(self, name: str, steps: int) -> None:
        self.name, self.steps = name, steps
        self.content = ""  # a digest of the stored pictures, once they are checked

    def check(self) -> None:
        """Raise if the pictures are missing, damaged, too few or too many."""
        self.content = self.content or self._content()

    def frame_count(self, with_extra: bool) -> int:
        return self.steps + 1 if with_extra and self._has_extra_frame else self.steps

    @abstractmethod
    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """The frames with these increasing numbers."""

    @abstractmethod
    def _content(self) -> str: ...

    @property
    @abstractmethod
    def _has_extra_frame(self) -> bool: ...


class FileVideo(Video):
    def __init__(self, path: Path, steps: int) -> None:
        super().__init__(str(path), steps)
        self._path = path

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        return iter_video(self._path, numbers)

    def _content(self) -> str:
        has_extra_frame(self._path, self.steps)  # raises if the length is wrong
        return file_fingerprint(self._path)

    @property
    def _has_extra_frame(self) -> bool:
        return has_extra_frame(self._path, self.steps)


class DatasetVideo(Video):
    def __init__(self, source: EpisodeSource, position: int, camera: str, steps: int) -> None:
        super().__init__(f"camera {camera!r} of {source[position]}", steps)
        self._source, self._position, self.camera = source, position, camera

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        episode = self._source[self._position]
        yield from episode.iter_frames(self.camera, [number for number in numbers if number < self.steps])
        if numbers[-1] == self.steps and (extra := episode.extra_frame(self.camera)) is not None:
            yield extra

    def _content(self) -> str:
        episode = self._source[self._position]
        if episode.length != self.steps:
            raise DatasetError(
                f"There are {episode.length} frames in {self.name}, but {self.steps} steps in the buffer's episode.",
                "Give the path of the dataset that the buffer was loaded from.",
            )
        return episode.camera_fingerprint(self.camera)

    @cached_property
    def _has_extra_frame(self) -> bool:
        return self._source[self._position].extra_frame(self.camera) is not None
