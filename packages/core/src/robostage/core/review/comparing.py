"""The pairs of clips that a person is asked about, with those first that the scorer is least sure of."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.labels.marks import Clip
from robostage.core.pairs import SavedPairs
from robostage.core.review.datasets import ReviewedDataset

_USUAL_STEPS = 32  # of a segment in `robostage pbrl build`
_MOST_EPISODES, _DRAWN = 60, 400


class Shown(NamedTuple):
    dataset: ReviewedDataset
    number: int
    start: int
    end: int

    def clip(self) -> Clip:
        return Clip(self.number, self.start, self.end, self.dataset.store.digests.of(self.number) or "")


def least_sure_first(scores: np.ndarray) -> np.ndarray:
    """Of pairs that are equally close, those come first in which more happens."""
    return np.lexsort((-np.abs(scores).sum(axis=1), np.abs(scores[:, 0] - scores[:, 1]).round(2)))


class ScoredPairs:
    """What `robostage pbrl build` saved. `pools` are its two datasets."""

    def __init__(self, saved: SavedPairs, pools: Sequence[ReviewedDataset]) -> None:
        self._saved, self._pools = saved, pools
        arrays = saved.arrays("episodes.npz")
        ends = [arrays["episode_ends"], arrays.get("episode_ends_2", arrays["episode_ends"])]
        self._lengths = [np.diff(each, prepend=0) for each in ends]
        self._curves = functools.cache(self._read_curves)

    def pairs(self) -> Iterator[tuple[Shown, Shown]]:
        queries, steps = self._saved.arrays("queries.npz"), self._saved.manifest["settings"]["pairs"]["sequence_length"]
        trims = [self._saved.trims(side) for side in (0, 1)]

        def shown(side: int, place: int, start: int) -> Shown:
            number = self._saved.manifest["pools"][side]["episodes"][place]
            first = trims[side].get(number, (0, 0))[0] + start
            return Shown(self._pools[side], number, first, first + min(steps, int(self._lengths[side][place])))

        for row in queries["indices"][least_sure_first(queries["scores"])]:
            pair = shown(0, *row[:2].tolist()), shown(1, *row[2:].tolist())
            if all(each.number in each.dataset.ids for each in pair):
                yield pair

    def progress(self, dataset: ReviewedDataset, number: int, length: int) -> np.ndarray | None:
        if dataset not in self._pools or (table := self._curves(self._pools.index(dataset))) is None:
            return None
        rows = (table["episode_index"] == number) & (table["frame_index"] < length)
        curve = np.full(length, np.nan)
        curve[table["frame_index"][rows]] = table["progress_sparse"][rows]
        return curve if np.isfinite(curve).any() else None

    def _read_curves(self, side: int) -> dict[str, np.ndarray] | None:
        import pyarrow.parquet as pq

        if (file := f"progress_{side + 1}.parquet") not in self._saved.manifest["files"]:
            return None
        if not self._saved.is_intact(file):
            raise DatasetError(f"{self._saved.folder / file} is missing or damaged.", "Build the pairs again.")
        table = pq.read_table(self._saved.folder / file)
        return {name: table[name].to_numpy() for name in table.column_names}


def roughly_scored_pairs(dataset: ReviewedDataset) -> list[tuple[Shown, Shown]]:
    """Clips of one task each, by the progress that the checks estimate. Without that, their order is random."""
    rng, measured = np.random.default_rng(0), dataset.survey.measured
    sound = [number for number in measured if number not in dataset.findings.faults()]
    sound.sort(key=lambda number: measured[number].task)
    first = int(rng.integers(max(len(sound) - _MOST_EPISODES, 0) + 1))
    curves = {number: dataset.rough_progress(number) for number in sound[first : first + _MOST_EPISODES]}
    pairs, scores = [], []
    for _ in range(_DRAWN if len(curves) > 1 else 0):
        numbers = rng.choice(list(curves), 2, replace=False).tolist()
        if measured[numbers[0]].task == measured[numbers[1]].task:
            lengths = [measured[number].sampled.length for number in numbers]
            starts = [int(rng.integers(max(length - _USUAL_STEPS, 0) + 1)) for length in lengths]
            one, other = (
                Shown(dataset, n, start, min(start + _USUAL_STEPS, length))
                for n, start, length in zip(numbers, starts, lengths, strict=True)
            )
            pairs.append((one, other))
            scores.append(
                [
                    0 if (curve := curves[each.number]) is None else curve[each.end - 1] - curve[each.start]
                    for each in (one, other)
                ]
            )
    return [pairs[place] for place in least_sure_first(np.array(scores).reshape(-1, 2))]
