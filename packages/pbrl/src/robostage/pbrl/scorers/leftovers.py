"""What a frame has left undone: its few patches that look most like the task's start, and least like its end.

The order of the frames labels the references' patches as before or after, and a nearest-neighbour rule classifies a new
patch. The arm is in both classes, and so cancels out. An object that was never moved, or was dropped, is only in one.
"""

from collections.abc import Sequence

import numpy as np

from robostage.pbrl.scorers.base import Features

_START, _END, _FAILED_END = (0.0,), (0.95, 1.0), (0.8, 0.9, 1.0)
_SAMPLED_FRAMES = 8
_REACH = 3 / 16  # of a side: how far from a patch its match may lie
_WORST_PATCHES = 2
_FAILURES_WEIGHT = 0.5
_TINY = 1e-9


class Patches:
    """DINOv2's patches as unit vectors, less what all of this scene's have in common."""

    def __init__(self, videos: Sequence[Features]) -> None:
        sampled = [video.spread(_SAMPLED_FRAMES).maps["objects"] for video in videos]
        self._mean = np.mean(sampled, axis=(0, 1, 2), dtype=np.float32)
        side = round(sampled[0].shape[1] ** 0.5)
        places = np.indices((side, side)).reshape(2, -1).T
        self._too_far = np.where(np.abs(places[:, None] - places).max(axis=-1) > _REACH * side, -2, 0).astype(
            np.float32
        )

    def of(self, video: Features) -> np.ndarray:
        patches = video.maps["objects"] - self._mean
        return patches / (np.linalg.norm(patches, axis=-1, keepdims=True) + _TINY)

    def distances(self, frame: np.ndarray, bank: np.ndarray) -> np.ndarray:
        """From each patch of a frame to its nearest in each frame of the bank, as (bank's frames, patches)."""
        cosines = (bank.reshape(-1, bank.shape[-1]) @ frame.T).reshape(len(bank), len(frame), len(frame))
        cosines += self._too_far
        return 1 - cosines.max(axis=1)


def _worst(excess: np.ndarray) -> np.ndarray:
    return np.partition(excess, -_WORST_PATCHES, axis=-1)[..., -_WORST_PATCHES:].mean(axis=-1)


class Leftovers:
    def __init__(
        self, references: Sequence[Features], successes: Sequence[Features], failures: Sequence[Features]
    ) -> None:
        self._patches = patches = Patches(references)
        self._starts = [patches.of(video.at(_START)) for video in references]
        self._ends = [patches.of(video.at(_END)) for video in (*references, *successes)]
        self._failed = [patches.of(video.at(_FAILED_END)) for video in failures]

    def of(self, video: Features, without: int | None) -> np.ndarray:
        """For each frame, in cosines. It is near 0 or below at a good end."""
        ends, starts = (
            np.concatenate([one for n, one in enumerate(bank) if n != without]) for bank in (self._ends, self._starts)
        )
        unwanted = [(starts, 1.0), *([(np.concatenate(self._failed), _FAILURES_WEIGHT)] if self._failed else [])]
        found = []
        for part in video.parts():
            for frame in self._patches.of(part):
                to_end = self._patches.distances(frame, ends).min(axis=0)
                found.append(
                    sum(
                        weight * _worst(to_end - self._patches.distances(frame, bank).min(axis=0))
                        for bank, weight in unwanted
                    )
                )
        return np.array(found, np.float64)


def most_finished_first(videos: Sequence[Features]) -> np.ndarray:
    """The videos' positions, in an order that does not need most of them to be successes.

    A failure's end still shows something of the start that a success's end does not, and seldom the other way round.
    """
    patches = Patches(videos)
    starts, ends = (np.concatenate([patches.of(video.at([phase])) for video in videos]) for phase in (0, 1))
    left = np.array([_worst(patches.distances(end, ends) - patches.distances(end, starts).min(axis=0)) for end in ends])
    return np.argsort((left - left.T).mean(axis=1), kind="stable")
