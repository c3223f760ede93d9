"""From saved pairs to training samples. The pairs give episodes and frames, and their datasets give the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robostage.core import open_dataset
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.labels.settings import Selection
from robostage.core.pairs import SavedPairs, Segments
from robostage.core.recorded_policy import SPEED_COLUMN
from robostage.core.robot.speeds import FASTEST, SLOWEST
from robostage.core.roles import find_column
from robostage.train.checkpoint import STATISTICS_FILE
from robostage.train.configs import TrainConfig
from robostage.train.data import DataConfig, Demonstrations, Loader, Statistics
from robostage.train.data.samples import Sample
from robostage.train.model import BaseWeights


class PairedDataset:
    """One dataset of the pairs, seen through the run's own transforms."""

    def __init__(self, loader: Loader, *, is_demonstrations: bool) -> None:
        self.loader, demos = loader, loader.demos
        usable = set(loader.split.train)
        self.episodes = {episode.number: episode for episode in demos.episodes if episode.number in usable}
        self._first_rows = {number: demos.config.first_row(number) for number in self.episodes}
        # A run takes its own demonstrations to be at 1x, and must not take them for anything else in a pair.
        self.has_speeds = SPEED_COLUMN in demos.source.columns and not is_demonstrations
        self._speeds = {number: self._read_speeds(number) for number in self.episodes if self.has_speeds}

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
        episode = self.episodes[segment.episode]
        recorded = float(self._speeds[segment.episode][episode.row(frame)]) if self.has_speeds else 1.0
        sample = self.loader.maker.make(episode, frame, (speed / recorded,), rng, training)
        sample.speeds = (speed,)
        # The label says nothing of what follows the segment.
        sample.chunks = [replace(one, valid=one.valid & (one.times[:-1] < segment.end)) for one in sample.chunks]
        return sample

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
        return speeds[:, 0]


@dataclass(frozen=True, slots=True)
class Segment:
    dataset: PairedDataset
    episode: int
    start: int
    end: int

    def sample(self, frame: int, speed: float, rng: np.random.Generator, training: bool = True) -> Sample:
        return self.dataset.sample(self, frame, speed, rng, training)


class Pair(NamedTuple):
    winner: Segment
    loser: Segment


