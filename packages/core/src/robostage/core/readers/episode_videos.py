"""Cameras that are stored as one video for each episode."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import file_fingerprint
from robostage.core.video import iter_video, video_index

SIDE_CAMERA = "video"


def side_video(dataset: Path, number: int) -> Path:
    return dataset.parent / "videos" / f"episode_{number}.mp4"


def side_camera(dataset: Path) -> dict[str, tuple[int, int]]:
    """The camera that videos beside an HDF5 or zarr dataset make, if there are any."""
    videos = sorted((dataset.parent / "videos").glob("episode_*.mp4"))
    for video in videos:
        try:
            return {SIDE_CAMERA: video_index(video).size}
        except DatasetError:
            continue  # reported when its episode's frames are read; the columns are still good
    return {SIDE_CAMERA: (0, 0)} if videos else {}


class EpisodeWithVideos(Episode):
    """An episode whose cameras are each either a video of its own or stored by the format."""

    @abstractmethod
    def _own_video(self, camera: str) -> Path | None: ...

    @abstractmethod
    def _stored_frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]: ...

    @abstractmethod
    def _stored_fingerprint(self, camera: str) -> str: ...

    def extra_frame(self, camera: str) -> np.ndarray | None:
        self.source.require_cameras([camera])
        video = self._checked_video(camera)
        if video is None or len(video_index(video)) == self.length:
            return None
        return next(iter_video(video, [self.length]))

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return [video for video in map(self._own_video, cameras) if video and not video.is_file()]

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        video = self._checked_video(camera)
        return iter_video(video, indices) if video else self._stored_frames(camera, indices)

    def _camera_fingerprint(self, camera: str) -> str:
        video = self._checked_video(camera)
        return file_fingerprint(video) if video else self._stored_fingerprint(camera)

    def _checked_video(self, camera: str) -> Path | None:
        video = self._own_video(camera)
        # Rollout recorders add the picture after the last action.
        if video and (count := len(video_index(video))) not in (self.length, self.length + 1):
            raise DatasetError(
                f"The video {video} has {count} frames, but {self} has {self.length} steps.",
                "It needs one frame a step, and may have one more at the end. Check that it is this episode's video.",
            )
        return video
