"""Resized frames at random, from memory where the dataset is small."""

import threading

import numpy as np

from robostage.core.episodes import Episode
from robostage.train.data.demonstrations import Demonstrations
from robostage.train.data.images import fitted_shape, resize_to_fit

# A cache of a smaller share than this would cost its memory and save next to nothing.
_LEAST_USEFUL_SHARE = 0.25


class FrameStore:
    """Each camera's frames, resized to fit `size`. Safe to share between threads.

    The episodes that fit in `cache_mb` are decoded whole on first use and kept, which is many times quicker than
    seeking in a video for each frame. A large dataset keeps nothing.
    """

    def __init__(self, demos: Demonstrations, size: int) -> None:
        self._demos, self._size = demos, size
        self._cameras = demos.config.cameras or ()
        pixels = sum(int(np.prod(fitted_shape(*demos.source.cameras[camera], size))) for camera in self._cameras)
        needed = np.cumsum([(episode.row(len(episode.actions) - 1) + 1) * pixels * 3 for episode in demos.episodes])
        budget = demos.config.cache_mb * 2**20
        cached = int(np.sum(needed <= budget)) if budget >= _LEAST_USEFUL_SHARE * needed[-1] else 0
        self._locks = {episode.number: threading.Lock() for episode in demos.episodes[:cached]}
        self._kept: dict[int, list[np.ndarray]] = {}

    def frames(self, number: int, step: int) -> list[np.ndarray]:
        """One frame for each camera. Do not write to them."""
        if number not in self._locks:
            episode = self._demos.handle(number)
            return [frame for camera in self._cameras for frame in self._decode(episode, camera, [step])]
        with self._locks[number]:
            if number not in self._kept:
                episode = self._demos.handle(number)
                self._kept[number] = [np.stack(self._decode(episode, camera, None)) for camera in self._cameras]
        return [frames[step] for frames in self._kept[number]]

    def _decode(self, episode: Episode, camera: str, steps: list[int] | None) -> list[np.ndarray]:
        resize = self._demos.config.image_resize
        return [resize_to_fit(frame, self._size, resize) for frame in episode.iter_frames(camera, steps)]
