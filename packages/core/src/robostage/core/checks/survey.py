"""Running every check over a dataset. Memory holds a few numbers for each episode, and no pictures."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace

import numpy as np

from robostage.core.cache import cache_folder, in_turn
from robostage.core.checks.cameras import Sampled, camera_flags
from robostage.core.checks.endings import MOST_PEERS, Endings
from robostage.core.checks.flags import Findings, Flag
from robostage.core.checks.motions import (
    FEWEST_TO_COMPARE,
    Motion,
    MotionMeasures,
    MotionNorms,
    ending_flags,
    length_flags,
    motion_flags,
)
from robostage.core.checks.sampling import USUAL_RATE, SampleCache
from robostage.core.devices import usable_cores
from robostage.core.episodes import Episode, EpisodeSource, evenly_spread
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.core.pictures import is_depth
from robostage.core.prefetch import prefetch
from robostage.core.progress import track
from robostage.core.robot.recording import find_gaps
from robostage.core.roles import find_column

LARGE = 5000  # episodes; unless doubts are asked for, a larger dataset gets only a brief look for faults
_VERSION = 1
_EPISODES_FOR_NORMS = 100
_QUIET_EPISODES = 100
_MOST_THREADS = 16
_ENDINGS_AT_ONCE = 128
_SHORTEST_TASK = 20  # steps
_JOINT_MOVED = 0.05  # of its spread
_NO_KEYFRAMES = np.empty(0, np.uint8)


@dataclass(frozen=True, eq=False)
class Measured:
    task: str
    split: str | None
    sampled: Sampled
    motion: MotionMeasures | None
    gaps: Sequence[int]
    contents: tuple[str, ...]  # digests of its motion and of its pictures, by which copies are known


class Survey:
    """`steps` does the work, and `findings` may be asked for after any. Without `doubts` it looks only for faults."""

    def __init__(
        self,
        source: EpisodeSource,
        cameras: Sequence[str] | None = None,
        columns: tuple[str | None, str | None] = (None, None),
        *,
        doubts: bool = True,
    ) -> None:
        self.source, self._doubts, self.rate = source, doubts, source.fps or USUAL_RATE
        self.cameras = [name for name in (stored_cameras(source) if cameras is None else cameras) if not is_depth(name)]
        self.columns = columns[0] or find_column(source, "state"), columns[1] or find_column(source, "action")
        self.cache = SampleCache(source, briefly=not doubts)
        self.measured: dict[int, Measured] = {}
        self._own_flags = defaultdict[int, list[Flag]](list)
        self._positions = {number: position for position, number in enumerate(source.indices)}
        self._norms: MotionNorms | None = None

    def episode(self, number: int) -> Episode:
        return self.source[self._positions[number]]

    def steps(self, workers: int) -> Generator[None, None, None]:
        """Measure one episode at each step. The endings are judged after the last."""
        self._norms = self._fit_norms()
        with closing(prefetch(self._measure, self.source, workers=workers, ahead=2 * workers)) as results:
            for number, result in zip(self.source.indices, results, strict=True):
                if isinstance(result, Flag):
                    self._own_flags[number].append(result)
                else:
                    self.measured[number] = result
                yield
        if self._doubts:
            self._judge_endings()

    def findings(self) -> Findings:
        flags, notes = self._camera_flags()
        for number, own in self._own_flags.items():
            flags[number] += own
        if self._doubts:
            names = self._names()
            motions = {number: each.motion for number, each in self.measured.items() if each.motion is not None}
            for number, own in motion_flags(motions, names, self.rate).items():
                gaps = self.measured[number].gaps
                flags[number] += [flag for flag in own if not any(flag.start <= gap <= flag.end for gap in gaps)]
            for numbers in self._by_task():
                lengths = {number: self.measured[number].sampled.length for number in numbers}
                ends = {number: motions[number] for number in numbers if number in motions}
                for number, flag in itertools.chain(length_flags(lengths), ending_flags(ends, lengths, names)):
                    flags[number].append(flag)
            for number, each in self.measured.items():
                if gaps := each.gaps:
                    reason = (
                        f"its timestamps have {len(gaps)} {'gap' if len(gaps) == 1 else 'gaps'}, where rows were lost"
                    )
                    flags[number].append(Flag("dropped rows", reason, gaps[0] - 1, gaps[-1] + 1))
            notes += self._flag_duplicates(flags)
        return Findings({number: own for number, own in sorted(flags.items()) if own}, notes)

    def endings_of(self, task: str, findings: Findings) -> Endings | None:
        """None if the task has too few episodes with sound cameras."""
        unsound = {
            number
            for number, own in findings.flags.items()
            if any(flag.camera and flag.kind != "unfinished" for flag in own)
        }
        numbers = [number for number, each in self.measured.items() if each.task == task and number not in unsound]
        if len(numbers) < FEWEST_TO_COMPARE:
            return None
        # At random, since failures may come at regular places, as every tenth episode does.
        peers = [self.keyframes(number) for number in np.random.default_rng(0).permutation(numbers)[:MOST_PEERS]]
        stacked = {camera: np.array([each[camera] for each in peers]) for camera in self.cameras}
        live = {camera: frames for camera, frames in stacked.items() if np.ptp(frames, axis=1).any()}
        return Endings(live) if live else None

    def keyframes(self, number: int) -> dict[str, np.ndarray]:
        episode = self.episode(number)
        return {camera: self.cache.samples(episode, camera).keyframes for camera in self.cameras}

    def motion_of(self, episode: Episode) -> Motion | None:
        """With no state, the actions stand in for it."""
        found = [episode.column(name).reshape(episode.length, -1).astype(np.float64) for name in self.columns if name]
        if not found or not found[0].size:
            return None
        for name, values in zip(filter(None, self.columns), found, strict=True):
            if len(bad := np.argwhere(~np.isfinite(values))):
                raise DatasetError(f"In {episode}, {name!r} is NaN or infinite at step {bad[0, 0]}.")
        return found[0], found[1] if len(found) > 1 else found[0][:, :0]

    def _fit_norms(self) -> MotionNorms | None:
        motions = []
        for position in evenly_spread(len(self.source), _EPISODES_FOR_NORMS):
            try:
                if (episode := self.source[position]).length and (motion := self.motion_of(episode)):
                    motions.append(motion)
            except DatasetError:
                continue  # reported when that episode is measured
        return MotionNorms(motions, self.rate) if motions else None

    def _measure(self, episode: Episode) -> Measured | Flag:
        try:
            if not episode.length:
                raise DatasetError(f"There are no steps in {episode}.")
            cameras = {camera: self.cache.samples(episode, camera) for camera in self.cameras}
            motion, task, gaps = self.motion_of(episode), episode.task, find_gaps(episode)
        except DatasetError as error:
            return Flag("unreadable", error.problem.removesuffix("."), 0, 0, is_certain=True)
        contents, moved, measures = [], None, None
        if motion and self._norms and cameras:
            moved = np.abs(np.diff(motion[0][next(iter(cameras.values())).frames], axis=0)) / self._norms.state_spread
        if motion and self._norms and self._doubts:
            measures = self._norms.measure(*motion)
            contents += (
                [bytes_fingerprint(*(each.tobytes() for each in motion))] if np.ptp(motion[0], axis=0).any() else []
            )
        if self._doubts and any(np.ptp(each.keyframes, axis=0).any() for each in cameras.values()):
            contents.append(bytes_fingerprint(*(each.keyframes.tobytes() for each in cameras.values())))
        sampled = Sampled(
            episode.length,
            {camera: replace(samples, keyframes=_NO_KEYFRAMES) for camera, samples in cameras.items()},
            None if moved is None else np.linalg.norm(moved, axis=1),
            None if moved is None else np.mean(moved > _JOINT_MOVED, axis=1),
        )
        return Measured(task, episode.split, sampled, measures, gaps, tuple(contents))

    def _camera_flags(self) -> tuple[dict[int, list[Flag]], list[str]]:
        return camera_flags({number: each.sampled for number, each in self.measured.items()}, self.rate)

    def _by_task(self) -> list[list[int]]:
        """The episodes of each task, unless they are only snippets, whose lengths and ends say nothing."""
        tasks = defaultdict(list)
        for number, each in self.measured.items():
            tasks[each.task].append(number)
        lengths = ([self.measured[number].sampled.length for number in numbers] for numbers in tasks.values())
        return [
            numbers for numbers, own in zip(tasks.values(), lengths, strict=True) if np.median(own) >= _SHORTEST_TASK
        ]

    def _judge_endings(self) -> None:
        of_cameras = Findings(self._camera_flags()[0])
        for numbers in self._by_task():
            if len(numbers) < FEWEST_TO_COMPARE:
                continue
            if (endings := self.endings_of(self.measured[numbers[0]].task, of_cameras)) is None:
                continue
            sound = [
                number for number in numbers if not any(flag.is_certain for flag in of_cameras.flags.get(number, ()))
            ]
            for batch in itertools.batched(sound, _ENDINGS_AT_ONCE):
                for number, camera in zip(batch, endings.unfinished(list(map(self.keyframes, batch))), strict=True):
                    if camera:
                        length = self.measured[number].sampled.length
                        reason = f"in camera {camera!r} it does not end as most episodes of its task do"
                        self._own_flags[number].append(Flag("unfinished", reason, length - 1, length, camera=camera))

    def _flag_duplicates(self, flags: dict[int, list[Flag]]) -> list[str]:
        """A split that wholly repeats others is a matter of the dataset, and gets a note in place of flags."""
        firsts: dict[tuple[int, str], int] = {}
        copies = {}
        for number, each in self.measured.items():
            originals = [firsts.setdefault(key, number) for key in enumerate(each.contents)]
            if (original := min(originals, default=number)) != number:
                copies[number] = original, "motion" if len(originals) > 1 and originals[0] == original else "pictures"
        sizes = Counter(each.split for each in self.measured.values())
        repeated = [
            split for split, count in Counter(self.measured[n].split for n in copies).items() if count == sizes[split]
        ]
        for number, (original, what) in copies.items():
            if (each := self.measured[number]).split not in repeated:
                flags[number].append(
                    Flag("duplicate", f"it has the same {what} as episode {original}", 0, each.sampled.length)
                )
        return [f"Every episode of the split {split!r} repeats one of another split." for split in repeated]

    def _names(self) -> list[str]:
        return [
            f"{column}[{self.source.names[column][place] if column in self.source.names else place}]"
            for column in filter(None, self.columns)
            for place in range(self.source.width(column))
        ]


def stored_cameras(source: EpisodeSource) -> list[str]:
    """Metadata may list a camera that was never exported."""
    tried = [source[position] for position in evenly_spread(len(source), 5)]
    return [name for name in source.cameras if not all(each.missing_files([name]) for each in tried)] or list(
        source.cameras
    )


def check_dataset(
    source: EpisodeSource,
    cameras: Sequence[str] | None = None,
    columns: tuple[str | None, str | None] = (None, None),
    *,
    doubts: bool | None = None,
) -> Findings:
    """The findings on the selected episodes, which are kept until one of the dataset's files changes.

    `columns` are the state and the action, where they have no usual name. A dataset that is not large also gets its
    doubts flagged, unless `doubts` says otherwise.
    """
    survey = Survey(source, cameras, columns, doubts=len(source) <= LARGE if doubts is None else doubts)
    name = fingerprint([_VERSION, list(source.indices), survey.cameras, survey.columns])
    with closing(survey.cache) as cache:
        # Of the ranks that start together, one checks, and the others wait for its result.
        if (stored := cache.get(name, cache.stamp)) is None:
            with in_turn(cache_folder("checks") / f"{fingerprint(source.path)}.lock"):
                if (stored := cache.get(name, cache.stamp)) is None:
                    steps = survey.steps(min(usable_cores(), _MOST_THREADS))
                    for _ in track(
                        steps, "Checking cameras", len(source), "episodes", enabled=len(source) > _QUIET_EPISODES
                    ):
                        pass
                    found = survey.findings()
                    rows = [[number, *astuple(flag)] for number, own in found.flags.items() for flag in own]
                    cache.put(name, cache.stamp, json.dumps([rows, found.notes]).encode())
                    return found
    rows, notes = json.loads(stored)
    flags = defaultdict(list)
    for number, *flag in rows:
        flags[number].append(Flag(*flag))
    return Findings(dict(flags), notes)
