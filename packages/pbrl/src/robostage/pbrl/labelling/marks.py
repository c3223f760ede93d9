"""Where a person's marks overrule the votes."""

from collections.abc import Sequence

import numpy as np

from robostage.core.labels.marks import Clip, Label, Preference
from robostage.core.labels.matching import episode_digest
from robostage.core.labels.trimming import TrimmedEpisode
from robostage.pbrl.episodes.buffers import ReplayBuffer

_MOST_FOR_A_FAILURE = 0.7  # the scorer gives the last quarter of the progress for reaching the end state
_LEAST_SCALED = 0.1
UNMARKED = -1


def marked_curves(curves: np.ndarray, label: Label, first_row: int) -> np.ndarray:
    """A failure never gets to the end, and a success always does. `curves` start with the value before step 0."""
    if label.success is False:
        return np.minimum(curves, _MOST_FOR_A_FAILURE)
    if label.success:
        curves = curves / np.clip(curves.max(axis=1, keepdims=True), _LEAST_SCALED, 1)
        done = curves.shape[1] - 1 if label.done_at is None else max(label.done_at - first_row, 0) + 1
        curves[:, done:] = np.maximum(curves[:, done:], 1)
    return curves


class MarkedPairs:
    """What the labels of two pools say of pairs, whose rows are [episode_1, start_1, episode_2, start_2]."""

    def __init__(self, buffers: Sequence[ReplayBuffer], length: int) -> None:
        self._buffers, self._length = buffers, length
        self.preferred: dict[tuple[int, ...], int] = {}
        """The side that a person preferred, by row."""
        preferences = dict.fromkeys(pair for buffer in buffers for pair in buffer.labels.pairs)
        self._places = [_places_by_digest(buffer) if preferences else {} for buffer in buffers]
        self.unusable = sum(not self._add(preference) for preference in preferences)

    def winners(self, indices: np.ndarray) -> np.ndarray:
        """The side that must win each pair: the marked one, or else a whole success over a whole failure."""
        success, is_whole = self._successes(indices), np.zeros((len(indices), 2), bool)
        for side, buffer in enumerate(self._buffers):
            is_whole[:, side] = buffer.episode_lengths[indices[:, 2 * side]] <= self._length
        winners = np.where(
            (success.sum(axis=1) == 1) & (success.min(axis=1) == 0) & is_whole.all(axis=1), success[:, 1], UNMARKED
        )
        for place, row in enumerate(map(tuple, indices.tolist()) if self.preferred else ()):
            winners[place] = self.preferred.get(row, winners[place])
        return winners

    def contradicted(self, indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The pairs in which a part of a marked failure beats a part of a marked success. Either may be the better."""
        success = self._successes(indices)
        ahead = scores.argmax(axis=1)
        rows = np.arange(len(indices))
        return (success[rows, ahead] == 0) & (success[rows, 1 - ahead] == 1)

    def _successes(self, indices: np.ndarray) -> np.ndarray:
        """(pairs, 2): 1 for a success, 0 for a failure, and otherwise UNMARKED."""
        sides = []
        for side, buffer in enumerate(self._buffers):
            marks = [buffer.label(place).success for place in range(len(buffer))]
            sides.append(np.array([UNMARKED if mark is None else int(mark) for mark in marks])[indices[:, 2 * side]])
        return np.stack(sides, axis=1)

    def _add(self, preference: Preference) -> bool:
        found = False
        for winner, clips in enumerate([(preference.better, preference.worse), (preference.worse, preference.better)]):
            first, second = (self._segment(side, clip) for side, clip in enumerate(clips))
            if first and second and not found:
                self.preferred[*first, *second], found = winner, True
        return found

    def _segment(self, side: int, clip: Clip) -> tuple[int, int] | None:
        """Only a clip of just a segment's frames stands for it."""
        if (place := self._places[side].get(clip.digest)) is None:
            return None
        buffer = self._buffers[side]
        steps, start = int(buffer.episode_lengths[place]), clip.start - buffer.first_row(place)
        length = clip.end - clip.start
        return (place, start) if start >= 0 and start + length <= steps and length == min(self._length, steps) else None


def _places_by_digest(buffer: ReplayBuffer) -> dict[str, int]:
    episodes = [each.whole if isinstance(each, TrimmedEpisode) else each for each in buffer.source or ()]
    return {episode_digest(episode): place for place, episode in enumerate(episodes)}
