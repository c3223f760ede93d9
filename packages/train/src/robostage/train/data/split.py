"""Which episodes are kept out of training."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Split:
    """The dataset's own episode numbers, in order."""

    train: tuple[int, ...]
    held_out: tuple[int, ...]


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
    held_out = {episode for *_, episode in queue[:count]}
    return Split(tuple(sorted(set(tasks) - held_out)), tuple(sorted(held_out)))
