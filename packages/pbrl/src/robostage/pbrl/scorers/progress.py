"""Our scorer. It tracks the phase of the task, and lowers the result until the scene looks as the references leave it.

The phase mostly follows the arm, which moves alike in a success and a failure. The end state shows what it achieved.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.end_state import EndState, cell_map
from robostage.pbrl.scorers.patch_matching import as_grid
from robostage.pbrl.scorers.phases import PhaseScorer, blended_curve
from robostage.pbrl.scorers.registration import Background, moved_back
from robostage.pbrl.scorers.screening import ends_otherwise

_END_SHARE = 0.25  # this share of the progress is given only for reaching the end state
_FALSE_END_COST = 0.5  # a video that is in the last phase and far from the end state loses this share too
_BEST_END = 1.1  # above 1, since half of the references end better than the median one and should not all tie
_CLEARLY_ENDED = 0.8
_PHASE_ERRORS = (0.015, 0.045)  # the mean squared errors at which the phases are fully trusted, and least trusted
_SAMPLED_FRAMES = 9


class ProgressScorer(Scorer):
    uses_detail = True

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._context = context
        self._kept = np.flatnonzero(~ends_otherwise(references)).tolist()
        references = [references[number] for number in self._kept]
        self._phases = PhaseScorer(references, context)
        # Closeness to the mean last frame rewards the arm's pose, so it counts only where the phases are unreliable.
        self._goal_weight = self._phases.goal_weight * np.interp(self._phases.phase_error, _PHASE_ERRORS, (0, 1))
        self._end = EndState(references) if len(references) > 1 else None
        samples = [reference.spread(_SAMPLED_FRAMES).maps for reference in references]
        stacked = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
        self._background = Background(stacked["pixels"])
        self._usual = {name: np.median(as_grid(cells), axis=0) for name, cells in stacked.items()}

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        without = self._kept.index(without) if without in self._kept else None
        shift = self._background.shift_of(episode.spread(_SAMPLED_FRAMES).maps["pixels"])
        phase, closeness = self._phases.estimates(self._registered(episode, shift), without)
        if self._end is not None and self._end.trust:
            distances = [self._end.distances(cell_map(part), without) for part in self._registered(episode, shift)]
            held = _held_to_the_end_state(phase, self._end.reached(np.concatenate(distances)))
            phase += self._end.trust * (held - phase)
        return blended_curve(phase, closeness, self._goal_weight, self._context)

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
    # In the last phases the scene should approach the end state. If it does not, the arm has probably lost the object.
    expected = np.clip(1 - (1 - phase) / _END_SHARE, 0, 1)
    held = phase * (1 - _END_SHARE * (1 - reached)) * (1 - _FALSE_END_COST * np.maximum(expected - reached, 0))
    # A scene that clearly shows the end state gets full progress, even if it got there in another way.
    sureness = np.clip((reached - _CLEARLY_ENDED) / (1 - _CLEARLY_ENDED), 0, 1) ** 2
    return held + sureness * np.maximum(reached - held, 0)
