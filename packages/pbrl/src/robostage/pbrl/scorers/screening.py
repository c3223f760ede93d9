"""Finding demonstrations that were aborted, by last frames that the others only pass through."""

from collections.abc import Sequence

import numpy as np

from robostage.pbrl.scorers.base import Features
from robostage.pbrl.scorers.end_state import END, cell_distances, cell_map

_FEWEST_WITNESSES = 4  # of fewer, no majority can be told
_EARLIER = np.linspace(0, 0.85, 10)
_DEVIATIONS = 3  # median absolute deviations above the median, beyond which a video is unusual
# In logs, the least excess that counts, since alike videos have hardly any deviation: for the misfit to a witness's
# end, and for that over the misfit to its earlier frames.
_LEAST_EXCESS = np.array([[0.6], [0.3]])
_NEGLIGIBLE = 1.5  # in logs: an end that fits this much better than a first frame does is near enough
_TINY = 1e-9


def ends_otherwise(videos: Sequence[Features], witnesses: int | None = None) -> np.ndarray:
    """Whether each video ends unlike the first `witnesses`, of which most must be complete."""
    witnesses = witnesses or len(videos)
    if witnesses < _FEWEST_WITNESSES:
        return np.zeros(len(videos), bool)
    frames = np.concatenate(
        [cell_map(video[-1:]) for video in videos] + [cell_map(video[:1]) for video in videos[:witnesses]]
    )
    misfits = np.empty((witnesses, 2, len(frames)))
    for number, witness in enumerate(videos[:witnesses]):
        distances = cell_distances(frames, cell_map(witness.at([*_EARLIER, *END]))[:, None])
        logs = np.log(np.mean(distances**2, axis=1) + _TINY)
        at_end, earlier = logs[:, len(_EARLIER) :].min(axis=1), logs[:, : len(_EARLIER)].min(axis=1)
        misfits[number] = at_end, at_end - earlier
        misfits[number, :, number] = np.nan
    # Each witness is taken alone, and the median decides, so that two aborted videos cannot vouch for each other.
    typical, of_starts = np.split(np.nanmedian(misfits, axis=0), [len(videos)], axis=1)
    excess = typical - np.median(typical[:, :witnesses], axis=1, keepdims=True)
    deviation = np.median(np.abs(excess[:, :witnesses]), axis=1, keepdims=True)
    is_unusual = (excess > np.maximum(_LEAST_EXCESS, _DEVIATIONS * deviation)).any(axis=0)
    return is_unusual & (typical[0] > np.median(of_starts[0]) - _NEGLIGIBLE)
