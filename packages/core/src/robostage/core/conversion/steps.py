"""What a conversion keeps of each step besides its columns: when it was, and its task."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.core.episodes import Episode
from robostage.core.robot.recording import find_gaps, time_columns


def ticks_of(episode: Episode) -> np.ndarray:
    """Each step's time in whole periods, from 0. They are one apart, except where the timestamps have a gap."""
    periods = np.ones(episode.length, np.int64)
    if gaps := list(find_gaps(episode)):
        intervals = np.diff(episode.column(time_columns(episode.source)[0]).ravel().astype(np.float64))
        periods[gaps] = np.round(intervals[np.subtract(gaps, 1)] / np.median(intervals))
    return periods.cumsum() - 1


@dataclass(frozen=True, eq=False)
class Steps:
    """`texts` has each step's text for those columns that count into the tasks, by their name in the output."""

    ticks: np.ndarray
    texts: dict[str, list[str]]

    @classmethod
    def of(cls, episode: Episode, annotations: Iterable[tuple[str, str]], fps: float | None) -> Self:
        found = {name: episode.step_tasks(column) for name, column in (("task_index", "task_index"), *annotations)}
        ticks = ticks_of(episode) if fps else np.arange(episode.length)  # with no rate, no time is written
        return cls(ticks, {name: texts for name, texts in found.items() if texts})

    @property
    def frames(self) -> int:
        """Of the episode's video. lerobot finds a frame by its time, so the video holds still through a gap."""
        return int(self.ticks[-1]) + 1

    def checksum(self) -> int:
        """0 for even steps of one task."""
        is_plain = self.frames == len(self.ticks) and not self.texts
        return 0 if is_plain else zlib.crc32(json.dumps(self.texts).encode() + self.ticks.tobytes())
