"""Finding each row's frame in a LeRobot video, which holds one episode (v2) or many (v3.0)."""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from robostage.core.errors import DatasetError
from robostage.core.readers.lerobot_tables import EpisodeTable
from robostage.core.video import VideoIndex, VideoProbe, probe_video

_SUSPECTS = 8


class Placement(NamedTuple):
    """Where an episode's frames are."""

    video: str
    frames: Sequence[int]  # a frame's number for each row
    available: range  # all the frames that the episode has
    size: tuple[int, int]
    checksum: int

    @property
    def is_one_to_one(self) -> bool:
        return isinstance(self.frames, range)


class SharedVideos:
    """Where the episodes of one camera lie in its v3.0 videos, by the episode table."""

    def __init__(self, table: EpisodeTable, camera: str) -> None:
        self._table, self._start_key = table, f"videos/{camera}/from_timestamp"
        self._from, self._to = table.column(self._start_key), table.column(f"videos/{camera}/to_timestamp")
        self._chunks, self._files = (table.column(f"videos/{camera}/{key}") for key in ("chunk_index", "file_index"))
        self._starts: dict[tuple[object, object], list[float]] = defaultdict(list)
        for chunk, file, start in zip(self._chunks, self._files, self._from, strict=True):
            if _is_time(start):
                self._starts[chunk, file].append(start)
        for starts in self._starts.values():
            starts.sort()

    def span(self, episode: int, index: VideoIndex, rows: int) -> range:
        """The frames of the video that are the episode's."""
        row = self._table.rows[episode]
        start, end = self._from[row], self._to[row]
        if not _is_time(start):
            raise self._table.fault(episode, self._start_key)
        starts = self._starts[self._chunks[row], self._files[row]]
        place = bisect.bisect_right(starts, start)
        if place > 1 and starts[place - 2] == start:
            raise self._table.fault(episode, self._start_key, f"is {start:g}, as is another's in the same video")
        seconds = index.seconds
        half_frame = float(seconds[-1] - seconds[0]) / max(2 * len(seconds) - 2, 1) or 1e-3
        following = starts[place] if place < len(starts) else math.inf
        end = end if _is_time(end) and end >= start else following
        first, stop, limit = seconds.searchsorted(
            (start - half_frame, end - half_frame, following - half_frame)
        ).tolist()
        if first == len(seconds) or abs(seconds[first] - start) > half_frame:
            return range(0)
        if stop - first == rows and stop <= limit:
            return range(first, stop)
        # Some writers end an episode at its last frame's time, and others one frame later. The next start bounds it.
        return range(first, min(stop + (stop - first < rows or stop + 1 == limit), limit))


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def refuse_anothers_video(video: str, probe: VideoProbe, rows: int, suspects: Sequence[tuple[int, str]]) -> None:
    """A video with frames to spare may be a copy of another episode's, or have changed places with it.

    `suspects` are the episodes that have as many steps as it has frames, each with its own video.
    """
    for episode, own in suspects[:_SUSPECTS]:
        theirs = None
        with contextlib.suppress(DatasetError):
            theirs = probe_video(own)
        if theirs and (theirs == probe or theirs.frames == rows):
            raise DatasetError(
                f"The video {video} has {probe.frames} frames for {rows} steps, and seems to be episode {episode}'s.",
                "Put each video back in its place, or leave these episodes out.",
            )
