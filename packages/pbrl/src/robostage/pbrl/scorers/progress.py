"""Our scorer: how far a video has followed the references, held back while the scene is not as they leave it.

Following the references is mostly following the arm. The end state asks what the arm has achieved.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import uniform_filter1d

from robostage.pbrl.sampling import with_initial_value
from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.end_state import EndState, cell_map
from robostage.pbrl.scorers.patch_matching import as_grid
from robostage.pbrl.scorers.progress_v1 import ProgressV1
from robostage.pbrl.scorers.registration import Background, moved_back
from robostage.pbrl.scorers.screening import ends_otherwise

_END_SHARE = 0.25  # of the progress is given only for the end state
_FALSE_END_COST = 0.5  # the further share that is lost by the last phase with nothing of the end state
_BEST_END = 1.1  # half of the references fit better than the usual one, and should not all tie
_CLEARLY_ENDED = 0.8
_PHASE_ERRORS = (0.015, 0.045)  # mean squared errors, of phases that are good enough and of those that are not
_SAMPLED_FRAMES = 9


class Progress(Scorer):
    uses_maps = uses_detail = True

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._context = context
        self._kept = np.flatnonzero(~ends_otherwise(references)).tolist()
        references = [references[number] for number in self._kept]
        self._follower = ProgressV1(references, context)
        # Closeness to the mean last frame credits the arm's pose, so it is used only as far as the phases fail.
        self._goal_weight = self._follower.goal_weight * np.interp(self._follower.phase_error, _PHASE_ERRORS, (0, 1))
        self._end = EndState(references) if len(references) > 1 else None
        samples = [reference.spread(_SAMPLED_FRAMES).maps for reference in references]
        stacked = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
        self._background = Background(stacked["pixels"])
        self._usual = {name: np.median(as_grid(cells), axis=0) for name, cells in stacked.items()}

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        without = self._kept.index(without) if without in self._kept else None
        shift = self._background.shift_of(episode.spread(_SAMPLED_FRAMES).maps["pixels"])
        phase, closeness = self._follower.estimates(self._registered(episode, shift), without)
        if self._end is not None and self._end.trust:
            distances = [self._end.distances(cell_map(part), without) for part in self._registered(episode, shift)]
            held = _held_to_the_end_state(phase, self._end.reached(np.concatenate(distances)))
            phase += self._end.trust * (held - phase)
        progress = phase + self._goal_weight * (closeness - phase)
        return with_initial_value(uniform_filter1d(progress, self._context, mode="nearest")[None])

    def _registered(self, episode: Features, shift: tuple[float, float]) -> Iterator[Features]:
        for part in episode.parts():
            maps = dict(part.maps)
            for name in self._usual if any(shift) else ():
                grids = as_grid(maps[name])
                # A blend of two cells' features looks like neither, so the encoder's maps move by whole cells.
                by = shift if name == "pixels" else np.round(np.multiply(shift, grids.shape[1])) / grids.shape[1]
                maps[name] = moved_back(grids, by, self._usual[name]).reshape(maps[name].shape)
            yield Features(part.pooled, maps)


def _held_to_the_end_state(phase: np.ndarray, reached: np.ndarray) -> np.ndarray:
    reached = reached.clip(0, _BEST_END)
    # In its last phases a video should be reaching the end state. If it is not, the arm is going through the motions.
    expected = np.clip(1 - (1 - phase) / _END_SHARE, 0, 1)
    held = phase * (1 - _END_SHARE * (1 - reached)) * (1 - _FALSE_END_COST * np.maximum(expected - reached, 0))
    # A scene that is clearly finished is finished, by whatever way it was reached.
    sureness = np.clip((reached - _CLEARLY_ENDED) / (1 - _CLEARLY_ENDED), 0, 1) ** 2
    return held + sureness * np.maximum(reached - held, 0)
