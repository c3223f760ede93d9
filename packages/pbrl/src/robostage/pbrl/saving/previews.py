"""What the report shows, taken while the videos are at hand: progress curves, clips, and film strips of pairs."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from robostage.core.episodes import evenly_spread
from robostage.core.errors import RobostageError
from robostage.core.progress import say
from robostage.core.video import write_video
from robostage.pbrl.episodes.pools import EpisodePool, distinct
from robostage.pbrl.labelling.pairs import Queries
from robostage.pbrl.segments import selection
from robostage.pbrl.segments.sampling import segments

_PAIRS_PER_GROUP, _FRAMES_PER_STRIP, _STRIP_HEIGHT = 3, 8, 112
_CLIPS_PER_POOL, _MOST_CLIP_FRAMES, _CLIP_HEIGHT, _CLIP_RATE = 4, 120, 160, 15


def featured_pairs(queries: Queries, target: str) -> dict[str, list[int]]:
    """Rows of the clearest kept pairs, the closest, and the most confident of those that the rewards contradict."""
    order = selection.clearest_first(queries.scores)
    order = order[queries.kept[order]]
    groups = {"clearest": order, "closest": order[::-1]}
    if (truth := queries.truth(target)) is not None:
        true_labels, labels = selection.labels(truth[order]), selection.labels(queries.scores[order])
        groups["wrong"] = order[(true_labels != selection.TIE) & (true_labels != labels)]
    return {name: _of_different_episodes(queries.indices, rows) for name, rows in groups.items()}


def preview_arrays(queries: Queries, pools: Sequence[EpisodePool], length: int, target: str) -> dict[str, np.ndarray]:
    arrays = {f"curve/{side}/{episode}": curve for (side, episode), curve in queries.curves.items()}
    groups = featured_pairs(queries, target)
    arrays |= {f"rows/{name}": np.array(rows, np.int64) for name, rows in groups.items()}
    for side, pool in enumerate(distinct(pools)):
        endings = sorted((curve[-1], place) for (of_side, place), curve in queries.curves.items() if of_side == side)
        for rank in evenly_spread(len(endings), _CLIPS_PER_POOL):
            arrays[f"clip/{side}/{endings[rank][1]}"] = _clip(pool, endings[rank][1])
    try:
        arrays |= {
            f"strip/{side}/{row}": _strip(pool, segments(queries.indices, side)[row], length)
            for row in {row for rows in groups.values() for row in rows}
            for side, pool in enumerate(pools)
        }
    except RobostageError as error:
        # Only a build from rewards gets here, and it needs no frames. A build from video has read them all by now.
        say(f"The report will have no film strips. {error.problem}")
    return dict(sorted(arrays.items()))


def _of_different_episodes(indices: np.ndarray, rows: np.ndarray) -> list[int]:
    """The first rows whose episodes differ on both sides. The first few rows alone are nearly the same segment."""
    chosen: list[int] = []
    while len(rows) and len(chosen) < _PAIRS_PER_GROUP:
        chosen.append(int(rows[0]))
        rows = rows[(indices[rows][:, ::2] != indices[rows[0], ::2]).all(axis=1)]
    return chosen


def _clip(pool: EpisodePool, episode: int) -> np.ndarray:
    """The bytes of a small MP4 of the whole episode, with its frames evenly spaced."""
    video = pool.video(episode)
    numbers = evenly_spread(video.steps, _MOST_CLIP_FRAMES)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"
        write_video(path, (_resized(frame, _CLIP_HEIGHT) for frame in video.frames(numbers)), _CLIP_RATE, crf=27)
        return np.fromfile(path, np.uint8)


def _resized(frame: np.ndarray, height: int) -> np.ndarray:
    width = 2 * max(round(frame.shape[1] * height / frame.shape[0] / 2), 1)  # browsers play only even sizes
    return cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)


def _strip(pool: EpisodePool, segment: np.ndarray, length: int) -> np.ndarray:
    episode, start = map(int, segment)
    video = pool.video(episode)
    video.check()
    numbers = np.unique(np.linspace(start, min(start + length, video.steps) - 1, _FRAMES_PER_STRIP).round())
    frames = (_resized(frame, _STRIP_HEIGHT) for frame in video.frames(numbers.astype(int).tolist()))
    return np.hstack([np.pad(frame, ((0, 0), (0, 2), (0, 0)), constant_values=255) for frame in frames])
