"""From two pools of episodes to labelled pairs: shared by `PbrlLowdimDataset` and `build_pairs`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from robostage.core.errors import DatasetError, SettingsError, abridge
from robostage.core.progress import say
from robostage.pbrl.episodes.pools import EpisodePool
from robostage.pbrl.labelling.from_video import VideoLabeller
from robostage.pbrl.labelling.marks import UNMARKED, MarkedPairs
from robostage.pbrl.segments import sampling, selection
from robostage.pbrl.settings import DEFAULT_KEEP, PairSettings, VideoSettings

_LEAST_LEAD = 1e-3
TRUTHS = {"gain": "reward gained", "level": "discounted return"}  # what each target is measured against


@dataclass(frozen=True)
class Queries:
    """Every pair that was drawn. The arrays of scores and truths are (pairs, 2): a column for each pool."""

    indices: np.ndarray
    scores: np.ndarray
    kept: np.ndarray
    true_votes: np.ndarray | None = None
    reward_gained: np.ndarray | None = None
    # From video: the progress at each step, by (side, episode).
    curves: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    def truth(self, target: str) -> np.ndarray | None:
        """The ground truth for `target`: the reward gained for "gain", and the discounted return for "level"."""
        return self.reward_gained if target == "gain" else self.true_votes

    def agreement(self, target: str) -> selection.Agreement | None:
        truth = self.truth(target)
        return None if truth is None else selection.agreement(self.scores[self.kept], truth[self.kept])


class PairMaker:
    """Checks two pools against each other, then draws and labels their training and validation pairs."""

    def __init__(
        self,
        pools: tuple[EpisodePool, EpisodePool],
        settings: PairSettings,
        video: VideoSettings | None,
        expert: EpisodePool | None = None,
    ) -> None:
        if video is not None and settings.keep is None and settings.seg_margin is None:
            settings = dataclasses.replace(settings, keep=DEFAULT_KEEP)
        self.pools, self.settings, self.video = pools, settings, video
        ratios = (settings.val_ratio_data1, settings.val_ratio_data2)
        self.counts = [_training_count(pool, ratio) for pool, ratio in zip(pools, ratios, strict=True)]
        _require_alike(*pools)
        self.has_rewards = self._check_rewards()
        self.by_task = settings.same_task and _has_several_tasks(*pools)
        self.partners = self._training_partners()
        self.marked = MarkedPairs([pool.buffer for pool in pools], settings.sequence_length)
        if self.marked.unusable:
            say(f"{self.marked.unusable} marked pairs are not used, being of other episodes or lengths.")
        self.labeller = None
        if video is not None:
            expert = pools[0] if expert is None else expert
            tasks = self._tasks_of_references(expert)
            held_out = self._identities(training=False)
            self.labeller = VideoLabeller(expert, video, self.settings, held_out=held_out, tasks=tasks)

    @property
    def rewards_are_zero(self) -> bool:
        episodes = (episode for pool in self.pools for episode in pool.buffer.episodes)
        return self.has_rewards and not any(episode["reward"].any() for episode in episodes)

    def draw(self, validation: bool = False) -> np.ndarray:
        """The rows of the training pairs, or of the validation pairs, of which there may be none."""
        settings = self.settings
        partners, count = self.partners, settings.num_queries
        if validation:
            partners = self._validation_partners()
            held_out = sum(map(len, self.pools)) - sum(self.counts)
            count = min(math.ceil(count * held_out / sum(self.counts)), count) if partners else 0
        first, second = (pool.buffer.episode_lengths.tolist() for pool in self.pools)
        seed = settings.seed + 1 if validation else settings.seed
        drawn = sampling.draw_pairs(partners, first, second, count=count, length=settings.sequence_length, seed=seed)
        known = set(map(tuple, drawn.tolist())) if self.marked.preferred else set()
        marked = [row for row in self.marked.preferred if row not in known and row[2] in partners.get(row[0], ())]
        return np.concatenate([drawn, marked]) if marked else drawn

    def label(self, indices: np.ndarray) -> Queries:
        true_votes, reward_gained = self._truths(indices) if self.has_rewards else (None, None)
        curves: dict[tuple[int, int], np.ndarray] = {}
        if self.labeller is None:
            assert true_votes is not None and reward_gained is not None
            scores = reward_gained if self.settings.reward_target == "gain" else true_votes
        else:
            scores, curves = self.labeller.score(self.pools, indices)
        winners = self.marked.winners(indices)
        scores = _with_winners(scores, winners)
        keep, margin, floor = self.settings.keep, self.settings.seg_margin, self.settings.min_progress
        if keep is None and margin is None and floor is None:
            kept = np.ones(len(indices), bool)
        else:
            kept = selection.select(scores, keep=keep, margin=margin, floor=floor)
        if self.labeller is not None:
            kept &= ~self.marked.contradicted(indices, scores)
        kept |= winners != UNMARKED
        return Queries(indices, scores, kept, true_votes, reward_gained, curves)

    def training_pairs(self, indices: np.ndarray) -> Queries:
        queries = self.label(indices)
        if not queries.kept.any():
            margin, floor = self.settings.seg_margin, self.settings.min_progress
            raise SettingsError(*selection.explain_none_kept(queries.scores, margin=margin, floor=floor))
        return queries

    def validation_pairs(self, indices: np.ndarray) -> Queries:
        queries = self.label(indices)
        if len(indices) and not queries.kept.any():
            say(f"The validation set is empty: none of its {len(indices):,} pairs was clear enough to keep.")
        elif not len(indices) and sum(self.counts) < sum(map(len, self.pools)):
            say(
                "The validation set is empty: a pair needs a held-out episode from each pool"
                f"{', both of one task' if self.by_task else ''}. Raise val_ratio_data1 and val_ratio_data2."
            )
        return queries

    def _tasks_of_references(self, expert: EpisodePool) -> list[str] | None:
        """The tasks that need references of their own, or None if one set serves all episodes."""
        tasks = sorted({self.pools[0].buffer.tasks[first] for first in self.partners})
        if self.by_task and any(expert.buffer.tasks):
            return tasks
        if len(set(expert.buffer.tasks)) > 1 and self.settings.same_task:
            if any(tasks) and len({task for pool in self.pools for task in pool.buffer.tasks}) == 1:
                return tasks
            say(f"The references are of any task of {expert.name}. To choose among them, use --expert-episodes.")
        return None

    def _truths(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length, gamma = self.settings.sequence_length, self.settings.gamma

        def rewards(side: int, place: int) -> np.ndarray:
            return self.pools[side].buffer.episodes[place]["reward"]

        return (
            sampling.look_up(lambda *key: sampling.discounted_sums(rewards(*key), length, gamma), indices),
            sampling.look_up(lambda *key: sampling.gains(sampling.with_initial_value(rewards(*key)), length), indices),
        )

    def _check_rewards(self) -> bool:
        for pool in self.pools:
            try:
                if not pool.buffer.has_rewards:
                    raise DatasetError(
                        f"{pool.name} has no rewards.",
                        "Name their column with --reward-key, or label from video with --pseudo-preference.",
                    )
                pool.buffer.require_finite("reward")
            except DatasetError as error:
                if self.video is None:
                    raise
                say(f"{error.problem} Labels from video need none, but their accuracy can then only be estimated.")
                return False
        return True

    def _identities(self, *, training: bool) -> set[object]:
        return {
            pool.identity(position)
            for pool, count in zip(self.pools, self.counts, strict=True)
            for position in (range(count) if training else range(count, len(pool)))
        }

    def _partners(self, firsts: Sequence[int], seconds: Sequence[int]) -> dict[int, Sequence[int]]:
        """For each episode of pool 1, the episodes of pool 2 that it may be paired with."""
        if not self.by_task:
            return dict.fromkeys(firsts if seconds else (), seconds)
        tasks_1, tasks_2 = (pool.buffer.tasks for pool in self.pools)
        by_task: dict[str, list[int]] = {}
        for second in seconds:
            by_task.setdefault(tasks_2[second], []).append(second)
        return {first: by_task[tasks_1[first]] for first in firsts if tasks_1[first] in by_task}

    def _training_partners(self) -> dict[int, Sequence[int]]:
        partners = self._partners(range(self.counts[0]), range(self.counts[1]))
        if self.by_task:
            first, second = (set(self.pools[side].buffer.tasks[: self.counts[side]]) for side in (0, 1))
            unmatched = abridge(sorted(map(repr, first ^ second)))
            if not partners:
                raise DatasetError(
                    f"{self.pools[0].name} and {self.pools[1].name} have no task in common:{unmatched}",
                    "To pair episodes whatever their task text, use --any-task.",
                )
            say(f"Each pair is from one task; the pools share {len(first & second)}. --any-task pairs across tasks.")
            if first ^ second:
                say(f"Left out, since only one pool has training episodes of them:{unmatched.rstrip()}")
        elif self.settings.same_task and len({task for pool in self.pools for task in pool.buffer.tasks} - {""}) > 1:
            say("The pools' task texts cannot be matched, so a pair may be from two tasks.")
        return partners

    def _validation_partners(self) -> dict[int, Sequence[int]]:
        # When both pools are one dataset, an episode that only one of them holds out is still trained on.
        trained = self._identities(training=True)
        firsts, seconds = (
            [position for position in range(count, len(pool)) if pool.identity(position) not in trained]
            for pool, count in zip(self.pools, self.counts, strict=True)
        )
        if self.by_task:
            tasks = self.pools[0].buffer.tasks
            trained_tasks = {tasks[first] for first in self.partners}
            firsts = [first for first in firsts if tasks[first] in trained_tasks]
        return self._partners(firsts, seconds)


def _with_winners(scores: np.ndarray, winners: np.ndarray) -> np.ndarray:
    """The two votes change places where the wrong one is ahead, and a tie is broken."""
    rows = np.flatnonzero(winners != UNMARKED)
    low, high = np.sort(scores[rows], axis=1).T
    scores = scores.copy()
    scores[rows, 1 - winners[rows]] = low
    scores[rows, winners[rows]] = np.maximum(high, low + _LEAST_LEAD * np.maximum(np.abs(low), 1))
    return scores


def _training_count(pool: EpisodePool, val_ratio: float) -> int:
    if not len(pool):
        raise DatasetError(f"{pool.name} has no episodes.", "Each pool needs at least one.")
    count = sampling.training_count(len(pool), val_ratio)
    if not count:
        raise SettingsError(
            f"A validation ratio of {val_ratio:g} leaves none of the {len(pool)} episodes of {pool.name} to train on.",
            "Lower the ratio, or add episodes.",
        )
    return count


def _require_alike(first: EpisodePool, second: EpisodePool) -> None:
    remedies = {
        "obs": "Choose the same columns in both with --obs-keys and --obs-keys-2.",
        "action": "Both must have one action space; --abs-action turns 7 numbers an arm into 10.",
    }
    for key, remedy in remedies.items():
        shapes = [pool.buffer.episodes[0][key].shape[1:] for pool in (first, second)]
        if shapes[0] != shapes[1] and first.buffer.has_columns and second.buffer.has_columns:
            widths = ["x".join(map(str, shape)) for shape in shapes]
            raise DatasetError(
                f"The pools differ in width: {key} has {widths[0]} numbers in {first.name} "
                f"and {widths[1]} in {second.name}.",
                remedy,
            )
        first.buffer.require_finite(key)
        second.buffer.require_finite(key)


def _has_several_tasks(*pools: EpisodePool) -> bool:
    """Whether to pair by task: every pool has task texts, and at least one has several."""
    texts = [set(pool.buffer.tasks) for pool in pools]
    return all(any(pool) for pool in texts) and any(len(pool) > 1 for pool in texts)
