"""Video files, addressed by frame number."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError, import_extra
from robostage.core.files import atomic_file, file_stamp, refuse_lfs_pointer

# Starting a decoder's threads costs more than they save on a few frames.
_FRAMES_WORTH_THREADS = 16


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """Where a video's frames lie, found without decoding any."""

    timestamps: np.ndarray  # one for each frame, increasing, in ticks
    keyframes: np.ndarray  # frame numbers
    seconds_per_tick: float
    size: tuple[int, int]  # height, width

    def __len__(self) -> int:
        return len(self.timestamps)


def _damaged(path: Path, cause: object) -> DatasetError:
    return DatasetError(f"The video {path} is truncated or damaged: {cause}.", "Download or export it again.")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    av = import_extra("av", "core[video]", "Reading video")
    refuse_lfs_pointer(path)
    try:
        # An absolute path, so that FFmpeg never takes a name with a colon for a protocol.
        with av.open(str(path.absolute())) as container:
            if not container.streams.video:
                raise _damaged(path, "it has no video stream")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise _damaged(path, error.strerror) from error


def video_index(path: str | Path) -> VideoIndex:
    path = Path(path)
    if not path.is_file():
        raise DatasetError(f"The video {path} is missing.", "Finish the download, or leave that episode out.")
    return _index(path, file_stamp(path))


@lru_cache(maxsize=4096)
def _index(path: Path, version: object) -> VideoIndex:
    with _opened(path) as (container, stream):
        packets = [
            (packet.pts, packet.is_keyframe, packet.is_discard, packet.is_corrupt)
            for packet in container.demux(stream)
            if packet.pts is not None
        ]
        whole = sum(not corrupt for *_, corrupt in packets)
        if whole < max(stream.frames, len(packets), 1):
            raise _damaged(path, f"it holds {whole} of its {stream.frames} frames")
        shown = sorted((pts, is_key) for pts, is_key, discarded, _ in packets if not discarded)
        return VideoIndex(
            timestamps=np.array([pts for pts, _ in shown], dtype=np.int64),
            keyframes=np.union1d([0], np.flatnonzero([is_key for _, is_key in shown])),
            seconds_per_tick=float(stream.time_base),
            size=(stream.height, stream.width),
        )


def iter_video(path: str | Path, numbers: Iterable[int] | None = None) -> Iterator[np.ndarray]:
    """RGB frames as uint8 (height, width, 3): those with these increasing `numbers`, or all."""
    path = Path(path)
    index = video_index(path)
    wanted = list(range(len(index)) if numbers is None else numbers)
    with _opened(path) as (container, stream):
        if len(wanted) >= _FRAMES_WORTH_THREADS:
            stream.thread_type = "AUTO"
        else:
            stream.thread_count = 1
        decoded, upcoming = container.decode(stream), 0
        for number in wanted:
            timestamp = int(index.timestamps[number])
            keyframe = index.keyframes[np.searchsorted(index.keyframes, number, side="right") - 1]
            if keyframe > upcoming:
                container.seek(int(index.timestamps[keyframe]), stream=stream)
                decoded = container.decode(stream)
            frame = next((frame for frame in decoded if frame.pts >= timestamp), None)
            if frame is None or frame.pts != timestamp or frame.is_corrupt:
                raise _damaged(path, f"frame {number} does not decode")
            upcoming = number + 1
            yield frame.to_ndarray(format="rgb24")


def write_video(
    path: str | Path, frames: Iterable[np.ndarray], fps: float, *, crf: int = 23, keyframe_interval: int = 30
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
        # One thread, since the encoder's output otherwise depends on how many cores it finds.
        options = {"crf": str(crf), "g": str(keyframe_interval), "threads": "1"}
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width = height, width
        stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides
        for frame in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
