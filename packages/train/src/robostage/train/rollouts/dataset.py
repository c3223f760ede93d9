"""A dataset of rollouts, seen through the transforms of the run that learns from it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.labels.settings import Selection
from robostage.core.recorded_policy import SPEED_COLUMN, interventions
from robostage.core.robot.speeds import FASTEST, SLOWEST
from robostage.train.checkpoint import STATISTICS_FILE
from robostage.train.data import Demonstrations, Loader, Statistics
from robostage.train.data.samples import Sample
from robostage.train.model import BaseWeights

_WHOLE_DATASET: dict[str, Any] = {
    "episodes": None,
    "exclude_episodes": (),
    "tasks": None,
    "extra_repo_ids": (),
    "weights": (),
    "held_out_share": 0,
}


class RolloutDataset:
    def __init__(self, loader: Loader, *, is_demonstrations: bool = False) -> None:
        self.loader, demos = loader, loader.demos
        usable = set(loader.split.train)
        self.episodes = {episode.number: episode for episode in demos.episodes if episode.number in usable}
        self._first_rows = {number: demos.config.first_row(number) for number in self.episodes}
        # A run takes its own demonstrations to be at 1x, and must not take them for anything else in a pair.
        self.has_speeds = SPEED_COLUMN in demos.source.columns and not is_demonstrations
        self._speeds = {number: self._read_speeds(number) for number in self.episodes if self.has_speeds}

    @classmethod
    def open(cls, source: EpisodeSource, run: Loader, among: int, selection: Selection | None = None) -> Self:
        """One of `among` datasets that share the run's cache. With no `selection`, its labels and the checks decide."""
        own = run.demos.config
        # A failure is as much needed as a success.
        labels = {"labels": None, "selection": selection, "leave_out": ("faults",), "auto": {"profile": None}}
        place = {"repo_id": source.path, "robot_file": None, "cache_mb": own.cache_mb // among}
        demos = Demonstrations.open_like(own, run.demos.source.path, own.updated(_WHOLE_DATASET | labels | place))
        return cls(Loader(demos, run.transforms, batch_size=1, seed=0))

    def describe(self) -> str:
        speeds = f"recorded at the speeds in {SPEED_COLUMN!r}" if self.has_speeds else "taken to be at 1x"
        return f"{self.loader.demos.describe()}; {speeds}"

    def rows(self, number: int) -> np.ndarray:
        """For each of an episode's steps, its row in the episode as it is stored."""
        return self._first_rows[number] + self._kept_rows(number)

    def speeds(self, number: int) -> np.ndarray:
        """The speed that each step was recorded at."""
        return self._speeds[number] if self.has_speeds else np.ones(len(self.episodes[number].actions))

    def interventions(self, number: int) -> np.ndarray:
        """Whether a person was in control at each step."""
        return interventions(self.loader.demos.handle(number))[self._kept_rows(number)]

    def segment(self, number: int, first_row: int, end_row: int) -> "Segment":
        """It is empty if the run does not train on that episode."""
        if (episode := self.episodes.get(number)) is None:
            return Segment(self, number, 0, 0)
        trimmed, steps = self._first_rows[number], len(episode.actions)
        return Segment(
            self, number, *(min(episode.step_at(max(row - trimmed, 0)), steps) for row in (first_row, end_row))
        )

    def sample(self, segment: "Segment", frame: int, speed: float, rng: np.random.Generator, training: bool) -> Sample:
        """The chunk at `frame`, retimed from the speed that it was recorded at to `speed`."""
        recorded = float(self.speeds(segment.episode)[frame])
        sample = self.loader.maker.make(self.episodes[segment.episode], frame, (speed / recorded,), rng, training)
        sample.speeds = (speed,)
        # Nothing is known of what follows the segment.
        sample.chunks = [replace(one, valid=one.valid & (one.times[:-1] < segment.end)) for one in sample.chunks]
        return sample

    def _kept_rows(self, number: int) -> np.ndarray:
        episode = self.episodes[number]
        return np.arange(len(episode.actions)) if episode.rows is None else episode.rows

    def _read_speeds(self, number: int) -> np.ndarray:
        episode, wanted = self.loader.demos.handle(number), self.loader.demos.config.speeds
        # Rounding undoes float32, so that a rollout at one of the run's own speeds is copied and not resampled.
        speeds = episode.column(SPEED_COLUMN).astype(np.float64).reshape(episode.length, -1).round(6)
        least, most = max(wanted) / FASTEST, min(wanted) / SLOWEST
        if speeds.shape[1] != 1 or not ((least <= speeds) & (speeds <= most)).all():
            raise DatasetError(
                f"In {episode}, column {SPEED_COLUMN!r} runs from {speeds.min():g} to {speeds.max():g}.",
                f"It must be the speed that the policy was told: for this run, one number from {least:g} to {most:g}.",
            )
        # A person who takes over moves as in a demonstration, whatever the policy was told.
        return np.where(self.interventions(number), 1.0, speeds[self._kept_rows(number), 0])


@dataclass(frozen=True, slots=True)
class Segment:
    dataset: RolloutDataset
    episode: int
    start: int
    end: int

    def sample(self, frame: int, speed: float, rng: np.random.Generator, training: bool = True) -> Sample:
        return self.dataset.sample(self, frame, speed, rng, training)


def require_same_statistics(base: BaseWeights | None, run: Loader) -> None:
    """Under other statistics the same weights are another policy, and not the one that made the rollouts."""
    if base is None or base.layout != "robostage" or not (own := base.file.with_name(STATISTICS_FILE)).is_file():
        return
    if Statistics.load(own).fingerprint() != run.transforms.statistics.fingerprint():
        raise SettingsError(
            f"{own.parent} was trained with other statistics than this run has, so it would act differently here.",
            f"Give the --data flags that trained it, or copy {own} over this run's, under assets/.",
        )
