"""Each video's features, computed once and cached under a digest of the video and the encoder."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from robostage.core.devices import usable_cores
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.files import atomic_file
from robostage.core.fingerprints import file_fingerprint, fingerprint
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress, say, track
from robostage.pbrl.scorers import Features
from robostage.pbrl.settings import TIMM_PREFIX, VideoSettings
from robostage.pbrl.videos import Video

FEATURES_VERSION = 1  # of the preprocessing and of the stored arrays
_PIXELS_PER_BATCH = 128 * 256 * 256
_FRAMES_PER_BATCH = {"cuda": 128, "cpu": 16}  # a CPU is fastest when a batch's maps fit its cache


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "robostage" / "pbrl"


def encoder_identity(settings: VideoSettings) -> dict[str, object]:
    """What tells one encoder's features from another's, found without loading it or importing torch."""
    name = settings.feature_extractor
    identity: dict[str, object] = {"encoder": name, "version": FEATURES_VERSION}
    if settings.encoder_weights is not None:
        weights = Path(settings.encoder_weights).expanduser()
        identity["weights"] = file_fingerprint(weights) if weights.is_file() else "missing"
    if name.startswith(TIMM_PREFIX) and "." not in name:
        identity["timm"] = version("timm")  # timm's version decides which weights a name without a tag gets
    if name == "r3m_resnet18":
        identity["divided_by_255"] = not settings.published
    return identity


class FeatureCache:
    """A file for each video. Several processes may share the folder, and a killed run keeps its finished videos."""

    def __init__(self, settings: VideoSettings) -> None:
        self._settings = settings
        self.identity = encoder_identity(settings)
        root = default_cache_dir() if settings.cache_dir is None else Path(settings.cache_dir).expanduser()
        self.folder = root.absolute() / fingerprint(self.identity)

    def fill(self, videos: Sequence[Video]) -> None:
        """Check every video, then encode those that are not in the cache. If there are none, load no encoder."""
        check_videos(videos)
        distinct = {self._path(video): video for video in videos}
        missing = [video for path, video in distinct.items() if not self._is_whole(path, video)]
        if not missing:
            say(f"The features of all {len(distinct)} videos are in the cache, {self.folder}.")
            return
        from robostage.pbrl.encoders import Encoder

        encoder = Encoder(self._settings)
        self._require_writable()
        total = sum(map(self._count, distinct.values()))
        done = total - sum(map(self._count, missing))
        batches = self._batches(missing, _FRAMES_PER_BATCH.get(encoder.device.type, 128))
        parts: list[dict[str, np.ndarray]] = []
        with (
            Progress(f"Encoding with {encoder.name} on {encoder.device}", total, "frames", done=done) as progress,
            closing(prefetch(lambda _: next(batches, None), itertools.count(), ahead=4)) as decoded,
        ):
            for video, frames, is_last in iter(decoded.__next__, None):
                parts.append(encoder(frames))
                progress.advance(len(frames))
                if is_last:
                    with atomic_file(self._path(video)) as partial:
                        partial.write_bytes(save({key: np.concatenate([p[key] for p in parts]) for key in parts[0]}))
                    parts.clear()

    def load(self, video: Video, *, maps: bool) -> Features:
        with safe_open(self._path(video), "np") as file:
            names = set(file.keys()) - {"pooled"} if maps else set()
            return Features(file.get_tensor("pooled"), {name: file.get_tensor(name) for name in sorted(names)})

    def _count(self, video: Video) -> int:
        return video.frame_count(with_extra=self._settings.published)

    def _path(self, video: Video) -> Path:
        return self.folder / f"{video.content}-{self._count(video)}.safetensors"

    def _is_whole(self, path: Path, video: Video) -> bool:
        try:
            with safe_open(path, "np") as file:
                return file.get_slice("pooled").get_shape()[0] == self._count(video)
        except (OSError, SafetensorError):
            return False

    def _require_writable(self) -> None:
        remedy = "Choose another folder with --cache-dir."
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"The feature cache {self.folder} cannot be made: {error.strerror}.", remedy) from error
        if not os.access(self.folder, os.W_OK):
            raise SettingsError(f"The feature cache {self.folder} cannot be written.", remedy)

    def _batches(self, videos: Iterable[Video], most: int) -> Iterator[tuple[Video, np.ndarray, bool]]:
        """Each video's frames in batches, with whether the batch is its last."""
        for video in videos:
            frames, left = video.frames(range(self._count(video))), self._count(video)
            for first in frames:
                size = min(most, _PIXELS_PER_BATCH // first[..., 0].size)
                batch = [first, *itertools.islice(frames, max(size - 1, 0))]
                if any(frame.shape != first.shape for frame in batch):
                    raise DatasetError(f"The frames of {video.name} differ in size.", "Export that episode again.")
                left -= len(batch)
                yield video, np.stack(batch), left == 0


def check_videos(videos: Sequence[Video]) -> None:
    """Raise for the first video that is missing, damaged or of the wrong length, and set each one's `content`."""
    unchecked = [video for video in dict.fromkeys(videos) if not video.content]
    workers = min(usable_cores(), 8)
    checked = prefetch(Video.check, unchecked, workers=workers, ahead=workers)
    list(track(checked, "Checking videos", len(unchecked), "videos"))
