"""Each video's features, computed once and cached under a digest of the video and the encoder."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from robostage.core.cache import cache_folder
from robostage.core.devices import usable_cores
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.files import atomic_file
from robostage.core.fingerprints import file_fingerprint, fingerprint
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress, say, track
from robostage.pbrl.encoding.published import published_weights
from robostage.pbrl.episodes.videos import Video
from robostage.pbrl.scorers import SCORERS, Features
from robostage.pbrl.settings import MOST_FRAMES, NAMED_ENCODERS, OBJECT_MODEL, TIMM_PREFIX, VideoSettings

if TYPE_CHECKING:
    from robostage.pbrl.encoding.encoders import Encoder

FEATURES_VERSION = 1  # of the preprocessing and of the stored arrays
_PIXELS_PER_BATCH = 128 * 256 * 256
_FRAMES_PER_BATCH = {"cuda": 128, "cpu": 16}  # a CPU is fastest when a batch's maps fit its cache
_DETAIL = "shallow"  # the largest map, which is stored only if it will be used
_TYPES = {"U8": np.uint8, "F16": np.float16, "F32": np.float32}


def encoder_identity(settings: VideoSettings) -> dict[str, object]:
    """What tells one encoder's features from another's, found without loading it or importing torch."""
    name = settings.feature_extractor
    identity: dict[str, object] = {"encoder": name, "version": FEATURES_VERSION}
    if settings.encoder_weights is not None:
        identity["weights"] = file_fingerprint(published_weights(name).locate(settings.encoder_weights))
    if name.startswith(TIMM_PREFIX) and "." not in name:
        identity["timm"] = version("timm")  # timm's version decides which weights a name without a tag gets
    if name == "r3m_resnet18":
        identity["divided_by_255"] = not settings.published
    if settings.frame_size is not None:
        identity["frame_size"] = settings.frame_size
    if SCORERS[settings.scorer].reads_objects:
        identity["objects"] = OBJECT_MODEL
    return identity


class FeatureCache:
    """A file for each video. Several processes may share the folder, and a killed run keeps its finished videos."""

    def __init__(self, settings: VideoSettings) -> None:
        self._settings = settings
        self.identity = encoder_identity(settings)
        root = cache_folder("pbrl") if settings.cache_dir is None else Path(settings.cache_dir).expanduser()
        self.folder = root.absolute() / fingerprint(self.identity)
        self._detail = SCORERS[settings.scorer].uses_detail or settings.screens_references
        self._encoder: Encoder | None = None

    def check(self, videos: Sequence[Video]) -> None:
        """Raise for the first video that is too long, missing or damaged, and set each one's `content`."""
        for video in videos:
            if video.steps > MOST_FRAMES * self._settings.frame_stride:
                raise SettingsError(
                    f"There are {video.steps:,} frames in {video.name}, and at most {MOST_FRAMES:,} can be scored.",
                    f"Use --frame-stride {-(-video.steps // MOST_FRAMES)} or more.",
                )
        unchecked = [video for video in dict.fromkeys(videos) if not video.content]
        workers = min(usable_cores(), 8)
        checked = prefetch(Video.check, unchecked, workers=workers, ahead=workers)
        list(track(checked, "Checking videos", len(unchecked), "videos"))

    def fill(self, videos: Sequence[Video], *, quiet: bool = False) -> None:
        """Check every video, then encode those that are not in the cache. If there are none, load no encoder."""
        self.check(videos)
        distinct = {self._path(video, self._detail): video for video in videos}
        missing = [video for video in distinct.values() if self._entry(video) is None]
        if not missing:
            if not quiet:
                say(f"The features of all {len(distinct)} videos are in the cache, {self.folder}.")
            return
        name = self._settings.feature_extractor
        if self._encoder is None and name in NAMED_ENCODERS:  # find its weights before the slow import of torch
            published_weights(name).locate(self._settings.encoder_weights)
        from robostage.pbrl.encoding import encoders

        encoder = self._encoder = self._encoder or encoders.Encoder(self._settings)
        self._require_writable()
        total = sum(map(self._count, distinct.values()))
        done = total - sum(map(self._count, missing))
        batches = self._batches(missing, _FRAMES_PER_BATCH.get(encoder.device.type, 128))
        arrays: dict[str, np.ndarray] = {}
        with (
            Progress(f"Encoding with {encoder.name} on {encoder.device}", total, "frames", done=done) as progress,
            closing(prefetch(lambda _: next(batches, None), itertools.count(), ahead=4)) as decoded,
        ):
            for video, start, frames in iter(decoded.__next__, None):
                count = self._count(video)
                for name, part in encoder(frames).items():
                    if self._detail or name != _DETAIL:
                        if not start:
                            arrays[name] = np.empty((count, *part.shape[1:]), part.dtype)
                        arrays[name][start : start + len(part)] = part
                progress.advance(len(frames))
                if start + len(frames) == count:
                    with atomic_file(self._path(video, self._detail)) as partial:
                        _save(arrays, partial)
                    arrays.clear()

    def release_encoder(self) -> None:
        """Give back its memory, which may be that of a GPU on which a trainer is about to start."""
        self._encoder = None

    def load(self, video: Video) -> Features:
        """The arrays are mapped from the file, so only the frames that are used are read."""
        path = self._entry(video)
        if path is None:
            raise DatasetError(f"The features of {video.name} have gone from {self.folder}.", "Run the build again.")
        arrays = _mapped(path)
        return Features(arrays.pop("pooled"), arrays)

    def frame_numbers(self, video: Video) -> list[int]:
        """The frames that are encoded. The last always is, since it shows how the episode ended."""
        count = video.frame_count(with_extra=self._settings.published)
        return [*range(0, count - 1, self._settings.frame_stride), count - 1]

    def _count(self, video: Video) -> int:
        return len(self.frame_numbers(video))

    def _path(self, video: Video, detail: bool) -> Path:
        stride, count = self._settings.frame_stride, video.frame_count(with_extra=self._settings.published)
        options = (f"-every{stride}" if stride > 1 else "") + ("-detail" if detail else "")
        return self.folder / f"{video.content}-{count}{options}.safetensors"

    def _entry(self, video: Video) -> Path | None:
        """A whole file with at least the maps that the scorer uses."""
        for path in (self._path(video, detail) for detail in (True, self._detail)):
            with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
                if file.get_slice("pooled").get_shape()[0] == self._count(video):
                    return path
        return None

    def _require_writable(self) -> None:
        remedy = "Choose another folder with --cache-dir."
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"The feature cache {self.folder} cannot be made: {error.strerror}.", remedy) from error
        if not os.access(self.folder, os.W_OK):
            raise SettingsError(f"The feature cache {self.folder} cannot be written.", remedy)

    def _batches(self, videos: Iterable[Video], most: int) -> Iterator[tuple[Video, int, np.ndarray]]:
        """Each video's frames in batches, with the number of frames before the batch."""
        for video in videos:
            frames = (shrunk(frame, self._settings.frame_size) for frame in video.frames(self.frame_numbers(video)))
            start = 0
            for first in frames:
                size = min(most, _PIXELS_PER_BATCH // first[..., 0].size)
                batch = [first, *itertools.islice(frames, max(size - 1, 0))]
                if any(frame.shape != first.shape for frame in batch):
                    raise DatasetError(f"The frames of {video.name} differ in size.", "Export that episode again.")
                yield video, start, np.stack(batch)
                start += len(batch)


def shrunk(frame: np.ndarray, short_side: int | None) -> np.ndarray:
    if short_side is None or min(frame.shape[:2]) <= short_side:
        return frame
    height, width = (round(side * short_side / min(frame.shape[:2])) for side in frame.shape[:2])
    return cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)


def _save(arrays: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its file private, and several users may share the cache
    try:
        save_file(arrays, path)
    except SafetensorError as error:
        raise SettingsError(f"The feature cache cannot be written: {error}.", "Choose another --cache-dir.") from error
    path.chmod(mode)


def _mapped(path: Path) -> dict[str, np.ndarray]:
    """A safetensors file's arrays. The library's numpy reader would copy each into memory."""
    content = np.asarray(np.memmap(path, np.uint8, "c"))
    start = 8 + int(content[:8].view("<u8")[0])
    header, data = json.loads(content[8:start].tobytes()), content[start:]
    return {
        name: data[slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }
