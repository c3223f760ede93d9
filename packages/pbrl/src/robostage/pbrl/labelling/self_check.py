"""How well a scorer orders segments of the references themselves, each left out in turn. It needs no rewards.

A reference is cut at random, and played forwards or backwards. The truth is the share of it that has elapsed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robostage.core.roles import is_wrist_camera
from robostage.pbrl.scorers import Features, Scorer, curves_on_threads, segment_scores
from robostage.pbrl.segments import sampling, selection

_PAIRS, _LONGEST_CLIP = 2000, 500
_ERROR_FLOOR = 0.02  # so that a camera that is never wrong here does not silence the others


@dataclass(frozen=True)
class Clip:
    reference: int
    frames: np.ndarray
    elapsed: np.ndarray  # at each frame, the share of the reference that lies before it


def cut_clips(lengths: Sequence[int], segment: int) -> list[Clip]:
    """Two random parts of each reference, at least half of it where that is not too long. The second runs backwards."""
    rng, clips = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        for direction in (1, -1):
            count = min(int(rng.integers(min(max(length // 2, segment, 2), length), length + 1)), _LONGEST_CLIP)
            frames = (int(rng.integers(length - count + 1)) + np.arange(count))[::direction]
            clips.append(Clip(number, frames, frames / (length - 1)))
    return clips


def clip_curves(scorer: Scorer, references: Sequence[Features], clips: Sequence[Clip]) -> list[np.ndarray]:
    parts = ((references[clip.reference][clip.frames], clip.reference) for clip in clips)
    return list(curves_on_threads(scorer, parts))


def judged_pairs(
    clips: Sequence[Clip], curves: Sequence[np.ndarray], target: str, segment: int
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and the truths, both (pairs, 2), of random pairs of segments from different references."""
    partners = {
        first: [second for second, other in enumerate(clips) if other.reference != clip.reference]
        for first, clip in enumerate(clips)
    }
    lengths = [len(clip.frames) for clip in clips]
    rows = sampling.draw_pairs(partners, lengths, lengths, count=_PAIRS, length=segment, seed=0)
    scores = [segment_scores(curve, target, segment, 1) for curve in curves]
    truths = [segment_scores(sampling.with_initial_value(clip.elapsed[None]), target, segment, 1) for clip in clips]
    if target == "gain":  # time says which way a segment goes, but not which of two forward ones achieves more
        truths = [np.sign(truth) for truth in truths]
    return sampling.look_up(lambda _, clip: scores[clip], rows), sampling.look_up(lambda _, clip: truths[clip], rows)


def camera_weights(
    cameras: Sequence[str], clips: Sequence[Clip], curves_by_camera: Sequence[Sequence[np.ndarray]], wrist_trust: float
) -> np.ndarray:
    """Each camera's share of the progress: the less often it misorders two single frames, the more.

    The references never go astray, so they cannot show how far a wrist camera is to be trusted when an episode does.
    """
    errors = []
    for curves in curves_by_camera:
        found = selection.agreement(*judged_pairs(clips, curves, "level", 1))
        errors.append(found.wrong / max(found.right + found.wrong, 1))
    trust = np.array([wrist_trust if is_wrist_camera(name) else 1 for name in cameras])
    weights = trust / (np.array(errors) + _ERROR_FLOOR) ** 2
    return weights / weights.sum()
