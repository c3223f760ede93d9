"""How nearly a frame shows the state that all the references end in, judged by the few cells that fit it worst.

An average over the picture is mostly the arm, which reaches its last pose whether or not it holds anything. The worst
cells are those of an object that is still at its start, lies where no reference leaves it, or is missing from the hand.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import uniform_filter

from robostage.pbrl.scorers.base import Features
from robostage.pbrl.scorers.patch_matching import as_grid, patches

END, START = (1.0, 0.96), (0.0, 0.08)  # the phases of a reference whose frames show its end, and its start
_WORST_CELLS = 4
_REACH = 1 / 8  # of a side: how far from a cell its match may lie
_ON_THE_WAY = 0.8  # the share of a reference that is taken to be short of its end
_NEGLIGIBLE = 0.02  # the least scale, as a share of the distances on the way, since references can end almost alike
# The end state is ignored if the references' ends beat their earlier frames only 80% of the time, and trusted from 95%.
_TRUSTED_BETWEEN = (0.8, 0.95)
_TINY = 1e-9


def cell_map(features: Features) -> np.ndarray:
    """The encoder's finest map, as (frames, side, side, channels). Without it, patches of the evenly lit picture."""
    if "shallow" in features.maps:
        return as_grid(features.maps["shallow"])
    pixels = features.maps["pixels"].astype(np.float32) + 1
    return patches(np.sqrt(pixels / np.median(pixels, axis=1, keepdims=True)))


def cell_distances(frames: np.ndarray, bank: np.ndarray) -> np.ndarray:
    """Each cell's squared distance to its nearest match in each group, as (frames, cells, groups).

    `frames` is (frames, side, side, channels), and `bank` is (groups, frames, side, side, channels).
    """
    side = frames.shape[1]
    reach = round(_REACH * side)
    known = np.concatenate([-2 * bank, (bank**2).sum(axis=-1, keepdims=True)], axis=-1)
    known = np.ascontiguousarray(known.transpose(2, 3, 1, 0, 4))
    # With a 1 appended to the query, one product gives the squared distance less the query's own norm.
    queries = np.ascontiguousarray(np.concatenate([frames, np.ones_like(frames[..., :1])], -1).transpose(1, 2, 3, 0))
    near = [slice(max(place - reach, 0), place + reach + 1) for place in range(side)]
    found = np.empty((side, side, len(bank), len(frames)), np.float32)
    for row, column in np.ndindex(side, side):
        products = known[near[row], near[column]].reshape(-1, known.shape[-1]) @ queries[row, column]
        products.reshape(-1, len(bank), len(frames)).min(axis=0, out=found[row, column])
    norms = (frames**2).sum(axis=-1).reshape(len(frames), -1, 1)
    return np.maximum(found.reshape(side**2, len(bank), -1).transpose(2, 0, 1) + norms, 0)


def worst_cells(distances: np.ndarray) -> np.ndarray:
    """The mean of the largest few along the last axis."""
    return np.partition(distances, -_WORST_CELLS, axis=-1)[..., -_WORST_CELLS:].mean(axis=-1)


class EndState:
    """Made from two references or more. Each is compared with the others, which sets every scale."""

    def __init__(self, references: Sequence[Features]) -> None:
        self._bank = np.stack([cell_map(video.at(phases)) for phases in (END, START) for video in references])
        phases = (*np.linspace(0, _ON_THE_WAY, 9), *END)
        own = [
            _beyond_layout(self.distances(cell_map(video.at(phases)), number))
            for number, video in enumerate(references)
        ]
        usual = np.mean([each[-len(END) :] for each in own], axis=(0, 1))
        # A cell counts for less where the references' ends differ, such as around an arm that stops anywhere.
        least = _NEGLIGIBLE * float(np.median([worst_cells(each[: -len(END)]) for each in own]))
        self._scale = uniform_filter(usual.reshape(self._bank.shape[2:4]), 3).ravel() + max(usual.mean(), least, _TINY)
        misfits = np.array([self._misfit(each) for each in own])
        on_the_way, at_end = misfits[:, : -len(END)], misfits[:, -len(END) :].mean(axis=1)
        self._on_the_way = float(np.median(on_the_way))
        self._span = max(self._on_the_way - float(np.median(at_end)), _TINY)
        # The trust, from 0 to 1, is low where the references end in many ways or the arm hides the object.
        self.trust = float(np.interp(np.mean(at_end < on_the_way.reshape(-1, 1)), _TRUSTED_BETWEEN, (0, 1)))

    def distances(self, cells: np.ndarray, without: int | None) -> np.ndarray:
        """Each cell's distance to the references' ends and to their starts, as (frames, cells, 2)."""
        found = cell_distances(cells, self._bank).reshape(len(cells), -1, 2, len(self._bank) // 2)
        return (found if without is None else np.delete(found, without, axis=-1)).min(axis=-1)

    def reached(self, distances: np.ndarray) -> np.ndarray:
        """From a whole video's `distances`: 0 for a frame like a reference's middle, and 1 for one like its end."""
        return (self._on_the_way - self._misfit(_beyond_layout(distances))) / self._span

    def _misfit(self, distances: np.ndarray) -> np.ndarray:
        return np.log1p(worst_cells(distances / self._scale))


def _beyond_layout(distances: np.ndarray) -> np.ndarray:
    """The distances to the end, less what never fits in this video: its own layout, lighting or extra objects."""
    return distances[..., 0] - distances.min(axis=(0, 2))
