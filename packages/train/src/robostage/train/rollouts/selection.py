"""Which frames of the rollouts to learn from. Nothing here reads a reward or a success flag."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from robostage.core.checks.flags import runs_of
from robostage.train.rollouts.dataset import RolloutDataset, Segment

_START_NUMBER = "start_number"  # in the metadata of `train record`'s episodes
_LEAD_UP_SECONDS = 1.0  # what the policy did for this long before a takeover is what went wrong
_GOOD_FROM = (0.5, 0.85)  # the bounds on the progress that parts good rollouts from the rest
_BEHIND_THE_BEST = 0.25
_STALLED_PACE = 1 / 3  # of the pace at which a demonstration progresses
_LOOK_AHEAD_SECONDS, _ADVANTAGED_SHARE = 1.6, 0.3  # STEAM's 32 frames at 20 Hz, and its share of rollout frames


@dataclass(frozen=True, slots=True)
class Lesson:
    """Frames to draw from, whose chunks end with the segment. With `leaders`, the chunks lead onto those paths."""

    segment: Segment
    frames: np.ndarray
    leaders: tuple[Segment, ...] = ()


def corrections(dataset: RolloutDataset) -> Iterator[Lesson]:
    for number in dataset.episodes:
        yield from _lessons(dataset, number, dataset.interventions(number))


def advantaged(dataset: RolloutDataset, progress: Mapping[int, np.ndarray], fps: float) -> Iterator[Lesson]:
    """In each task, the frames after which progress rises most."""
    ahead = max(round(_LOOK_AHEAD_SECONDS * fps), 1)
    for numbers in _by_task(dataset, progress):
        own, advantages = {number: _policys_own(dataset, number, fps) for number in numbers}, {}
        for number in numbers:
            curve, steps = progress[number], np.arange(len(progress[number]))
            # The look ahead stops at a takeover, so that the policy gets no credit for what a person did.
            ends = np.minimum.accumulate(np.where(own[number], len(steps), steps)[::-1])[::-1]
            later = np.maximum(np.minimum(steps + ahead, ends - 1), steps)
            # Without the division, a fast rollout would beat a slow one that does as well.
            advantages[number] = (curve[later] - curve) / dataset.speeds(number)
        candidates = np.concatenate([advantages[number][own[number]] for number in numbers])
        least = max(np.quantile(candidates, 1 - _ADVANTAGED_SHARE), 0) if len(candidates) else 0
        for number in numbers:
            yield from _lessons(dataset, number, own[number], advantages[number] > least)


def ranked_tries(dataset: RolloutDataset, progress: Mapping[int, np.ndarray]) -> Iterator[tuple[list[int], list[int]]]:
    """For each start, the best of its tries and all of them. A rollout whose start is unknown has one to itself."""
    for numbers in _by_task(dataset, progress):
        # A rollout that a person had to help is a failure of the policy's, however it ended.
        peaks = {number: progress[number].max() for number in numbers if not dataset.interventions(number).any()}
        least, starts = float(np.clip(_widest_split(np.array([*peaks.values()])), *_GOOD_FROM)), defaultdict(list)
        for number in peaks:
            metadata = dataset.loader.demos.handle(number).metadata
            # The stored start tells apart recordings with other seeds that were merged.
            start = [metadata[_START_NUMBER], metadata.get("start")] if _START_NUMBER in metadata else number
            starts[repr(start)].append(number)
        for tries in starts.values():
            enough = max(least, max(peaks[number] for number in tries) - _BEHIND_THE_BEST)
            yield [number for number in tries if peaks[number] >= enough], tries


def without_stalls(dataset: RolloutDataset, number: int, curve: np.ndarray, fps: float, usual_steps: float) -> Lesson:
    """The frames of a good rollout from which it gets on. Cloning the others would teach a policy to wait."""
    ahead = max(round(_LOOK_AHEAD_SECONDS * fps), 1)
    later = np.minimum(np.arange(len(curve)) + ahead, len(curve) - 1)
    rises = curve[later] - curve > _STALLED_PACE * np.maximum(later - np.arange(len(curve)), 1) / usual_steps
    return Lesson(Segment(dataset, number, 0, len(curve)), np.flatnonzero(rises))


def _widest_split(values: np.ndarray) -> float:
    """Otsu's threshold: the one that leaves the least variance within the two groups."""
    if len(values) < 2:
        return 0.0
    ordered, below = np.sort(values), np.arange(1, len(values))
    sums = np.cumsum(ordered)[:-1]
    gaps = (ordered.sum() - sums) / below[::-1] - sums / below
    place = int(np.argmax(below * below[::-1] * gaps**2))
    return float(ordered[place : place + 2].mean())


def _by_task(dataset: RolloutDataset, progress: Mapping[int, np.ndarray]) -> Iterator[Sequence[int]]:
    tasks = defaultdict(list)
    for number in progress:
        tasks[dataset.episodes[number].prompt].append(number)
    return iter(tasks.values())


def _policys_own(dataset: RolloutDataset, number: int, fps: float) -> np.ndarray:
    """The steps that the policy took, less its last ones before each takeover."""
    helped, lead_up = dataset.interventions(number), round(_LEAD_UP_SECONDS * fps)
    return np.convolve(helped, np.ones(lead_up + 1))[lead_up:] == 0


def _lessons(
    dataset: RolloutDataset, number: int, inside: np.ndarray, chosen: np.ndarray | None = None
) -> Iterator[Lesson]:
    """One for each unbroken run of steps `inside`, with its `chosen` frames or all of them."""
    for start, end in runs_of(inside):
        frames = np.arange(start, end) if chosen is None else start + np.flatnonzero(chosen[start:end])
        if len(frames):
            yield Lesson(Segment(dataset, number, start, end), frames)
