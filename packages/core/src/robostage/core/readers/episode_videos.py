"""Cameras that are stored as one video for each episode."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import file_fingerprint
from robostage.core.read_errors import read_error
from robostage.core.video import iter_video, probe_video, video_index

SIDECAR_CAMERA = "video"


def sidecar_video(dataset: Path, number: int) -> Path:
    """Where rollout recorders put an episode's video: in a folder beside the HDF5 or zarr dataset."""
    return dataset.parent / "videos" / f"episode_{number}.mp4"


def sidecar_camera(dataset: Path) -> dict[str, tuple[int, int]]:
    """The name and size of the camera that the sidecar videos stand for; empty if there are none."""
    videos = sorted((dataset.parent / "videos").glob("episode_*.mp4"))
    for video in videos:
        try:
            return {SIDECAR_CAMERA: video_index(video).size}
        except DatasetError:
            continue  # reported when its episode's frames are read; the columns are still good
    return {SIDECAR_CAMERA: (0, 0)} if videos else {}


def has_extra_frame(video: Path, steps: int, episode: object = "its episode") -> bool:
    """Whether the video ends with a picture taken after the last action. Any other surplus or shortfall raises."""
    if (count := probe_video(video).frames) not in (steps, steps + 1):
        raise DatasetError(
            f"The video {video} has {count} frames, but {episode} has {steps} steps.",
            "It needs one frame a step, and may have one more at the end. Check that it is this episode's video.",
        )
    return count > steps


def video_fingerprint(video: str | Path) -> str:
    try:
        return file_fingerprint(video)
    except OSError as error:
        raise read_error(video, error, "The video ") from error


class EpisodeWithVideos(Episode):
    """An episode in which a camera may be a video file of just this episode. Other cameras use `_stored_frames`."""

    @abstractmethod
    def _episode_video(self, camera: str) -> Path | None: ...

    @abstractmethod
    def _stored_frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]: ...

    @abstractmethod
    def _stored_fingerprint(self, camera: str) -> str: ...

    def _probe_stored(self, camera: str) -> int:
        return 0

    def probe_camera(self, camera: str) -> int:
        video = self._checked_video(camera)
        return probe_video(video).checksum if video else self._probe_stored(camera)

    def extra_frame(self, camera: str) -> np.ndarray | None:
        self.source.require_cameras([camera])
        video = self._episode_video(camera)
        return next(iter_video(video, [self.length])) if video and has_extra_frame(video, self.length, self) else None

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return [video for video in map(self._episode_video, cameras) if video and not video.is_file()]

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        video = self._checked_video(camera)
        return iter_video(video, indices) if video else self._stored_frames(camera, indices)

    def _camera_fingerprint(self, camera: str) -> str:
        video = self._checked_video(camera)
        return video_fingerprint(video) if video else self._stored_fingerprint(camera)

    def _checked_video(self, camera: str) -> Path | None:
        if video := self._episode_video(camera):
            has_extra_frame(video, self.length, self)
        return video
