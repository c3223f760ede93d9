"""A dataset at other speeds, as a view that a conversion can write."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from robostage.core.episodes import ColumnSpec, Episode, EpisodeSource, Note
from robostage.core.fingerprints import fingerprint
from robostage.core.progress import say
from robostage.core.recorded_policy import AUTO_COLUMN, SPEED_COLUMN, speed_columns
from robostage.core.retime.dataset import DatasetRetimer
from robostage.core.robot.recording import time_columns
from robostage.core.robot.speeds import Speed, speed_prompt, stored_speed, top_speed
from robostage.core.roles import unused_commands

_OF_THE_END = ("reward", "done", "success", "is_last", "is_terminal", "truncated")


class _Copy(NamedTuple):
    number: int
    stretch: int
    speed: Speed
    phase: float


class RetimedSource(EpisodeSource):
    """A speed of n skips frames, so each episode has n copies, which between them begin a step at every frame."""

    def __init__(
        self, whole: EpisodeSource, retimer: DatasetRetimer, speeds: Sequence[Speed], action: str, instruction: str
    ) -> None:
        self.instruction = instruction
        self.whole, self.retimer, self.action, self.names_speed = whole, retimer, action, len(speeds) > 1
        self.format, self.path, self.fps, self.cameras = whole.format, whole.path, whole.fps, whole.cameras
        self.names, self.random_access, self.info = whole.names, whole.random_access, getattr(whole, "info", {})
        if others := unused_commands(whole, action):
            say(f"Only {action} is retimed, so {', '.join(others)} would be wrong, and are left out.")
        dropped = {*others, *whole.joined.get(action, ()), *time_columns(whole)}
        self.columns = {name: spec for name, spec in whole.columns.items() if name not in dropped} | {
            action: ColumnSpec((whole.width(action),), "float32"),
            SPEED_COLUMN: ColumnSpec((), "float32"),
            AUTO_COLUMN: ColumnSpec((), "bool"),
        }
        self._copies = [
            _Copy(number, stretch, speed, copy / math.ceil(top_speed(speed)))
            for number, episode in retimer.episodes.items()
            for speed in speeds
            for copy in range(math.ceil(top_speed(speed)))
            for stretch in range(len(episode.gaps) + 1)
        ]
        self.indices = range(len(self._copies))

    @property
    def notes(self) -> dict[str, list[Note]]:
        return self.whole.notes

    def _episode(self, index: int) -> Episode:
        return _RetimedEpisode(self, self._copies[index])


class _RetimedEpisode(Episode):
    source: RetimedSource

    def __init__(self, source: RetimedSource, copy: _Copy) -> None:
        self._whole, self._copy = source.whole._episode(copy.number), copy
        super().__init__(source, copy.number, split=self._whole.split)
        retimed = source.retimer.retimer(copy.number, copy.speed).whole(copy.speed, phase=copy.phase)[copy.stretch]
        first, end = source.retimer.episodes[copy.number].stretches()[copy.stretch]
        self._actions = retimed.actions
        self._rows = np.minimum(first + retimed.times[:-1].round(6).round().astype(int), end - 1)
        self._last_rows = np.maximum(np.append(self._rows[1:], end) - 1, self._rows)

    @property
    def length(self) -> int:
        return len(self._rows)

    @property
    def task(self) -> str:
        return self._told(self._whole.task)

    def step_tasks(self, column: str = "task_index") -> list[str] | None:
        return (texts := self._whole.step_tasks(column)) and [self._told(texts[row]) for row in self._rows]

    @property
    def metadata(self) -> Mapping[str, Any]:
        # A simulator's starting state is that of the first row.
        kept = {key: value for key, value in self._whole.metadata.items() if key != "start" or not self._rows[0]}
        return kept | {"speed": stored_speed(self._copy.speed)}

    def probe_camera(self, camera: str) -> int:
        return self._whole.probe_camera(camera)

    def encoded_frames(self, camera: str) -> Iterator[bytes | memoryview] | None:
        if (stored := self._whole.encoded_frames(camera)) is None:
            return None
        return itertools.chain.from_iterable(map(itertools.repeat, stored, np.bincount(self._rows)))

    def _told(self, task: str) -> str:
        task = task if task.strip() else self.source.instruction
        return speed_prompt(task, self._copy.speed) if self.source.names_speed else task

    def _column(self, name: str) -> np.ndarray:
        if name == self.source.action:
            return self._actions
        if name in (told := speed_columns(self._copy.speed)):
            return np.full(self.length, told[name])
        # What a step leads to is in the last of its rows, so that the episode's end is never skipped.
        return self._whole.column(name)[self._last_rows if name.endswith(_OF_THE_END) else self._rows]

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        rows, counts = np.unique(self._rows[indices], return_counts=True)
        return itertools.chain.from_iterable(map(itertools.repeat, self._whole.iter_frames(camera, rows), counts))

    def _camera_fingerprint(self, camera: str) -> str:
        return fingerprint([self._whole.camera_fingerprint(camera), self._rows.tolist()])
