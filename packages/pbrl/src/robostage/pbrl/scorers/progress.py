"""Our scorer: where a frame stands in the task, by the references' phases and by closeness to their ending.

Phases suit a task that experts do in one way; closeness suits one that they finish in one way. Scoring each
reference against the others shows which kind this is, and sets every scale, so there is nothing to tune.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import uniform_filter1d

from robostage.pbrl.sampling import with_opening
from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.goal import Goal, goal_error
from robostage.pbrl.scorers.parts import Match, PartBank, as_grid, patches
from robostage.pbrl.scorers.phases import Calibration, follow, step_worths, transitions

_FRAMES_PER_PHASE, _PHASE_RANGE = 5, (16, 40)
_FEWEST_FOR_GOAL = 3  # one to leave out, and two to agree
_VIEW_WEIGHTS = (0.75, 0.25)  # pixels, which place a small object exactly, and the encoder's map


class Progress(Scorer):
    uses_maps = True

    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._context = context
        length = float(np.median([len(reference) for reference in references]))
        count = int(np.clip(round(length / _FRAMES_PER_PHASE), *_PHASE_RANGE))
        phases = np.linspace(0, 1, count)
        self._moves = transitions(count, count / length)

        keys = [_at(reference, phases) for reference in references]
        self._usual_picture = np.mean([key.maps["pixels"] for key in keys], axis=(0, 1), dtype=np.float32)
        self._pictures = np.stack([self._picture(key) for key in keys])
        self._banks = [PartBank(np.stack(view)) for view in zip(*map(self._views, keys), strict=True)]

        # Frames between the key ones, as most of an episode's are. They also serve a lone reference, which has no
        # others to be matched with.
        between = np.minimum(phases + 0.5 / count, 1)
        matches = [
            self._match(_at(reference, between), number if len(references) > 1 else None)
            for number, reference in enumerate(references)
        ]
        known = np.tile(np.arange(count), len(references))
        self._calibrations = [Calibration.of(Match.joined(view), known) for view in zip(*matches, strict=True)]

        self._worths = step_worths(np.mean([match[0].objection for match in matches], axis=0), self._calibrations[0])

        self._goal_weight = 0.0
        if len(references) >= _FEWEST_FOR_GOAL:
            phase_error = np.mean([(phases[self._read(match)[0].argmin(axis=1)] - between) ** 2 for match in matches])
            self._goal_weight = float(phase_error / (phase_error + goal_error(self._pictures)))
            self._goal = Goal(self._pictures)

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        cost, allowed = self._read(self._match(episode, without))
        at_least = np.cumsum(follow(cost, allowed, self._moves)[:, ::-1], axis=1)[:, ::-1]
        progress = (at_least * allowed)[:, 1:] @ self._worths
        if self._goal_weight:
            goal = self._goal if without is None else Goal(np.delete(self._pictures, without, axis=0))
            progress += self._goal_weight * (goal.closeness(self._picture(episode)) - progress)
        return with_opening(uniform_filter1d(progress, self._context, mode="nearest")[None])

    def _picture(self, features: Features) -> np.ndarray:
        """The small pictures, with any change of exposure or white balance taken out."""
        pixels = features.maps["pixels"].astype(np.float32) + 1
        return pixels / (255 * np.median(pixels / (self._usual_picture + 1), axis=1, keepdims=True))

    def _views(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        return patches(self._picture(features)), as_grid(features.maps["deep"])

    def _match(self, features: Features, without: int | None) -> list[Match]:
        return [bank.match(view, without) for bank, view in zip(self._banks, self._views(features), strict=True)]

    def _read(self, matches: Sequence[Match]) -> tuple[np.ndarray, np.ndarray]:
        costs, allowed = zip(*map(Calibration.read, self._calibrations, matches), strict=True)
        return np.average(costs, axis=0, weights=_VIEW_WEIGHTS), np.min(allowed, axis=0)


def _at(reference: Features, phases: np.ndarray) -> Features:
    return reference[np.round(phases * (len(reference) - 1)).astype(int)]
