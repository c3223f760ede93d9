"""Whether an episode's last frame shows its task finished, judged with no reference by how most episodes end.

Frames are compared patch by patch. An end that is merely unusual, as when an arm stops somewhere new, is no failure. A
failure looks like the frames on the way, or has an object where it began, or lacks what the wrist sees in the others.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from robostage.core.patch_distances import cell_distances, evenly_lit_patches, worst_cells
from robostage.core.roles import is_wrist_camera

MOST_PEERS = 48
_MAJORITY = 0.55  # the share of the peers that is taken to have finished
_VOUCHING = 0.3  # the share of all peers that must show a patch, before the majority is known
_EARLIER = 5  # this many of the keyframes are on the way
_EXAMPLES = 8  # finished episodes, whose earlier frames give each measure its scale
# How much an unfinished end shows of each sign, as a share of what those earlier frames show.
_ON_THE_WAY, _UNMOVED, _MISSING = 0.65, 0.45, 0.45
_LEAST_CONTRAST = 3  # a sign counts only if the earlier frames show it this many times as much as the ends do
_FLOOR = 1e-2
_NEAREST = 3


class Endings:
    """How one task ends. For each camera, `peers` has some episodes' keyframes as (peers, keyframes, 32, 32, 3)."""

    def __init__(self, peers: Mapping[str, np.ndarray]) -> None:
        oddness = 0.0
        for keyframes in peers.values():
            cells = evenly_lit_patches(keyframes[:, -1])
            oddness += np.log(worst_cells(np.quantile(cell_distances(cells, cells[:, None]), _VOUCHING, 2)) + _FLOOR)
        majority = np.argsort(oddness)[: max(round(_MAJORITY * np.size(oddness)), 5)]
        self._views = {
            camera: (_WristView if is_wrist_camera(camera) else _FixedView)(keyframes[majority], keyframes[:, -1])
            for camera, keyframes in peers.items()
        }

    def unfinished(self, episodes: Sequence[Mapping[str, np.ndarray]]) -> list[str | None]:
        """For each episode's keyframes, the camera that most clearly shows it unfinished, if any does."""
        cameras, doubts = list(self._views), []
        for camera, view in self._views.items():
            keyframes = np.array([each[camera] for each in episodes])
            doubts.append(view.doubt(keyframes[:, -1], keyframes[:, 0]))
        return [cameras[own.argmax()] if own.max() > 1 else None for own in np.transpose(doubts)]

    def rough_progress(self, keyframes: Mapping[str, np.ndarray]) -> np.ndarray:
        """From 0 to 1 at each keyframe: how far along the finished episodes were when they looked most like it."""
        fixed = [camera for camera in self._views if not is_wrist_camera(camera)] or list(self._views)
        phases = np.mean([self._views[camera].phases(keyframes[camera]) for camera in fixed], axis=0)
        # The phase mostly follows the arm, so the last of the progress is given only for looking finished.
        doubts = [view.doubt(keyframes[name], keyframes[name][[0] * len(phases)]) for name, view in self._views.items()]
        return np.minimum(phases, np.interp(np.max(doubts, axis=0), (0.5, 1), (1, 0.7)))


class _View:
    """One camera. `finished` are the majority's keyframes, and `ends` the last frames of all the peers."""

    thresholds: tuple[float, ...]

    def __init__(self, finished: np.ndarray, ends: np.ndarray) -> None:
        self._finished = finished
        self._prepare(ends)
        examples = finished[:_EXAMPLES]
        earlier = self._signs(np.concatenate(examples[:, :_EARLIER:2]), examples[:, 0].repeat(3, axis=0))
        scales, at_ends = np.median(earlier, axis=1), np.median(self._signs(finished[:, -1], finished[:, 0]), axis=1)
        self._limits = np.where(scales > _LEAST_CONTRAST * at_ends + _FLOOR, scales * self.thresholds, np.inf)

    def doubt(self, frames: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """Above 1 for a frame that is not of a finished task. `firsts` are the first frames of their episodes."""
        return (self._signs(frames, firsts) / self._limits[:, None]).max(axis=0)

    def phases(self, keyframes: np.ndarray) -> np.ndarray:
        others = self._finished[[not np.array_equal(each, keyframes) for each in self._finished]]
        if not len(others):
            return np.linspace(0, 1, len(keyframes))
        known = np.concatenate(others).reshape(-1, keyframes[0].size).astype(np.float32)
        distances = np.array([((known - frame.ravel()) ** 2).sum(axis=1) for frame in keyframes])
        return (distances.argsort(axis=1)[:, :_NEAREST] % len(keyframes)).mean(axis=1) / (len(keyframes) - 1)

    def _prepare(self, ends: np.ndarray) -> None:
        raise NotImplementedError

    def _signs(self, frames: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """(signs, frames), in the order of `thresholds`."""
        raise NotImplementedError


class _FixedView(_View):
    thresholds = (_ON_THE_WAY, _UNMOVED)

    def _prepare(self, ends: np.ndarray) -> None:
        self._ends = evenly_lit_patches(self._finished[:, -1])[:, None]
        self._earlier = np.array([evenly_lit_patches(each[:_EARLIER]) for each in self._finished])

    def _signs(self, frames: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        patches = evenly_lit_patches(frames)
        is_own = (firsts[:, None] == self._finished[:, 0]).all(axis=(2, 3, 4))[:, None]
        is_own &= ~is_own.all(axis=2, keepdims=True)  # unless every episode starts alike
        banks = (self._ends, self._earlier)
        to_ends, to_earlier = (np.where(is_own, np.inf, cell_distances(patches, bank)) for bank in banks)
        # Two of the ends must show a patch, since one may be a failure.
        misfit = np.nan_to_num(np.sort(to_ends, axis=2)[..., 1], posinf=0)
        since_the_start = ((patches - evenly_lit_patches(firsts)) ** 2).sum(axis=-1).reshape(misfit.shape)
        # What the earlier frames do not show either, such as a moved background, is only new.
        on_the_way = np.maximum(misfit - to_earlier.min(axis=2), 0)
        return np.array([on_the_way.sum(axis=1), worst_cells(np.clip(misfit - since_the_start, 0, on_the_way))])


class _WristView(_View):
    thresholds = (_MISSING,)

    def _prepare(self, ends: np.ndarray) -> None:
        self._goals = evenly_lit_patches(self._finished[:_EXAMPLES, -1])
        self._usual = 2 * np.quantile(self._absence(ends), 0.6, axis=2, keepdims=True)
        at_the_start = np.median(self._absence(self._finished[:, 0]), axis=2, keepdims=True)
        self._achieved = np.maximum(at_the_start - self._usual, 0)

    def _absence(self, frames: np.ndarray) -> np.ndarray:
        """How far each patch of some finished ends is from anything in each frame, as (ends, cells, frames)."""
        return cell_distances(self._goals, evenly_lit_patches(frames)[:, None])

    def _signs(self, frames: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        missing = np.clip(self._absence(frames) - self._usual, 0, self._achieved)
        return np.median(worst_cells(missing.swapaxes(1, 2)), axis=0, keepdims=True)
