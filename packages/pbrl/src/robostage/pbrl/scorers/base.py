"""What every scorer takes and gives."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import threadpool_limits

from robostage.core.devices import usable_cores
from robostage.core.prefetch import prefetch
from robostage.pbrl.scorers.dead_frames import without_dead_progress
from robostage.pbrl.segments.sampling import discounted_sums, gains

_MOST_THREADS, _FRAMES_AT_ONCE = 8, 192


@dataclass(frozen=True)
class Features:
    """All that a scorer sees of a video. Slicing it gives the features of some of its frames."""

    pooled: np.ndarray  # (frames, width): the encoder's own output
    maps: Mapping[str, np.ndarray] = field(default_factory=dict)  # by name: (frames, cells, channels)

    def __len__(self) -> int:
        return len(self.pooled)

    def __getitem__(self, frames: slice | np.ndarray) -> "Features":
        return Features(self.pooled[frames], {name: cells[frames] for name, cells in self.maps.items()})

    def at(self, phases: Sequence[float] | np.ndarray) -> "Features":
        """The frames at these shares of the way from the first to the last."""
        return self[np.round(np.asarray(phases) * (len(self) - 1)).astype(int)]

    def spread(self, count: int) -> "Features":
        return self.at(np.linspace(0, 1, count))

    def parts(self) -> Iterator["Features"]:
        """The whole video, in runs of frames that are short enough to work on at once."""
        return (self[start : start + _FRAMES_AT_ONCE] for start in range(0, len(self), _FRAMES_AT_ONCE))


class Scorer(ABC):
    """Made once from references of two frames or more; then `curves` may be called from several threads."""

    uses_detail = False  # whether it reads the map "shallow", which is otherwise not stored
    reads_objects = False  # whether it reads DINOv2's patches, the map "objects"
    learns = False  # whether it is shown the marked episodes, and a wrist camera unless cameras are named
    # A wrist camera orders the references well, but it moves with the hand, and so misjudges a hand that goes astray.
    wrist_trust = 0.1
    episodes_at_once = 1

    @abstractmethod
    def __init__(self, references: Sequence[Features], context: int = 3) -> None: ...

    @abstractmethod
    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        """Progress as float64 (estimates, 1 + frames), starting with the value before the first frame.

        A segment gets the best score that any row gives it. The reference numbered `without` is left out.
        """

    def learn(self, successes: Sequence[Features], failures: Sequence[Features]) -> None:  # noqa: B027
        """Take in the episodes that a person has marked. Only a scorer that `learns` is given them."""

    def curves_of_each(self, episodes: Sequence[tuple[Features, int | None]]) -> list[np.ndarray]:
        """`curves` for each (episode, without). A scorer that is faster on `episodes_at_once` of them overrides it."""
        return [self.curves(episode, without) for episode, without in episodes]


def curves_on_threads(scorer: Scorer, episodes: Iterable[tuple[Features, int | None]]) -> Iterator[np.ndarray]:
    """The curves of each (episode, without), in order. Only a few episodes are taken from `episodes` at a time."""

    def live_curves(group: Sequence[tuple[Features, int | None]]) -> list[np.ndarray]:
        found = zip(scorer.curves_of_each(group), group, strict=True)
        return [without_dead_progress(curves, episode.maps.get("pixels")) for curves, (episode, _) in found]

    workers = min(usable_cores(), _MOST_THREADS)
    groups = itertools.batched(episodes, scorer.episodes_at_once)
    # BLAS's threads spin between matrix products, which would take cores from these workers.
    with threadpool_limits(1, "blas"):
        for curves in prefetch(live_curves, groups, workers=workers, ahead=workers):
            yield from curves


def segment_scores(curves: np.ndarray, target: str, length: int, gamma: float) -> np.ndarray:
    """For each start, how far a segment advances (`gain`) or its discounted mean progress (`level`)."""
    if target == "gain":
        return gains(curves, length).max(axis=0)
    # The divisor is that of a full-length segment, so a shorter one scores less, as it does by its true return.
    whole = np.sum(float(gamma) ** np.arange(length))
    return np.max([discounted_sums(curve[1:], length, gamma) for curve in curves], axis=0) / whole
