"""The episodes that one side of the pairs is drawn from, with their videos."""

from collections.abc import Sequence
from pathlib import Path

from robostage.core import open_dataset
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.hub import local_dataset
from robostage.core.readers.episode_videos import SIDECAR_CAMERA, sidecar_video
from robostage.core.roles import choose_cameras, is_wrist_camera
from robostage.pbrl.episodes.buffers import ReplayBuffer
from robostage.pbrl.episodes.videos import DatasetVideo, FileVideo, Video
from robostage.pbrl.settings import camera_names


def distinct[Side](sides: Sequence[Side]) -> Sequence[Side]:
    """Both sides' pools or buffers, or only the first where the second is the same object."""
    return sides[:1] if sides[0] is sides[1] else sides


def main_and_wrist_cameras(buffers: Sequence[ReplayBuffer | None]) -> str | None:
    """As a value of --camera, if all these buffers were read from datasets with the same two."""
    sources = [buffer.source for buffer in buffers if buffer is not None]
    found = {choose_cameras(one, None, "--camera") if one and len(one.cameras) > 1 else () for one in sources}
    main, *others = found.pop() or ("",)
    wrist = next(filter(is_wrist_camera, others), None)
    return f"{main},{wrist}" if wrist and not found and SIDECAR_CAMERA not in (main, *others) else None


class EpisodePool:
    """For a buffer that was not read from a dataset, `path` names the dataset with the frames, in it or beside it."""

    def __init__(self, buffer: ReplayBuffer, path: str | Path | None = None, camera: str | None = None) -> None:
        self.buffer, self.name = buffer, buffer.name
        self._cameras: tuple[str | None, ...] = camera_names(camera) or (None,)
        self._source = buffer.source
        self.path = None if self._source is None else self._source.path
        if path is not None and (self.path is None or local_dataset(path).resolve() != self.path.resolve()):
            self.path, self._source = local_dataset(path), None
        self._origin = id(buffer) if self.path is None else self.path.resolve()
        self._videos: dict[int, list[Video]] = {}

    def __len__(self) -> int:
        return len(self.buffer)

    def identity(self, position: int) -> object:
        """Equal for the same episode of the same dataset, whichever pool holds it."""
        return self._origin, self.buffer.number(position)

    def video(self, position: int) -> Video:
        """The first camera's, which is the one that is shown."""
        return self.videos(position)[0]

    def videos(self, position: int) -> list[Video]:
        """One for each camera."""
        if position not in self._videos:
            self._videos[position] = [self._find_video(position, camera) for camera in self._cameras]
        return self._videos[position]

    def _find_video(self, position: int, camera: str | None) -> Video:
        if self.path is None:
            raise SettingsError(
                f"Labels from video need the frames of {self.name}, and no path to them was given.",
                "Set dataset_1_path and dataset_2_path, and dataset_expert_path with an expert buffer.",
            )
        steps, file = int(self.buffer.episode_lengths[position]), sidecar_video(self.path, self.buffer.number(position))
        if self._source is None:
            # The caller loaded the buffer, perhaps from a format that we cannot read, so sidecar videos come first.
            if camera in (None, SIDECAR_CAMERA) and any(file.parent.glob("episode_*.mp4")):
                return FileVideo(file, steps)
            self._source = self._open_for_frames(self.path, file)
        return DatasetVideo(self._source, position, self._choose_camera(self._source, camera), steps)

    def _open_for_frames(self, path: Path, expected: Path) -> EpisodeSource:
        try:
            source = open_dataset(path, None if self.buffer.source is None else self.buffer.source.indices)
        except DatasetError as error:
            raise DatasetError(
                f"The video {expected} is missing, and the dataset gives no frames either: {error.problem}",
                "Put videos/episode_<i>.mp4 beside the dataset's file, or give the path of a dataset with images.",
            ) from error
        if len(source) < len(self):
            raise DatasetError(
                f"{path} has {len(source)} episodes, but {self.name} has {len(self)}.",
                "Give the path of the dataset that the buffer was loaded from.",
            )
        return source

    def _choose_camera(self, source: EpisodeSource, camera: str | None) -> str:
        # --camera applies to both pools. A pool that has only sidecar videos uses them, whichever one it names.
        if SIDECAR_CAMERA in source.cameras and (camera is None or len(source.cameras) == len(self._cameras) == 1):
            return SIDECAR_CAMERA
        return choose_cameras(source, [camera] if camera else None, "--camera")[0]
