"""Finding aborted demonstrations: their last frame looks like the middle of the others, and not like their end."""

from collections.abc import Sequence

import numpy as np

from robostage.core.patch_distances import cell_distances
from robostage.pbrl.scorers.base import Features
from robostage.pbrl.scorers.end_state import END, cell_map

_FEWEST_PEERS = 4  # fewer videos than this have no clear majority
_EARLIER = np.linspace(0, 0.85, 10)
_DEVIATIONS = 3  # median absolute deviations above the median, beyond which a video is unusual
# Videos that are very alike have hardly any deviation, so an excess must also reach these sizes, as logarithms. The
# first is for the distance to a peer's end, and the second for its ratio to the distance to that peer's earlier frames.
_LEAST_EXCESS = np.array([[0.6], [0.3]])
_NEGLIGIBLE = 1.5  # a last frame is accepted if its log distance is this far below that of a first frame
_TINY = 1e-9


def ends_otherwise(videos: Sequence[Features], peers: int | None = None) -> np.ndarray:
    """Whether each video ends unlike the first `peers` videos (by default all), most of which must be complete."""
    peers = peers or len(videos)
    if peers < _FEWEST_PEERS:
        return np.zeros(len(videos), bool)
    frames = np.concatenate(
        [cell_map(video[-1:]) for video in videos] + [cell_map(video[:1]) for video in videos[:peers]]
    )
    misfits = np.empty((peers, 2, len(frames)))
    for number, peer in enumerate(videos[:peers]):
        distances = cell_distances(frames, cell_map(peer.at([*_EARLIER, *END]))[:, None])
        logs = np.log(np.mean(distances**2, axis=1) + _TINY)
        at_end, earlier = logs[:, len(_EARLIER) :].min(axis=1), logs[:, : len(_EARLIER)].min(axis=1)
        misfits[number] = at_end, at_end - earlier
        misfits[number, :, number] = np.nan
    # The median over the peers decides. With the nearest peer, two aborted videos would make each other look normal.
    typical, of_starts = np.split(np.nanmedian(misfits, axis=0), [len(videos)], axis=1)
    excess = typical - np.median(typical[:, :peers], axis=1, keepdims=True)
    deviation = np.median(np.abs(excess[:, :peers]), axis=1, keepdims=True)
    is_unusual = (excess > np.maximum(_LEAST_EXCESS, _DEVIATIONS * deviation)).any(axis=0)
    return is_unusual & (typical[0] > np.median(of_starts[0]) - _NEGLIGIBLE)
