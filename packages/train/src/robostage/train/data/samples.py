"""One training sample, from a frame's number to its images, chunk and tracks, all still in the data's units."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from robostage.core.retime.demonstration import EpisodeRetimer
from robostage.core.robot.speeds import Auto, Speed
from robostage.core.roles import is_wrist_camera
from robostage.train.data.demonstrations import Demonstration, Demonstrations
from robostage.train.data.frames import FrameStore
from robostage.train.data.images import Reframing, jitter_colour, pad_to_square
from robostage.train.data.points import POINTS_BY_VIEW, TrackWindows
from robostage.train.data.profiles import retimer_for
from robostage.train.retime import Retimed, RetimeSettings


@dataclass(eq=False)
class Sample:
    """Shapes: V speeds (one, but for a shared prefix), T steps of a chunk."""

    episode: Demonstration
    frame: int
    speeds: tuple[Speed, ...]
    rng: np.random.Generator
    augmented: bool
    chunks: list[Retimed] = field(init=False)  # V of them
    images: list[np.ndarray] = field(init=False)  # uint8, in the order of the config's cameras
    state: np.ndarray = field(init=False)  # the robot's, or the query points
    tracks: np.ndarray = field(init=False)  # (V, T, 39, 2), with track targets only
    track_mask: np.ndarray = field(init=False)  # (V, T, 39)


class SampleMaker:
    """Runs `steps` in order on a new `Sample`. Safe to share between threads.

    With no `image_size`, the frames stay as the cameras gave them, for a policy that resizes them itself.
    """

    def __init__(self, demos: Demonstrations, image_size: int | None, horizon: int) -> None:
        self._demos, self._image_size, self._horizon = demos, image_size, horizon
        config = demos.config
        self._cameras = config.cameras or ()
        self._frames = FrameStore(demos, image_size) if image_size else None
        self._retimers: dict[tuple[int, RetimeSettings | None], EpisodeRetimer] = {}
        self.retime_settings = functools.cache(self._retime_settings)
        self.steps: list[Callable[[Sample], None]] = [self._retime_actions, self._read_state, self._read_images]
        if config.include_track_targets:
            largest = TrackWindows.bytes_per_frame(demos.source) * max(len(e.actions) for e in demos.episodes)
            remember = functools.lru_cache(max(1, config.cache_mb * 2**20 // largest))
            self._windows = remember(lambda number: TrackWindows.read(demos.handle(number)))
            self.steps.append(self._retime_tracks)
        if config.augment:
            self.steps.append(self._augment)
        self.steps.append(self._pad_images)

    def make(
        self, episode: Demonstration, frame: int, speeds: tuple[Speed, ...], rng: np.random.Generator, training: bool
    ) -> Sample:
        sample = Sample(episode, frame, speeds, rng, augmented=training and self._demos.config.augment)
        for step in self.steps:
            step(sample)
        return sample

    def _retime_settings(self, speed: float) -> RetimeSettings:
        demos = self._demos
        if speed not in demos.config.speeds and demos.config.speeds == (1,):
            # A speed that only held-out samples have may be the first to need the data's conventions.
            demos = demos.with_config(dataclasses.replace(demos.config, online_sliding_speeds=(speed,)))
        return demos.config.retime_settings()

    def _retime_actions(self, sample: Sample) -> None:
        sample.chunks = []
        for speed in sample.speeds:
            settings = None if isinstance(speed, Auto) else self.retime_settings(speed)
            if (key := (sample.episode.number, settings)) not in self._retimers:
                self._retimers[key] = (
                    EpisodeRetimer(sample.episode, settings)
                    if settings
                    else retimer_for(self._demos, sample.episode, speed)
                )
            sample.chunks.append(self._retimers[key].chunk(sample.frame, speed, self._horizon, sample.rng))
        sample.frame = sample.chunks[0].start  # a frame inside a block is no valid observation; the block's first is

    def _read_state(self, sample: Sample) -> None:
        sample.state = sample.episode.states[sample.frame].copy()

    def _read_images(self, sample: Sample) -> None:
        row = sample.episode.row(sample.frame)
        if self._frames is None:
            episode = self._demos.handle(sample.episode.number)
            sample.images = [episode.frames(camera, [row])[0] for camera in self._cameras]
        else:
            sample.images = self._frames.frames(sample.episode.number, row)

    def _retime_tracks(self, sample: Sample) -> None:
        offsets = np.stack([chunk.times[:-1] for chunk in sample.chunks]) - sample.frame
        sample.tracks, known = self._windows(sample.episode.number).at(sample.frame, offsets)
        has_query = ~np.isnan(sample.state.reshape(-1, 2)).any(axis=1)
        sample.track_mask = known & has_query & np.stack([chunk.valid for chunk in sample.chunks])[..., None]

    def _augment(self, sample: Sample) -> None:
        if not sample.augmented:
            return
        for view, camera in enumerate(self._cameras):
            image = sample.images[view]
            if not is_wrist_camera(camera):
                reframing = Reframing.draw(sample.rng)
                image = reframing.move_frame(image)
                for points in self._points_in_view(sample, view):
                    points[:] = reframing.move_points(points, image.shape[0], image.shape[1])
            sample.images[view] = jitter_colour(image, sample.rng)

    def _points_in_view(self, sample: Sample, view: int) -> list[np.ndarray]:
        config = self._demos.config
        if not config.query_points or view >= len(POINTS_BY_VIEW):
            return []
        every = [sample.state.reshape(-1, 2), *([sample.tracks] if config.include_track_targets else [])]
        return [points[..., POINTS_BY_VIEW[view], :] for points in every]

    def _pad_images(self, sample: Sample) -> None:
        if self._image_size:
            sample.images = [pad_to_square(image, self._image_size) for image in sample.images]
