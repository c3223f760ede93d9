"""From saved pairs to training samples. The pairs give episodes and frames, and their datasets give the rest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robostage.core import open_dataset
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.labels.settings import Selection
from robostage.core.pairs import SavedPairs, Segments
from robostage.core.roles import find_column
from robostage.train.configs import TrainConfig
from robostage.train.data import Loader
from robostage.train.rollouts.dataset import RolloutDataset, Segment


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
        self._datasets = {Path(loader.demos.source.path).resolve(): RolloutDataset(loader, is_demonstrations=True)}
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

    def draw_speed(self, rng: np.random.Generator) -> float:
        return self._config.data.speed_at(rng.random())

    def _dataset(self, saved: SavedPairs, side: int) -> RolloutDataset:
        source = self._unchanged_source(saved, side)
        if (path := Path(source.path).resolve()) not in self._datasets:
            # The pairs name the episodes that count.
            selection = Selection(self._unpaired(source))
            self._datasets[path] = RolloutDataset.open(source, self._loader, len(self._saved), selection)
            self.notes.append(f"Paired data: {self._datasets[path].describe()}")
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


def _usable_pairs(datasets: Sequence[RolloutDataset], winners: Segments, losers: Segments) -> list[Pair]:
    def segments(side: Segments) -> list[Segment]:
        rows = np.column_stack([side.pools, side.episodes, side.starts, side.starts + side.lengths]).tolist()
        return [datasets[dataset].segment(*place) for dataset, *place in rows]

    pairs = map(Pair, segments(winners), segments(losers))
    return [pair for pair in pairs if all(side.end > side.start for side in pair)]
