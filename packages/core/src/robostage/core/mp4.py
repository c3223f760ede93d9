"""The table of frames in an MP4's header.

FFmpeg lists a video's frames only by reading all of them, which for a large dataset is hundreds of gigabytes. The
header has the same list. This reads the plain files that recorders write, and leaves any other to FFmpeg.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

_BOX = struct.Struct(">I4s")
_CONTAINERS = frozenset((b"edts", b"mdia", b"minf", b"stbl"))
_LARGEST_HEADER = 256 << 20
_MOST_BOXES = 64
_MOST_FRAMES = 1 << 25
_SAMPLED_BYTES = 2048


class Mp4Header(NamedTuple):
    frames: int
    size: tuple[int, int]  # height, width
    checksum: int  # of every frame's size, and of the first and last bytes of the pictures
    ticks_per_second: int
    shown: range  # the ticks that the edit list plays
    time_runs: bytes
    offset_runs: bytes
    key_numbers: bytes | None

    def timeline(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each frame's time in ticks, increasing, and the numbers of the keyframes. None if the tables disagree."""
        durations = _expand(self.time_runs, self.frames)
        offsets = _expand(self.offset_runs, self.frames) if self.offset_runs else 0
        if durations is None or offsets is None:
            return None
        times = np.cumsum(durations) - durations + offsets
        stored = np.arange(self.frames) if self.key_numbers is None else np.frombuffer(self.key_numbers, ">i4") - 1
        if not len(stored) or stored.min() < 0 or stored.max() >= self.frames:
            return None
        in_order = np.sort(times)
        if in_order[0] != self.shown.start or in_order[-1] >= self.shown.stop or not np.diff(in_order).all():
            return None
        is_key = np.arange(self.frames) == 0
        is_key[in_order.searchsorted(times[stored])] = True
        return in_order - in_order[0], np.flatnonzero(is_key)


def read_header(path: str | Path) -> Mp4Header | None:
    """None unless this is a whole MP4 that plays all of its frames."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        boxes = _top_boxes(descriptor)
        (start, stop), (first, last) = boxes[b"moov"], boxes[b"mdat"]
        if stop - start > _LARGEST_HEADER or b"moof" in boxes:
            return None
        sampled = min(_SAMPLED_BYTES, last - first)
        ends = os.pread(descriptor, sampled, first) + os.pread(descriptor, sampled, last - sampled)
        return _parse(os.pread(descriptor, stop - start, start), ends)
    except (LookupError, ValueError, ZeroDivisionError, struct.error):
        return None
    finally:
        os.close(descriptor)


def _top_boxes(descriptor: int) -> dict[bytes, tuple[int, int]]:
    boxes, position, end = {}, 0, os.fstat(descriptor).st_size
    for _ in range(_MOST_BOXES):
        head = os.pread(descriptor, 16, position)
        (size, kind), skip = _BOX.unpack_from(head), 8
        if size == 1:
            size, skip = int.from_bytes(head[8:]), 16
        if size < skip or position + size > end:
            break
        boxes[kind] = (position + skip, position + size)
        if (position := position + size) == end:
            return boxes
    raise ValueError("the boxes do not fill the file")


def _parse(movie: bytes, ends: bytes) -> Mp4Header | None:
    # The boxes of the movie itself, then those of each track. Stepping into a container lists its children next.
    boxes: dict[bytes, bytes] = {}
    groups = [boxes]
    position, end = 0, len(movie)
    while position < end:
        size, kind = _BOX.unpack_from(movie, position)
        if size < 8 or kind == b"mvex":
            return None
        if kind in _CONTAINERS:
            size = 8
        elif kind == b"trak":
            groups.append(boxes := {})
            size = 8
        elif kind not in boxes:
            boxes[kind] = movie[position + 8 : position + size]
        position += size
    track = next((track for track in groups[1:] if track[b"hdlr"][8:12] == b"vide"), {})
    if len(groups) == 2 and not any(ends[-64:]):
        return None  # an unfinished download into a file of the full size
    frames, ticks_per_second = int.from_bytes(track[b"stsz"][8:12]), _timescale(track[b"mdhd"])
    time_runs, offset_runs = track[b"stts"][8:], track.get(b"ctts", b"")[8:]
    runs = list(struct.iter_unpack(">II", time_runs))
    first = int.from_bytes(offset_runs[4:8])
    last = first + sum(count * ticks for count, ticks in runs) - runs[-1][1]
    shown = range(last + 1)
    if edits := track.get(b"elst"):
        count, duration, start = struct.unpack_from(">4xIQq" if edits[0] else ">4xIIi", edits)
        shown = range(start, start + duration * ticks_per_second // _timescale(groups[0][b"mvhd"]) if count == 1 else 0)
    is_plain = shown.start == first and last < shown.stop and frames == sum(count for count, _ in runs)
    if not (is_plain and 0 < frames <= _MOST_FRAMES and ticks_per_second):
        return None
    width, height = struct.unpack_from(">HH", track[b"stsd"], 40)
    keys = track[b"stss"][8:] if b"stss" in track else None
    if len(offset_runs) % 8 or len(keys or b"") % 4:
        return None
    checksum = zlib.crc32(ends, zlib.crc32(track[b"stsz"]))
    return Mp4Header(frames, (height, width), checksum, ticks_per_second, shown, time_runs, offset_runs, keys)


def _timescale(header: bytes) -> int:
    return int.from_bytes(header[20:24] if header[0] else header[12:16])


def _expand(runs: bytes, total: int) -> np.ndarray | None:
    counts, values = np.frombuffer(runs, ">i4").reshape(-1, 2).astype(np.int64).T
    return np.repeat(values, counts) if counts.min() >= 0 and counts.sum() == total else None
