"""Scores from video: choose the references, make a scorer of them, and score each drawn segment."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.progress import Progress, say
from robostage.pbrl.features import FeatureCache, check_videos
from robostage.pbrl.pools import Pool
from robostage.pbrl.sampling import look_up
from robostage.pbrl.scorers import SCORERS, curves_on_threads, segment_scores
from robostage.pbrl.settings import PairSettings, VideoSettings
from robostage.pbrl.videos import Video

_FEWEST_FRAMES = 2


class _Scored(NamedTuple):
    per_start: np.ndarray
    curve: np.ndarray


def shortest(lengths: np.ndarray, count: int, *, published: bool = False) -> np.ndarray:
    """The positions of the `count` shortest. `published` breaks ties as PGPG's code does, by argpartition."""
    if published and count < len(lengths):
        return np.argpartition(lengths, count)[:count]
    return np.argsort(lengths, kind="stable")[:count]


class VideoLabeller:
    """With `tasks`, each task has references of its own; without, all episodes share one set, under the task ""."""

    def __init__(
        self,
        expert: Pool,
        video: VideoSettings,
        settings: PairSettings,
        *,
        held_out: set[object],
        tasks: Sequence[str] | None,
    ) -> None:
        self.expert, self._video, self._settings = expert, video, settings
        self._by_task = tasks is not None
        self.cache = FeatureCache(video)
        candidates = [
            place for place in range(len(expert)) if video.published or expert.identity(place) not in held_out
        ]
        self.references = {
            task: self._choose([place for place in candidates if self._task(expert, place) == task], task)
            for task in tasks or [""]
        }

    def contents(self, pools: Sequence[Pool], segments: Sequence[np.ndarray]) -> list[str]:
        """Digests of all the videos that scoring these segments reads."""
        videos = self._videos(pools, self._episodes(segments))
        check_videos(videos)
        return [video.content for video in videos]

    def score(
        self, pools: Sequence[Pool], segments: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, dict[tuple[int, int], np.ndarray]]:
        """The (pairs, 2) scores of each side's [episode, start] rows, and each (side, episode)'s progress."""
        episodes = self._episodes(segments)
        if not episodes:
            return np.empty((0, 2)), {}
        self.cache.fill(self._videos(pools, episodes))
        scored: dict[tuple[int, int], _Scored] = {}
        with Progress(f"Scoring with {self._video.scorer}", len(episodes), "episodes") as progress:
            for task in self.references:
                videos = {
                    (side, place): pools[side].video(place)
                    for side, place in episodes
                    if self._task(pools[side], place) == task
                }
                scored |= zip(videos, self._score_task(task, list(videos.values()), progress), strict=True)

        def of_side(side: int) -> np.ndarray:
            return look_up(lambda place: scored[side, place].per_start, segments[side])

        return np.stack([of_side(0), of_side(1)], axis=1), {key: result.curve for key, result in scored.items()}

    def _score_task(self, task: str, videos: Sequence[Video], progress: Progress) -> list[_Scored]:
        if not videos:
            return []
        kind, settings = SCORERS[self._video.scorer], self._settings
        # Keyed by content, so that a copy of a reference, in any dataset, is not scored against that reference.
        references = {(video := self.expert.video(place)).content: video for place in self.references[task]}
        numbers = {} if self._video.published else {content: number for number, content in enumerate(references)}
        if len(numbers) == 1 and any(video.content in numbers for video in videos):
            raise DatasetError(
                f"The only reference{self._of(task)}, {next(iter(references.values())).name}, is also in a pool, "
                "and an episode is not scored against itself.",
                "Use two references or more (--n-demos-for-preference), or give separate ones with --expert."
                + (" If the task texts are rewordings of one task, use --any-task." if self._by_task else ""),
            )
        features = [self.cache.load(video, maps=kind.uses_maps) for video in references.values()]
        scorer = kind(features, self._video.context_num)
        distinct = {video.content: video for video in videos}
        progress.advance(len(videos) - len(distinct))
        episodes = ((self.cache.load(video, maps=kind.uses_maps), numbers.get(key)) for key, video in distinct.items())
        results = {}
        for video, curves in zip(distinct.values(), curves_on_threads(scorer, episodes), strict=True):
            per_start = segment_scores(curves, self._video.target, settings.sequence_length, settings.gamma)
            results[video.content] = _Scored(per_start, curves[:, 1:].max(axis=0).astype(np.float32))
            progress.advance()
        return [results[video.content] for video in videos]

    def _choose(self, candidates: Sequence[int], task: str) -> list[int]:
        lengths, wanted = self.expert.buffer.episode_lengths, self._video.n_demos_for_preference
        usable = np.array([place for place in candidates if lengths[place] >= _FEWEST_FRAMES], np.int64)
        if not len(usable):
            raise DatasetError(
                f"{self.expert.name} has no episode to serve as a reference{self._of(task)}: "
                f"one needs {_FEWEST_FRAMES} frames or more, and must not be held out.",
                "Give demonstrations with --expert" + (", or ignore task texts with --any-task." if task else "."),
            )
        if skipped := [self.expert.buffer.number(place) for place in candidates if lengths[place] < _FEWEST_FRAMES]:
            say(f"One frame shows no progress, so these episodes of {self.expert.name} are not references: {skipped}.")
        if len(usable) < wanted:
            say(f"{wanted} references were asked for{self._of(task)}; using the {len(usable)} that there are.")
        return usable[shortest(lengths[usable], wanted, published=self._video.published)].tolist()

    def _task(self, pool: Pool, place: int) -> str:
        return pool.buffer.tasks[place] if self._by_task else ""

    def _of(self, task: str) -> str:
        return f" for the task {task!r}" if self._by_task else ""

    def _videos(self, pools: Sequence[Pool], episodes: Sequence[tuple[int, int]]) -> list[Video]:
        references = [self.expert.video(place) for places in self.references.values() for place in places]
        return references + [pools[side].video(place) for side, place in episodes]

    @staticmethod
    def _episodes(segments: Sequence[np.ndarray]) -> list[tuple[int, int]]:
        return [(side, place) for side, rows in enumerate(segments) for place in np.unique(rows[:, 0]).tolist()]
