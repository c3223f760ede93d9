"""Scores from video: choose the references, make a scorer of them, and score each drawn segment."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from robostage.core.episodes import evenly_spread
from robostage.core.errors import DatasetError
from robostage.core.progress import Progress, say
from robostage.pbrl.encoding.cache import FeatureCache
from robostage.pbrl.episodes.pools import EpisodePool, distinct
from robostage.pbrl.episodes.videos import Video
from robostage.pbrl.labelling import self_check
from robostage.pbrl.labelling.familiarity import UNFAMILIAR, unfamiliarity
from robostage.pbrl.labelling.marks import marked_curves
from robostage.pbrl.labelling.references import Candidates
from robostage.pbrl.scorers import SCORERS, Features, Scorer, curves_on_threads, segment_scores
from robostage.pbrl.segments.sampling import look_up, segments
from robostage.pbrl.settings import PairSettings, VideoSettings

# Screening assumes that most demonstrations succeed. If it rejects this many, they may not, so the user is warned.
_MANY_PASSED_OVER = 5
_FEWEST_FRAMES = 2
_FEWEST_MARKED = 3  # successes that can be the references by themselves
_COMPARED_EPISODES = 12  # how many of a pool's episodes are checked for showing the references' scene
_HALFWAY = 0.5
_MOST_MARKED = 12  # of each kind, since every frame is compared with each

type Key = tuple[int, int]  # a side, and a position in its pool


class _Scored(NamedTuple):
    per_start: np.ndarray
    curve: np.ndarray


@dataclass
class TaskReferences:
    """A task's references, by position in the expert's pool, and what was found out about them."""

    places: list[int]
    passed_over: list[int]
    camera_weights: list[float] = field(default_factory=list)
    self_check: tuple[np.ndarray, np.ndarray] | None = None  # the scores and truths of pairs cut from them


class VideoLabeller:
    """With `tasks`, each task has references of its own; without, all episodes share one set, under the task ""."""

    def __init__(
        self,
        expert: EpisodePool,
        video: VideoSettings,
        settings: PairSettings,
        *,
        held_out: set[object],
        tasks: Sequence[str] | None,
    ) -> None:
        self.expert, self._video, self._settings = expert, video, settings
        self._by_task = tasks is not None
        self.cache, self._learns = FeatureCache(video), SCORERS[video.scorer].learns
        self._held_out = held_out
        allowed = [place for place in range(len(expert)) if video.published or expert.identity(place) not in held_out]
        self._candidates = {
            task: self._candidates_among([place for place in allowed if self._task(expert, place) == task], task)
            for task in tasks or [""]
        }
        self.references: dict[str, TaskReferences] = {}  # filled as tasks are scored
        self.warnings: list[str] = []
        self._scored: dict[Key, _Scored] = {}

    def every_episode(self, pools: Sequence[EpisodePool]) -> list[Key]:
        """The episodes that can be scored. A task that is in no pair has no references, so its episodes cannot."""
        return [
            (side, place)
            for side, pool in enumerate(pools)
            for place in range(len(pool))
            if self._task(pool, place) in self._candidates
        ]

    def contents(self, pools: Sequence[EpisodePool], episodes: Sequence[Key]) -> list[str]:
        """Digests of all the videos that scoring these episodes may read."""
        candidates = [place for candidates in self._candidates.values() for place in candidates.shortest_first]
        videos = self._videos(pools, candidates, episodes)
        self.cache.check(videos)
        return [video.content for video in videos]

    def score(self, pools: Sequence[EpisodePool], indices: np.ndarray) -> tuple[np.ndarray, dict[Key, np.ndarray]]:
        """The (pairs, 2) scores of the drawn pairs, and the progress of each episode that is in one."""
        curves = self.progress(pools, drawn_episodes(indices))
        return look_up(lambda side, place: self._scored[side, place].per_start, indices), curves

    def progress(
        self, pools: Sequence[EpisodePool], episodes: Sequence[Key], *, check: bool = False
    ) -> dict[Key, np.ndarray]:
        """Each episode's progress at every step. With `check`, the references are also scored against each other."""
        if new := [key for key in episodes if key not in self._scored]:
            needed = [place for candidates in self._candidates.values() for place in candidates.first_needed]
            self.cache.fill(self._videos(pools, needed, new))
            for task in self._candidates.keys() - self.references.keys():
                self.references[task] = self._choose(task)
            self.cache.release_encoder()
            with Progress(f"Scoring with {self._video.scorer}", len(new), "episodes") as progress:
                for task in self._candidates:
                    if own := [(side, place) for side, place in new if self._task(pools[side], place) == task]:
                        self._score_task(task, pools, own, progress, check)
        return {key: self._scored[key].curve for key in episodes}

    def _score_task(
        self, task: str, pools: Sequence[EpisodePool], episodes: Sequence[Key], progress: Progress, check: bool
    ) -> None:
        # Keyed by content, so that a copy of a reference, in any dataset, is not scored against that reference.
        references = _by_content([self.expert.videos(place) for place in self.references[task].places])
        numbers = {} if self._video.published else {content: number for number, content in enumerate(references)}
        to_score = _by_content([pools[side].videos(place) for side, place in episodes])
        if len(numbers) == 1 and numbers.keys() & to_score.keys():
            raise DatasetError(
                f"The only reference{self._of(task)}, {next(iter(references.values()))[0].name}, is also in a pool, "
                "and an episode is not scored against itself.",
                "Use two references or more (--n-demos-for-preference), or give separate ones with --expert."
                + (" If the task texts are rewordings of one task, use --any-task." if self._by_task else ""),
            )
        by_camera = [list(map(self.cache.load, videos)) for videos in zip(*references.values(), strict=True)]
        scorers = [SCORERS[self._video.scorer](features, self._video.context_num) for features in by_camera]
        if self._learns:
            self._teach(scorers, task, pools, skip=references.keys())
        weights = self._weigh_cameras(self.references[task], scorers, by_camera, check)
        progress.advance(len(episodes) - len(to_score))

        totals: dict[str, np.ndarray] = {}
        results = {}
        for camera, weight in enumerate(weights):
            loaded = ((self.cache.load(videos[camera]), numbers.get(key)) for key, videos in to_score.items())
            for (key, videos), curves in zip(to_score.items(), curves_on_threads(scorers[camera], loaded), strict=True):
                totals[key] = totals.get(key, 0) + weight * curves
                if camera == len(weights) - 1:
                    results[key] = self._per_step(totals.pop(key), videos[0])
                    progress.advance()
        for side, place in episodes:
            buffer = pools[side].buffer
            curves = results[_content(pools[side].videos(place))]
            self._scored[side, place] = self._segments(
                marked_curves(curves, buffer.label(place), buffer.first_row(place))
            )
        for side, pool in enumerate(distinct(pools)):
            places = [place for of_side, place in episodes if of_side == side]
            others = [place for place in places if _content(pool.videos(place)) not in references]
            self._compare(task, pool, others, by_camera)
        if (
            self._video.scorer in ("progress", "learned")
            and max(curves[:, 1:].max() for curves in results.values()) < _HALFWAY
        ):
            self._warn(
                f"No episode{self._of(task)} gets halfway through what the references of {self.expert.name} do. "
                "Either they all fail early, or the references are of another task: see --expert."
            )

    def _teach(self, scorers: Sequence[Scorer], task: str, pools: Sequence[EpisodePool], skip: Collection[str]) -> None:
        """Show each camera's scorer the episodes of the task that a person has marked."""
        marked: dict[bool, list[Sequence[Video]]] = {True: [], False: []}
        for pool in distinct(pools):
            for place in range(len(pool)):
                success = pool.buffer.label(place).success
                if (
                    success is not None
                    and self._task(pool, place) == task
                    and pool.identity(place) not in self._held_out
                ):
                    marked[success].append(pool.videos(place))
        chosen = [[own[place] for place in evenly_spread(len(own), _MOST_MARKED)] for own in marked.values()]
        if not any(chosen):
            return
        self.cache.fill([video for own in chosen for cameras in own for video in cameras], quiet=True)
        chosen = [[cameras for cameras in own if _content(cameras) not in skip] for own in chosen]
        say(f"Also learning from {len(chosen[0])} marked successes and {len(chosen[1])} failures{self._of(task)}.")
        for camera, scorer in enumerate(scorers):
            scorer.learn(*([self.cache.load(cameras[camera]) for cameras in own] for own in chosen))

    def _weigh_cameras(
        self, found: TaskReferences, scorers: Sequence[Scorer], by_camera: Sequence[Sequence[Features]], check: bool
    ) -> list[float]:
        if not found.camera_weights:
            found.camera_weights = [1 / len(scorers)] * len(scorers)
            if len(by_camera[0]) > 1 and (check or len(scorers) > 1):
                segment = math.ceil(self._settings.sequence_length / self._video.frame_stride)
                clips = self_check.cut_clips(list(map(len, by_camera[0])), segment)
                curves = [self_check.clip_curves(*camera, clips) for camera in zip(scorers, by_camera, strict=True)]
                cameras = self._video.cameras or ("",)  # the default one goes unnamed
                found.camera_weights = self_check.camera_weights(
                    cameras, clips, curves, scorers[0].wrist_trust
                ).tolist()
                joined = [np.tensordot(found.camera_weights, each, 1) for each in zip(*curves, strict=True)]
                found.self_check = self_check.judged_pairs(clips, joined, self._video.target, segment)
        return found.camera_weights

    def _per_step(self, curves: np.ndarray, video: Video) -> np.ndarray:
        """The curves, interpolated between the encoded frames."""
        numbers = self.cache.frame_numbers(video)
        if len(numbers) <= numbers[-1]:
            curves = np.stack([[row[0], *np.interp(np.arange(numbers[-1] + 1), numbers, row[1:])] for row in curves])
        return curves

    def _segments(self, curves: np.ndarray) -> _Scored:
        per_start = segment_scores(curves, self._video.target, self._settings.sequence_length, self._settings.gamma)
        return _Scored(per_start, curves[:, 1:].max(axis=0).astype(np.float32))

    def _compare(
        self, task: str, pool: EpisodePool, places: Sequence[int], by_camera: Sequence[Sequence[Features]]
    ) -> None:
        """Warn if the pool shows another scene than the references do."""
        places = places[:: math.ceil(len(places) / _COMPARED_EPISODES) or 1]
        for camera, references in enumerate(by_camera if places else ()):
            episodes = [self.cache.load(pool.videos(place)[camera]) for place in places]
            if unfamiliarity(episodes, references) > UNFAMILIAR:
                view = f" in camera {self._video.cameras[camera]}" if len(by_camera) > 1 else ""
                self._warn(
                    f"The episodes of {pool.name}{self._of(task)} do not look like the references of "
                    f"{self.expert.name}{view}. If those are of another task, scene or camera, the labels mean "
                    "nothing: see --expert and --camera."
                )

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            say(f"Warning: {message}")

    def _candidates_among(self, places: Sequence[int], task: str) -> Candidates:
        video, lengths, label = self._video, self.expert.buffer.episode_lengths, self.expert.buffer.label
        if marked := [place for place in places if label(place).reference and lengths[place] >= _FEWEST_FRAMES]:
            say(f"The references{self._of(task)} are the {len(marked)} episodes that are marked as such.")
            return Candidates.among(np.array(marked), lengths[marked], len(marked), screen=False)
        places = [place for place in places if label(place).success is not False]
        usable = np.array([place for place in places if lengths[place] >= _FEWEST_FRAMES], np.int64)
        if not len(usable):
            raise DatasetError(
                f"{self.expert.name} has no episode to serve as a reference{self._of(task)}: "
                f"one needs {_FEWEST_FRAMES} frames or more, and must be neither held out nor marked as a failure.",
                "Give demonstrations with --expert" + (", or ignore task texts with --any-task." if task else "."),
            )
        if skipped := [self.expert.buffer.number(place) for place in places if lengths[place] < _FEWEST_FRAMES]:
            say(f"One frame shows no progress, so these episodes of {self.expert.name} are not references: {skipped}.")
        if len(usable) < (wanted := video.n_demos_for_preference):
            say(f"{wanted} references were asked for{self._of(task)}; using the {len(usable)} that there are.")
        if self._learns and video.screens_references:
            if len(succeeded := [place for place in usable if label(place).success]) < _FEWEST_MARKED:
                return Candidates.to_rank(usable, wanted)
            return Candidates.among(np.array(succeeded), lengths[succeeded], wanted, screen=False)
        return Candidates.among(
            usable, lengths[usable], wanted, screen=video.screens_references, published=video.published
        )

    def _choose(self, task: str) -> TaskReferences:
        def load(places: Sequence[int]) -> list[Features]:
            videos = [self.expert.videos(place) for place in places]
            self.cache.fill([video for cameras in videos for video in cameras], quiet=True)
            return [self.cache.load(cameras[0]) for cameras in videos]

        found = TaskReferences(*self._candidates[task].choose(load))
        if numbers := sorted(map(self.expert.buffer.number, found.passed_over)):
            say(f"These episodes of {self.expert.name} do not end as the others do, so are not references: {numbers}.")
        if len(numbers) >= _MANY_PASSED_OVER:
            self._warn(
                f"Many of the shortest episodes of {self.expert.name}{self._of(task)} look unfinished, so those that "
                f"became references may be too: {sorted(map(self.expert.buffer.number, found.places))}. Watch them, "
                "or name good ones with --expert-episodes."
            )
        return found

    def _task(self, pool: EpisodePool, place: int) -> str:
        return pool.buffer.tasks[place] if self._by_task else ""

    def _of(self, task: str) -> str:
        return f" for the task {task!r}" if self._by_task else ""

    def _videos(self, pools: Sequence[EpisodePool], references: Sequence[int], episodes: Sequence[Key]) -> list[Video]:
        places = [(self.expert, place) for place in references] + [(pools[side], place) for side, place in episodes]
        return [video for pool, place in places for video in pool.videos(place)]


def drawn_episodes(indices: np.ndarray) -> list[Key]:
    return [(side, place) for side in (0, 1) for place in np.unique(segments(indices, side)[:, 0]).tolist()]


def _content(cameras: Sequence[Video]) -> str:
    return "".join(video.content for video in cameras)


def _by_content(episodes: Sequence[Sequence[Video]]) -> dict[str, Sequence[Video]]:
    return {_content(cameras): cameras for cameras in episodes}
