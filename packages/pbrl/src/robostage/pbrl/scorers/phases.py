"""A blend of the task's phase and the closeness to its goal. `progress` builds on it, and alone it is `progress_v1`.

The phase suits a task that experts all do in the same way, and closeness suits one that they only finish alike. Each
reference is scored against the others to find the error of each estimate. That sets the blend and every scale.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.ndimage import uniform_filter1d

from robostage.core.patch_distances import patches
from robostage.pbrl.scorers.base import Features, Scorer
from robostage.pbrl.scorers.goal import Goal, goal_error
from robostage.pbrl.scorers.hmm import UsualDistances, forward_backward, step_weights, transitions
from robostage.pbrl.scorers.patch_matching import Match, PatchBank, as_grid
from robostage.pbrl.segments.sampling import with_initial_value

_FRAMES_PER_PHASE, _PHASE_RANGE = 5, (16, 40)
_FEWEST_FOR_GOAL = 3  # one to leave out, and two to agree
_VIEW_WEIGHTS = (0.75, 0.25)  # pixels, which place a small object exactly, and the encoder's map


def blended_curve(phase: np.ndarray, closeness: np.ndarray, goal_weight: float, context: int) -> np.ndarray:
    progress = phase + goal_weight * (closeness - phase)
    return with_initial_value(uniform_filter1d(progress, context, mode="nearest")[None])


class PhaseScorer(Scorer):
    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        self._context = context
        length = float(np.median([len(reference) for reference in references]))
        count = int(np.clip(round(length / _FRAMES_PER_PHASE), *_PHASE_RANGE))
        phases = np.linspace(0, 1, count)
        self._moves = transitions(count, count / length)

        keyframes = [reference.at(phases) for reference in references]
        self._usual_picture = np.mean([key.maps["pixels"] for key in keyframes], axis=(0, 1), dtype=np.float32)
        self._pictures = np.stack([self._picture(key) for key in keyframes])
        self._banks = [PatchBank(np.stack(view)) for view in zip(*map(self._views, keyframes), strict=True)]

        # The usual distances are measured between the keyframes, where most of an episode's frames lie. This also lets
        # a single reference be matched with itself without every distance being zero.
        between = np.minimum(phases + 0.5 / count, 1)
        matches = [
            self._match(reference.at(between), number if len(references) > 1 else None)
            for number, reference in enumerate(references)
        ]
        known = np.tile(np.arange(count), len(references))
        self._usual = [UsualDistances.of(Match.joined(view), known) for view in zip(*matches, strict=True)]

        self._weights = step_weights(np.mean([match[0].worst for match in matches], axis=0), self._usual[0])

        self.phase_error = self.goal_weight = 0.0
        if len(references) >= _FEWEST_FOR_GOAL:
            guessed = np.array([phases[self._evidence(match)[0].argmin(axis=1)] for match in matches])
            self.phase_error = float(np.mean((guessed - between) ** 2))
            self.goal_weight = self.phase_error / (self.phase_error + goal_error(self._pictures))

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        return blended_curve(*self.estimates(episode.parts(), without), self.goal_weight, self._context)

    def estimates(self, parts: Iterable[Features], without: int | None) -> tuple[np.ndarray, np.ndarray]:
        """At each frame of a video's parts: the progress through the phases, and the closeness to the goal."""
        pictures = self._pictures if without is None else np.delete(self._pictures, without, axis=0)
        goal, matches, closeness = Goal(pictures) if self.goal_weight else None, [], []
        for part in parts:
            matches.append(self._match(part, without))
            closeness.append(goal.closeness(self._picture(part)) if goal else np.zeros(len(part)))
        cost, allowed = self._evidence([Match.joined(view) for view in zip(*matches, strict=True)])
        at_least = np.cumsum(forward_backward(cost, allowed, self._moves)[:, ::-1], axis=1)[:, ::-1]
        return (at_least * allowed)[:, 1:] @ self._weights, np.concatenate(closeness)

    def _picture(self, features: Features) -> np.ndarray:
        """The small pictures, with any change of exposure or white balance taken out."""
        pixels = features.maps["pixels"].astype(np.float32) + 1
        return pixels / (255 * np.median(pixels / (self._usual_picture + 1), axis=1, keepdims=True))

    def _views(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        return patches(as_grid(self._picture(features))), as_grid(features.maps["deep"])

    def _match(self, features: Features, without: int | None) -> list[Match]:
        return [bank.match(view, without) for bank, view in zip(self._banks, self._views(features), strict=True)]

    def _evidence(self, matches: Sequence[Match]) -> tuple[np.ndarray, np.ndarray]:
        costs, allowed = zip(*map(UsualDistances.evidence, self._usual, matches), strict=True)
        return np.average(costs, axis=0, weights=_VIEW_WEIGHTS), np.min(allowed, axis=0)