class Pairs:
    """All the pairs of a run, checked against their datasets. Nothing here reads a reward or a success flag."""

    def __init__(self, config: TrainConfig, loader: Loader) -> None:
        config.pairs.require("folders", bool(config.pairs.folders), "the output of `robostage pbrl build`")
        config.data.require("shared_prefix", not config.data.shared_prefix, "off to train on pairs")
        config.require("objective", not config.data.query_points, "another, since rollouts have no point tracks")
        self._config, self._loader = config, loader
        self._datasets = {Path(loader.demos.source.path).resolve(): PairedDataset(loader, is_demonstrations=True)}
        self._saved = [SavedPairs.open(folder) for folder in config.pairs.folders]
        self.training: list[Pair] = []
        self.validation: list[Pair] = []
        self.notes: list[str] = []
        for saved in self._saved:
            datasets = [self._dataset(saved, side) for side in (0, 1)]
            winners, losers = saved.winners_and_losers()
            usable = _usable_pairs(datasets, winners, losers)
            self.training += usable
            self.validation += _usable_pairs(datasets, *saved.winners_and_losers(validation=True))
            votes = "video" if saved.manifest["settings"]["video"] else "rewards"
            unused = len(winners) - len(usable)
            left_out = f"; {unused:,} more have an episode that this run does not train on" if unused else ""
            self.notes.append(f"Pairs: {len(usable):,} from {saved.folder}, voted by {votes}{left_out}")
        if not self.training:
            raise DatasetError(
                f"No pair in {', '.join(config.pairs.folders)} prefers one of two episodes that this run trains on.",
                "Build more pairs, or hold fewer episodes out.",
            )

    def identity(self) -> dict[str, Any]:
        return {"labelled_pairs": [[saved.manifest["inputs"], saved.manifest["files"]] for saved in self._saved]}

    def check_base(self, base: BaseWeights | None) -> None:
        """Under other statistics the same weights are another policy, and not the one that made the rollouts."""
        own = None if base is None else base.file.with_name(STATISTICS_FILE)
        if own is None or not own.is_file() or base is None or base.layout != "robostage":
            return
        if Statistics.load(own).fingerprint() != self._loader.transforms.statistics.fingerprint():
            raise SettingsError(
                f"{own.parent} was trained with other statistics than this run has, so it would act differently here.",
                f"Give the --data flags that trained it, or copy {own} over this run's, under assets/.",
            )

    def draw_speed(self, rng: np.random.Generator) -> float:
        return self._config.data.speed_at(rng.random())

    def _dataset(self, saved: SavedPairs, side: int) -> PairedDataset:
        source = self._unchanged_source(saved, side)
        if (path := Path(source.path).resolve()) not in self._datasets:
            own = self._loader.demos
            demos = Demonstrations.open_like(
                own.config, own.source.path, _config_for(source, own.config, len(self._saved), self._unpaired(source))
            )
            loader = Loader(demos, self._loader.transforms, batch_size=1, seed=0)
            dataset = self._datasets[path] = PairedDataset(loader, is_demonstrations=False)
            speeds = f"recorded at the speeds in {SPEED_COLUMN!r}" if dataset.has_speeds else "taken to be at 1x"
            self.notes.append(f"Paired data: {demos.describe()}; {speeds}")
        return self._datasets[path]

    def _unpaired(self, source: EpisodeSource) -> tuple[int, ...]:
        """The episodes that no pool has, such as damaged ones that were dropped."""
        pools = [pool for saved in self._saved for pool in saved.manifest["pools"]]
        own = [pool for pool in pools if Path(pool["path"]).resolve() == source.path.resolve()] or pools
        return tuple(sorted(set(source.indices).difference(*(pool["episodes"] for pool in own))))

    def _unchanged_source(self, saved: SavedPairs, side: int) -> EpisodeSource:
        """The dataset where the pairs say that it is or, if it has gone from there, any given one that is the same."""
        recorded, demos = Path(saved.manifest["pools"][side]["path"]), self._loader.demos
        others = [demos.source.path, *map(Path, self._config.pairs.datasets)]
        refusals = []
        for path in [recorded] if recorded.exists() else others:
            source = open_dataset(path)
            # The pairs keep a copy of the actions, which may be another column than the one that the policy learns.
            for column in dict.fromkeys([find_column(source, "action"), demos.config.action_column]):
                if column is not None and column in source.columns:
                    try:
                        saved.require_unchanged(side, source, column)
                    except DatasetError as error:
                        refusals.append(error)
                    else:
                        return source
        if not recorded.exists():
            raise DatasetError(
                f"The pairs in {saved.folder} were drawn from {recorded}, which is not there.",
                "Give the path of an unchanged copy with --pairs.datasets.",
            )
        raise refusals[0] if refusals else DatasetError(f"{recorded} has no actions.", "Pair datasets that have them.")


def _usable_pairs(datasets: Sequence[PairedDataset], winners: Segments, losers: Segments) -> list[Pair]:
    def segments(side: Segments) -> list[Segment]:
        rows = np.column_stack([side.pools, side.episodes, side.starts, side.starts + side.lengths]).tolist()
        return [datasets[dataset].segment(*place) for dataset, *place in rows]

    pairs = map(Pair, segments(winners), segments(losers))
    return [pair for pair in pairs if all(side.end > side.start for side in pair)]


def _config_for(source: EpisodeSource, data: DataConfig, share: int, left_out: tuple[int, ...]) -> DataConfig:
    """The run's settings, for all the episodes of another dataset."""
    whole: dict[str, Any] = {
        "episodes": None,
        "exclude_episodes": (),
        "tasks": None,
        "extra_repo_ids": (),
        "weights": (),
    }
    # The pairs name the episodes that count, and a failure is as much needed as a success.
    whole |= {"labels": None, "selection": Selection(left_out), "auto": {"profile": None}}
    return data.updated(
        whole | {"repo_id": source.path, "robot_file": None, "held_out_share": 0, "cache_mb": data.cache_mb // share}
    )
