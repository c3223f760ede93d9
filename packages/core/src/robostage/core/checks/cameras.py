"""Black, frozen and swapped cameras. Each is judged against what the same camera shows in the other episodes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from robostage.core.checks.flags import Flag, runs_of
from robostage.core.checks.sampling import CameraSamples
from robostage.core.episodes import evenly_spread
from robostage.core.roles import is_wrist_camera

# Levels, from 0 to 255:
BLANK_CONTRAST, DARK = 4, 20
_NO_SIGNAL = 3  # a lens in the dark still has more noise than this
STILL = 2.5
_STILL_SHARE, _MOST_CODEC_NOISE = 0.08, 8  # a small, strongly compressed video is noisier, and also changes more

_LEAST_SECONDS = 0.9
_MOVING = 0.5  # of the robot's usual motion between two samples
_RARELY_STILL = 0.05
_MOST_JOINTS = 0.7
_FEWEST_FOR_SWAPS, _COMPARED_LOOKS = 5, 64
_SWAP_RATIO = 2.5


@dataclass(frozen=True, eq=False)
class Sampled:
    """One episode's cameras, and how the robot moved between their samples, if the dataset has its state."""

    length: int
    cameras: Mapping[str, CameraSamples]
    motion: np.ndarray | None  # in the state's usual spreads
    joints_moved: np.ndarray | None  # the share of the state's numbers that took part


def camera_flags(episodes: Mapping[int, Sampled], rate: float) -> tuple[dict[int, list[Flag]], list[str]]:
    """Each episode's flags, and notes on the cameras that are blank or still as a rule."""
    flags, notes = defaultdict[int, list[Flag]](list), []
    cameras = list(next(iter(episodes.values())).cameras) if episodes else []
    live = []
    for camera in cameras:
        if all(_is_blank(each.cameras[camera]).all() for each in episodes.values()):
            notes.append(f"Camera {camera!r} is blank in every episode.")
            continue
        if all(len(change := each.cameras[camera].change) and change.max() <= STILL for each in episodes.values()):
            notes.append(f"Camera {camera!r} shows no change in any episode.")
            continue
        live.append(camera)
        # With two arms, one wrist camera stands still whenever only the other arm moves.
        shares_the_robot = is_wrist_camera(camera) and sum(map(is_wrist_camera, cameras)) > 1
        freezes = _Freezes(list(episodes.values()), camera, rate, shares_the_robot)
        found = {number: [*_black(each, camera, rate), *freezes(each)] for number, each in episodes.items()}
        if (dead := sum(any(flag.is_certain for flag in own) for own in found.values())) > len(episodes) / 2:
            notes.append(
                f"Camera {camera!r} is black or frozen in {dead} of {len(episodes)} episodes, which are all kept."
            )
            found = {number: [replace(flag, is_certain=False) for flag in own] for number, own in found.items()}
        for number, own in found.items():
            flags[number] += own
    for pair in itertools.combinations(live, 2):
        for number, flag in _swaps({n: each for n, each in episodes.items() if not flags[n]}, *pair):
            flags[number].append(flag)
    return flags, notes


def _is_blank(samples: CameraSamples) -> np.ndarray:
    return (samples.contrast <= BLANK_CONTRAST) | (samples.brightest <= DARK)


def _black(episode: Sampled, camera: str, rate: float) -> Iterator[Flag]:
    samples = episode.cameras[camera]
    for first, end in runs_of(_is_blank(samples)):
        start, stop = int(samples.frames[first]), int(samples.frames[end - 1]) + 1
        is_dark, is_whole = samples.brightest[first:end].max() <= DARK, end - first == len(samples.frames)
        # A wrist camera may really look into a dark drawer, or at a plain surface.
        is_dead = is_dark and (not is_wrist_camera(camera) or samples.brightest[first:end].max() <= _NO_SIGNAL)
        is_certain = is_whole or (is_dead and stop - start >= _LEAST_SECONDS * rate)
        reason = f"camera {camera!r} is {'black' if is_dark else 'blank'}{' throughout' if is_whole else ''}"
        yield Flag("black", reason, start, stop, bool(is_certain), camera)


