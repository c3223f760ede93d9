"""A robot's states and actions without their pictures, and the places where rows were lost."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource

_GAP = 1.9  # usual steps. One lost row makes 2, and a real arm's jitter stays well below that.


def time_columns(source: EpisodeSource) -> list[str]:
    return [name for name in ("timestamp", "timestamps") if name in source.columns and source.width(name) == 1][:1]


def find_gaps(episode: Episode) -> tuple[int, ...]:
    """The rows that come after lost ones. Timestamps that do not advance say nothing."""
    for name in time_columns(episode.source) if episode.length > 3 else ():
        steps = np.diff(episode.column(name).ravel().astype(np.float64))
        # Nearly every episode is even, which its extremes show more quickly than its median.
        if steps.max() > _GAP * steps.min() and (usual := np.median(steps)) > 0:
            return tuple((np.flatnonzero(steps > _GAP * usual) + 1).tolist())
    return ()


@dataclass(frozen=True, eq=False)
class Recording:
    """Stretches of unbroken motion, end to end. `stretch` numbers each row's."""

    states: np.ndarray
    actions: np.ndarray
    stretch: np.ndarray

    @classmethod
    def of(cls, stretches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Self:
        states, actions = zip(*stretches, strict=True)
        numbers = np.repeat(np.arange(len(actions)), [len(each) for each in actions])
        return cls(np.concatenate(states), np.concatenate(actions), numbers)

    def followed(self, steps: int) -> np.ndarray:
        """The rows whose stretch goes on for `steps` more."""
        return np.flatnonzero(self.stretch[steps:] == self.stretch[: max(len(self.stretch) - steps, 0)])
