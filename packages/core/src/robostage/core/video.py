"""Video files, addressed by frame number."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robostage.core import limits, mp4
from robostage.core.cache import BoundedCache
from robostage.core.errors import DatasetError, import_extra
from robostage.core.files import atomic_file, file_stamp
from robostage.core.read_errors import read_error

# Starting a decoder's threads costs more than they save on a few frames.
_FRAMES_WORTH_THREADS = 16
_SAMPLED_BYTES = 4096
_INDEXES = BoundedCache(256 << 20)


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """Where a video's frames lie, found without decoding any."""

    timestamps: np.ndarray  # one for each frame, increasing, in ticks
    keyframes: np.ndarray  # frame numbers
    seconds_per_tick: float
    size: tuple[int, int]  # height, width
    checksum: int  # of enough of the file to tell it from another video

    def __len__(self) -> int:
        return len(self.timestamps)

    @cached_property
    def seconds(self) -> np.ndarray:
        return self.timestamps * self.seconds_per_tick

    @property
    def nbytes(self) -> int:
        return 2 * self.timestamps.nbytes + self.keyframes.nbytes + 1024


class VideoProbe(NamedTuple):
    frames: int
    size: tuple[int, int]
    checksum: int


def _damaged(path: str | Path, cause: object) -> DatasetError:
    return DatasetError(f"The video {path} is truncated or damaged: {cause}.", "Download or export it again.")


@contextmanager
def _opened(path: str | Path) -> Iterator[tuple[Any, Any]]:
    av = import_extra("av", "core[video]", "Reading video")
    try:
        # An absolute path, so that FFmpeg never takes a name with a colon for a protocol.
        with av.open(str(Path(path).absolute()), metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise _damaged(path, "it has no video stream")
            yield container, container.streams.video[0]
    except (av.FFmpegError, OSError, MemoryError) as error:
        raise read_error(path, error, "The video ") from error


def probe_video(path: str | Path) -> VideoProbe:
    """A part of what `video_index` gives, in a tenth of the time. It too raises if the file is missing or cut short."""
    try:
        header = mp4.read_header(path)
    except OSError as error:
        raise read_error(path, error, "The video ") from error
    if header is None or max(header.size) > limits.FRAME_SIDE:
        index = video_index(path)
        return VideoProbe(len(index), index.size, index.checksum)
    return VideoProbe(header.frames, header.size, header.checksum)


def video_index(path: str | Path) -> VideoIndex:
    try:
        return _INDEXES.get((os.fspath(path), file_stamp(path)), lambda: _index(path))
    except OSError as error:
        raise read_error(path, error, "The video ") from error


def _index(path: str | Path) -> VideoIndex:
    header = mp4.read_header(path)
    if header and (timeline := header.timeline()):
        index = VideoIndex(*timeline, 1 / header.ticks_per_second, header.size, header.checksum)
    else:
        index = demuxed_index(path)
    limits.require_frame_size(index.size, f"The video {path}")
    return index


def demuxed_index(path: str | Path) -> VideoIndex:
    """The index of a video in any container, for which FFmpeg reads the whole file."""
    with _opened(path) as (container, stream):
        packets, checksum, last = [], 0, None
        for packet in container.demux(stream):
            if packet.pts is not None:
                packets.append((packet.pts, packet.is_keyframe, packet.is_discard, packet.is_corrupt))
                checksum, last = zlib.crc32(memoryview(packet)[:_SAMPLED_BYTES], checksum), packet
        whole = sum(not corrupt for *_, corrupt in packets)
        if last is None or whole < max(stream.frames, len(packets)):
            raise _damaged(path, f"it holds {whole} of its {stream.frames} frames")
        if stream.codec_context.name != "rawvideo" and not any(bytes(last)):
            raise _damaged(path, "it ends in zeros")
        shown = sorted((pts, is_key) for pts, is_key, discarded, _ in packets if not discarded)
        return VideoIndex(
            timestamps=np.array([pts for pts, _ in shown], dtype=np.int64),
            keyframes=np.union1d([0], np.flatnonzero([is_key for _, is_key in shown])),
            seconds_per_tick=float(stream.time_base),
            size=(stream.height, stream.width),
            checksum=checksum,
        )


def quarter_turns(path: str | Path) -> int:
    """How often a player turns the frames anticlockwise. Phones store frames unturned, with the angle."""
    with _opened(path) as (container, stream):
        stream.thread_count = 1
        return next((round(frame.rotation / 90) % 4 for frame in container.decode(stream)), 0)


def iter_video(path: str | Path, numbers: Iterable[int] | None = None) -> Iterator[np.ndarray]:
    """RGB frames as uint8 (height, width, 3): those with these `numbers`, which must not decrease, or all."""
    index = video_index(path)
    wanted = list(range(len(index)) if numbers is None else numbers)
    with _opened(path) as (container, stream):
        if len(wanted) >= _FRAMES_WORTH_THREADS:
            stream.thread_type = "AUTO"
        else:
            stream.thread_count = 1
        decoded, upcoming, frame = container.decode(stream), 0, None
        for number in wanted:
            if frame is not None and number == upcoming - 1:
                yield frame.to_ndarray(format="rgb24").copy()
                continue
            if number >= len(index):
                raise _damaged(path, f"it has no frame {number}")
            timestamp = int(index.timestamps[number])
            keyframe = index.keyframes[np.searchsorted(index.keyframes, number, side="right") - 1]
            # A transport stream has no index of keyframes, and a seek in it may land past the frame.
            if keyframe > upcoming and container.format.name != "mpegts":
                container.seek(int(index.timestamps[keyframe]), stream=stream)
                decoded = container.decode(stream)
            frame = next((frame for frame in decoded if (frame.pts or 0) >= timestamp), None)
            if frame is None or frame.pts != timestamp or frame.is_corrupt:
                raise _damaged(path, f"frame {number} does not decode")
            upcoming = number + 1
            yield frame.to_ndarray(format="rgb24")


def write_video(
    path: str | Path,
    frames: Iterable[np.ndarray],
    fps: float,
    *,
    crf: int = 23,
    keyframe_interval: int = 30,
    b_frames: bool = True,
) -> None:
    """Write uint8 RGB frames as H.264 in MP4, atomically. A lower `crf` is a better picture and a larger file."""
    av = import_extra("av", "core[video]", "Writing video")
    frames = iter(frames)
    first = next(frames, None)
    if first is None:
        raise ValueError(f"no frames to write to {path}")
    height, width = first.shape[:2]
    with (
        atomic_file(path) as partial,
        av.open(str(partial.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        # The encoder's output otherwise depends on how many cores it finds and, with AVX-512, differs from run to run.
        repeatable = {"threads": "1", "x264-params": "cpu-independent=1"}
        options = {"crf": str(crf), "g": str(keyframe_interval), **repeatable, **({} if b_frames else {"bf": "0"})}
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width = height, width
        stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides
        for frame in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
