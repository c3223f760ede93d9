"""What every scorer takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from robostage.pbrl.sampling import discounted_sums, gains


@dataclass(frozen=True)
class Features:
    """All that a scorer sees of a video. Slicing gives those of a part of it."""

    pooled: np.ndarray  # (frames, width): the encoder's own output
    maps: Mapping[str, np.ndarray] = field(default_factory=dict)  # each (frames, cells, channels)

    def __len__(self) -> int:
        return len(self.pooled)

    def __getitem__(self, frames: slice | np.ndarray) -> "Features":
        return Features(self.pooled[frames], {name: cells[frames] for name, cells in self.maps.items()})


class Scorer(ABC):
    """Made once from references of two frames or more; then `curves` may be called from several threads."""

    uses_maps = False

    @abstractmethod
    def __init__(self, references: Sequence[Features], context: int = 3) -> None: ...

    @abstractmethod
    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        """Progress as float64 (estimates, 1 + frames), opening with the value before the first frame.

        A segment gets the best score that any row gives it. The reference numbered `without` has no say.
        """


def segment_scores(curves: np.ndarray, target: str, length: int, gamma: float) -> np.ndarray:
    """For each start, how far a segment advances (`gain`) or its discounted mean progress (`level`)."""
    if target == "gain":
        return gains(curves, length).max(axis=0)
    # Dividing by a whole segment's discounts makes a short one score less, as its true return does.
    whole = np.sum(float(gamma) ** np.arange(length))
    return np.max([discounted_sums(curve[1:], length, gamma) for curve in curves], axis=0) / whole
