"""One episode's numbers, and their retiming around any lost rows."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from robostage.core.retime.retimer import Retimed, Retimer, Seed, Speeds
from robostage.core.retime.settings import RetimeSettings
from robostage.core.robot.speeds import Auto, Speed, top_speed
from robostage.core.scan import Scan


@dataclass(frozen=True, slots=True)
class Demonstration:
    """One episode without its pixels. With `query_points`, its states are those points."""

    number: int  # the dataset's own
    prompt: str
    states: np.ndarray  # (T, state_dim) float32
    actions: np.ndarray  # (T, action_dim) float32
    pictures: int = 0  # a checksum that tells its videos from others
    gaps: tuple[int, ...] = ()  # the steps that come after lost rows
    rows: np.ndarray | None = None  # the dataset's row for each step, if it was resampled

    def stretches(self) -> list[tuple[int, int]]:
        """The first step and the end of each unbroken stretch."""
        return list(pairwise([0, *self.gaps, len(self.actions)]))

    def row(self, step: int) -> int:
        return step if self.rows is None else int(self.rows[step])

    def step_at(self, row: int) -> int:
        return row if self.rows is None else int(self.rows.searchsorted(row))


class EpisodeRetimer:
    """`Retimer` for an episode that may have gaps. A chunk ends at one, as it does at the episode's end.

    The speed auto needs the episode's `profile`.
    """

    def __init__(self, episode: Demonstration, settings: RetimeSettings, profile: np.ndarray | None = None) -> None:
        self._firsts = [0, *episode.gaps]
        self._profiles = [] if profile is None else np.split(profile, episode.gaps)
        self.stretches = [Retimer(episode.actions[first:end], settings) for first, end in episode.stretches()]

    def chunk(self, start: int, speed: Speed, horizon: int, rng: Seed) -> Retimed:
        first = self._firsts[place := bisect_right(self._firsts, start) - 1]
        chunk = self.stretches[place].chunk(start - first, self._speeds(place, speed), horizon, rng)
        return replace(chunk, times=chunk.times + first) if first else chunk

    def whole(self, speed: Speed, rng: Seed = 0, *, phase: float = 0) -> list[Retimed]:
        """Each stretch, with its own times from 0."""
        return [each.episode(self._speeds(place, speed), rng, phase=phase) for place, each in enumerate(self.stretches)]

    def _speeds(self, place: int, speed: Speed) -> Speeds:
        return np.minimum(self._profiles[place], top_speed(speed)) if isinstance(speed, Auto) else speed


def scanned_demonstrations(scan: Scan, prompts: dict[str, str]) -> list[Demonstration]:
    """From a scan of the action and then the state. `prompts` has each task's."""
    actions, states = scan.columns
    ends = np.cumsum(scan.lengths).tolist()
    each = zip(scan.numbers, scan.tasks, scan.pictures, scan.gaps, scan.lengths, ends, strict=True)
    return [
        Demonstration(
            number, prompts[task], states[end - length : end], actions[end - length : end], pictures, tuple(gaps)
        )
        for number, task, pictures, gaps, length, end in each
    ]
