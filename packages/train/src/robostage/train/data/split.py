"""Which episodes are kept out of training."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.train.data.demonstrations import Demonstration, Demonstrations


@dataclass(frozen=True)
class Split:
    """The dataset's own episode numbers, in order."""

    train: tuple[int, ...]
    held_out: tuple[int, ...]

    @classmethod
    def holding_out(cls, episodes: Iterable[int], held_out: Iterable[int]) -> Self:
        """`held_out` may name others than `episodes`, such as those that were excluded since."""
        every, unseen = set(episodes), set(held_out)
        return cls(tuple(sorted(every - unseen)), tuple(sorted(every & unseen)))


def split_episodes(tasks: Mapping[int, str], share: float, seed: int) -> Split:
    """Hold out `share` of the episodes that `tasks` lists, taking from each task in turn.

    Unless `share` is 0, at least one is held out. At least one is always left to train on.
    """
    count = min(max(1, round(share * len(tasks))), len(tasks) - 1) if share > 0 else 0
    rng = np.random.default_rng([seed, len(tasks)])
    by_task = defaultdict(list)
    for episode in rng.permutation(sorted(tasks)).tolist():
        by_task[tasks[episode]].append(episode)
    # A task's last episode goes only when nothing else is left: without it, the task would never be trained on.
    queue = sorted(
        (turn == len(episodes) - 1, turn, place, episode)
        for place, episodes in enumerate(by_task.values())
        for turn, episode in enumerate(episodes)
    )
    return Split.holding_out(tasks, (episode for *_, episode in queue[:count]))


def without_leaks(split: Split, motions: Mapping[int, str], *, is_begun: bool) -> Split:
    """`split` with no held-out episode whose twin is trained on. A new run holds the twins out too, if it can."""
    unseen = {motions[number] for number in split.held_out}
    if is_begun or all(motions[number] in unseen for number in split.train):
        unseen -= {motions[number] for number in split.train}
    return Split.holding_out(motions, (number for number, motion in motions.items() if motion in unseen))


class FrameIndex:
    """The frames of some episodes, numbered in a row."""

    def __init__(self, demos: Demonstrations, numbers: Sequence[int]) -> None:
        wanted = set(numbers)
        self._episodes = [episode for episode in demos.episodes if episode.number in wanted]
        self._starts = np.cumsum([0, *(len(episode.actions) for episode in self._episodes)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> tuple[Demonstration, int]:
        position = int(self._starts.searchsorted(index, side="right")) - 1
        return self._episodes[position], index - int(self._starts[position])

    def spread(self, place: int, count: int) -> tuple[Demonstration, int]:
        """The frame at `place` among `count` that are evenly spread."""
        return self[(2 * place + 1) * len(self) // (2 * count)]