class _Freezes:
    """A picture that stands still is frozen only if the robot moves meanwhile, and that usually shows in it."""

    def __init__(self, episodes: Sequence[Sampled], camera: str, rate: float, shares_the_robot: bool) -> None:
        self._camera, self._rate, self._shares_the_robot = camera, rate, shares_the_robot
        live = [
            each for each in episodes if len(each.cameras[camera].change) and not _is_blank(each.cameras[camera]).all()
        ]
        motions = [float(np.quantile(each.motion, 0.6)) for each in live if each.motion is not None]
        self._moving = _MOVING * float(np.median(motions)) if motions else 0
        changes = [each.cameras[camera].change[self._is_moving(each)] for each in live]
        changes = [each for each in changes if len(each)] or [np.zeros(1)]
        usual = np.median([np.quantile(each, 0.75) for each in changes])
        self._still = float(np.clip(_STILL_SHARE * usual, STILL, _MOST_CODEC_NOISE))
        # The lower median, so that of two episodes the sound one sets the standard.
        still_shares = [np.mean(each <= self._still) for each in changes]
        self._shows_motion = bool(np.quantile(still_shares, 0.5, method="lower") <= _RARELY_STILL)

    def _is_moving(self, episode: Sampled) -> np.ndarray:
        intervals = len(episode.cameras[self._camera].change)
        return np.ones(intervals, bool) if episode.motion is None else episode.motion > self._moving

    def __call__(self, episode: Sampled) -> Iterator[Flag]:
        samples, is_moving = episode.cameras[self._camera], self._is_moving(episode)
        blank = _is_blank(samples)
        for first, end in runs_of((samples.change <= self._still) & ~blank[1:] & ~blank[:-1]):
            start, stop = int(samples.frames[first]), int(samples.frames[end]) + 1
            is_whole = stop - start == episode.length
            seconds = np.diff(samples.frames[first : end + 1])[is_moving[first:end]].sum() / self._rate
            if episode.joints_moved is None:
                if is_whole:
                    yield Flag("frozen", f"camera {self._camera!r} shows no change", start, stop, camera=self._camera)
            elif (self._shows_motion and seconds >= _LEAST_SECONDS) or (is_whole and seconds):
                is_explained = self._shares_the_robot and episode.joints_moved[first:end].max() < _MOST_JOINTS
                is_certain = self._shows_motion and seconds >= _LEAST_SECONDS and not is_explained
                reason = f"camera {self._camera!r} is frozen while the robot moves"
                yield Flag("frozen", reason, start, stop, bool(is_certain), self._camera)


def _swaps(episodes: Mapping[int, Sampled], first: str, second: str) -> Iterator[tuple[int, Flag]]:
    if len(episodes) < _FEWEST_FOR_SWAPS:
        return
    looks = np.array([[each.cameras[name].look.ravel() for name in (first, second)] for each in episodes.values()])
    peers = looks[evenly_spread(len(looks), _COMPARED_LOOKS)].astype(np.float32)

    def distances(own: int, other: int) -> np.ndarray:
        # To the nearest quarter of the peers, which allows for several scenes, and for a few others being swapped too.
        parts = (part.astype(np.float32) for part in np.array_split(looks[:, own], len(looks) // 256 + 1))
        return np.concatenate(
            [np.quantile(np.abs(part[:, None] - peers[:, other]).mean(axis=2), 0.35, 1) for part in parts]
        )

    straight, crossed = np.array([distances(0, 0), distances(1, 1)]), np.array([distances(0, 1), distances(1, 0)])
    can_be_told_apart = np.median(crossed / (straight + 1)) > _SWAP_RATIO
    is_swapped = (straight > _SWAP_RATIO * (crossed + 1)).all(axis=0) & can_be_told_apart
    for number, episode in itertools.compress(episodes.items(), is_swapped):
        yield number, Flag("swapped", f"cameras {first!r} and {second!r} are swapped", 0, episode.length, True, first)
