"""The one interface through which every stage reads demonstrations."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from robostage.core import limits
from robostage.core.errors import DatasetError, abridge, choices_hint
from robostage.core.fingerprints import fingerprint
from robostage.core.progress import say

type FrameIndices = Sequence[int] | np.ndarray

_EXPORT_AGAIN = "Export or download that episode again."
_NOTES_KEPT = 50  # of each kind


def evenly_spread(total: int, most: int) -> list[int]:
    """Up to `most` evenly spaced positions among `total` frames or episodes, from the first to the last."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()


@dataclass(frozen=True)
class ColumnSpec:
    """One step of a low-dimensional column. A scalar column has the shape ()."""

    shape: tuple[int, ...]
    dtype: str


class Note(NamedTuple):
    """Something that a reader concluded. With `contradiction`, the metadata is wrong and the data was followed."""

    kind: str
    message: str
    contradiction: bool


class Episode(ABC):
    """A handle on one episode. Making one reads nothing; a damaged episode raises `DatasetError` when it is read.

    A handle may keep what it has read, so drop it when done. Separate handles can be used from separate threads.
    """

    def __init__(self, source: "EpisodeSource", index: int, *, split: str | None = None) -> None:
        self.source = source
        self.index = index  # the dataset's own number for the episode, whatever was selected
        self.split = split  # the dataset's own split, where it has splits

    def __str__(self) -> str:
        return f"episode {self.index} of {self.source.path}"

    @property
    @abstractmethod
    def length(self) -> int:
        """The number of steps."""

    @property
    def weight(self) -> int:
        """A number in proportion to the episode's frames, known without reading it, for balancing ranks."""
        return self.length

    @property
    def task(self) -> str:
        """The instruction, or "" where the dataset has none."""
        return ""

    def step_tasks(self, column: str = "task_index") -> list[str] | None:
        """Each step's text, by a column that counts into the dataset's tasks. None where `task` says all there is."""
        return None

    @property
    def listed_task(self) -> str:
        """The instruction as the list of episodes gives it, which costs no read and may be stale."""
        return self.task

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Whatever else the dataset records about the episode as a whole."""
        return {}

    def column(self, name: str) -> np.ndarray:
        """A low-dimensional column as (length, *shape), in its stored type. Decodes no pixels."""
        if name not in self.source.columns:
            self.source.require_columns([name])
        width = math.prod(self.source.columns[name].shape)
        if width > limits.WIDTH or self.length > limits.STEPS or width * self.length > limits.NUMBERS:
            where = f"Column {name!r} of {self}"
            limits.require_within(limits.STEPS, self.length, "steps", where)
            limits.require_within(limits.WIDTH, width, "numbers a step", where)
            limits.require_within(limits.NUMBERS, width * self.length, "numbers", where)
        if parts := self.source.joined.get(name):
            pieces = [self.column(part).reshape(self.length, self.source.width(part)) for part in parts]
            return np.concatenate(pieces, axis=1)
        values = self._column(name)
        if len(values) != self.length:
            problem = f"In {self}, column {name!r} has {len(values)} rows for {self.length} steps."
            raise DatasetError(problem, _EXPORT_AGAIN)
        return values

    def frames(self, camera: str, indices: FrameIndices | None = None) -> np.ndarray:
        """Upright RGB frames as uint8 (N, height, width, 3): those at `indices`, or all."""
        wanted = self._wanted(camera, indices)
        if not len(wanted):
            return np.empty((0, *self.source.cameras[camera], 3), np.uint8)
        order, places = np.unique(wanted, return_inverse=True)
        frames = list(self._frames(camera, order))
        if len(sizes := sorted({frame.shape[:2] for frame in frames})) > 1:
            raise DatasetError(f"In {self}, camera {camera!r} has frames of several sizes: {sizes}.", _EXPORT_AGAIN)
        return np.stack([frames[place] for place in places])

    def iter_frames(self, camera: str, indices: FrameIndices | None = None) -> Iterator[np.ndarray]:
        """The same frames one at a time, for episodes too long to hold. `indices` must increase."""
        wanted = self._wanted(camera, indices)
        if np.any(np.diff(wanted) <= 0):
            raise ValueError("iter_frames needs increasing indices")
        return self._frames(camera, wanted) if len(wanted) else iter(())

    def camera_fingerprint(self, camera: str) -> str:
        """A digest of the camera's stored content. It reads the bytes, and changes whenever the pictures do."""
        self.source.require_cameras([camera])
        return self._camera_fingerprint(camera)

    def probe_camera(self, camera: str) -> int:
        """Raise unless the camera has a frame for each step, as far as headers tell; no more than one is decoded.

        The result is a checksum that tells one video from another, or 0 where pictures share a file with the columns.
        """
        return 0

    def encoded_frames(self, camera: str) -> Iterator[bytes | memoryview] | None:
        """Every frame as it is stored, if that is as ordinary JPEGs or PNGs."""
        return None

    def extra_frame(self, camera: str) -> np.ndarray | None:
        """The picture after the last action, where a video holds one. `frames` leaves it out."""
        return None

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        """The files that reading the columns and `cameras` would need and not find."""
        return []

    def _wanted(self, camera: str, indices: FrameIndices | None) -> np.ndarray:
        self.source.require_cameras([camera])
        limits.require_within(limits.STEPS, self.length, "steps", self)
        wanted = np.arange(self.length) if indices is None else np.asarray(indices, dtype=np.int64)
        if len(wanted) and not (wanted.min() >= 0 and wanted.max() < self.length):
            raise IndexError(f"frames {wanted.min()}..{wanted.max()} are outside the {self.length} steps of {self}")
        return wanted

    @abstractmethod
    def _column(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Decode `indices`, which are in range, increasing and not empty."""

    @abstractmethod
    def _camera_fingerprint(self, camera: str) -> str: ...


class EpisodeSource(ABC):
    """A dataset: a sequence of episodes with the same columns and cameras.

    It can be pickled or forked into worker processes. Position `i` holds episode `indices[i]`; the two differ only
    when some episodes were selected, or the dataset's own numbering has gaps.
    """

    format: str
    path: Path
    indices: Sequence[int]
    columns: Mapping[str, ColumnSpec]
    cameras: Mapping[str, tuple[int, int]]  # name to (height, width)
    names: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # of each number in a column, where all have one
    joined: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # the columns that are made of others
    fps: float | None = None
    quiet = False  # whether notes are only kept, and not printed
    random_access = True  # whether one frame can be had without reading its whole episode

    @cached_property
    def all_indices(self) -> Sequence[int]:
        """The numbers of all the dataset's episodes. `open_dataset` notes them before any are selected."""
        return self.indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Episode:
        return self._episode(self.indices[position])

    def __iter__(self) -> Iterator[Episode]:
        return (self._episode(index) for index in self.indices)

    def fingerprint(self) -> str:
        """A cheap digest of which episodes these are. It ignores where they lie, and reads no values or pixels."""
        episodes = [(each.index, each.weight, each.listed_task if self.random_access else "") for each in self]
        return fingerprint([self.format, dict(self.columns), dict(self.cameras), episodes])

    def stamp(self) -> str | None:
        """A digest that changes when any of the files does, if the format has one. What was read may then be cached."""
        return None

    def expect_columns(self, names: Sequence[str]) -> None:  # noqa: B027
        """A hint that these columns will be read from every episode, for formats that read several as fast as one."""

    def expect_lengths(self, lengths: Mapping[int, int]) -> None:  # noqa: B027
        """A hint of the episodes' lengths as they were read before, which spares reading them again for each frame."""

    def listed_steps(self) -> int:
        """The steps of all selected episodes, by the metadata alone."""
        return sum(episode.length for episode in self)

    def width(self, column: str) -> int:
        return math.prod(self.columns[column].shape)

    def join_columns(self, name: str, parts: Sequence[str]) -> None:
        """Add the column `name`, which is `parts` side by side."""
        self.require_columns(parts)
        dtype = np.result_type(*(self.columns[part].dtype for part in parts))
        self.columns = {**self.columns, name: ColumnSpec((sum(map(self.width, parts)),), dtype.name)}
        self.joined = {**self.joined, name: tuple(parts)}
        each = [self.names.get(part) or _numbered(part.rpartition("/")[2], self.width(part)) for part in parts]
        self.names = {**self.names, name: tuple(number for names in each for number in names)}

    @cached_property
    def notes(self) -> dict[str, list[Note]]:
        """What the reader has concluded so far, by kind."""
        return {}

    def note(self, kind: str, message: str, contradiction: bool = False) -> None:
        """Keep a conclusion, and print it if it is the first of its kind."""
        kept = self.notes.setdefault(kind, [])
        if not kept and not self.quiet:
            say(f"{'Warning' if contradiction else 'Note'}: {message}")
        if len(kept) < _NOTES_KEPT and (note := Note(kind, message, contradiction)) not in kept:
            kept.append(note)

    def require_columns(self, names: Iterable[str]) -> None:
        self._require("column", names, self.columns)

    def require_cameras(self, names: Iterable[str]) -> None:
        self._require("camera", names, self.cameras)

    def require_files(self, cameras: Iterable[str] | None = None) -> None:
        """Raise, naming every missing file, unless all episodes have their columns and `cameras` (default: all)."""
        wanted = list(self.cameras if cameras is None else cameras)
        self.require_cameras(wanted)
        missing = list(dict.fromkeys(file for episode in self for file in episode.missing_files(wanted)))
        if missing:
            raise DatasetError(
                f"{self.path} lacks {len(missing)} of the files that it needs:{abridge(missing, 20)}",
                "Finish the download, or select only the episodes and cameras that are there.",
            )

    def _require(self, kind: str, names: Iterable[str], known: Mapping[str, Any]) -> None:
        for name in names:
            if name not in known:
                raise DatasetError(f"{self.path} has no {kind} {name!r}.", choices_hint(name, known))

    @abstractmethod
    def _episode(self, index: int) -> Episode: ...


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{number}" for number in range(count)]
