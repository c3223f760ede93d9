"""How nearly a frame shows the state that all the references end in, judged by the few cells that fit it worst.

An average over the picture is mostly the arm, which reaches its last pose whether or not it holds anything. The worst
cells are those of an object that is still at its start, lies where no reference leaves it, or is missing from the hand.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import uniform_filter

from robostage.core.patch_distances import cell_distances, evenly_lit_patches, worst_cells
from robostage.pbrl.scorers.base import Features
from robostage.pbrl.scorers.patch_matching import as_grid

END, START = (1.0, 0.96), (0.0, 0.08)  # the phases of a reference whose frames show its end, and its start
_ON_THE_WAY = 0.8  # the share of a reference that is taken to be short of its end
_NEGLIGIBLE = 0.02  # the least scale, as a share of the distances on the way, since references can end almost alike
# The end state is ignored if the references' ends beat their earlier frames only 80% of the time, and trusted from 95%.
_TRUSTED_BETWEEN = (0.8, 0.95)
_TINY = 1e-9


def cell_map(features: Features) -> np.ndarray:
    """The encoder's finest map, as (frames, side, side, channels). Without it, patches of the evenly lit picture."""
    if "shallow" in features.maps:
        return as_grid(features.maps["shallow"])
    return evenly_lit_patches(as_grid(features.maps["pixels"]))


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
