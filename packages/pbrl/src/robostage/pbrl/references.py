"""Choosing a task's references: its shortest demonstrations, among those that end as the others do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from robostage.pbrl.scorers import Features
from robostage.pbrl.scorers.screening import ends_otherwise

_MOST_TRIED = 3  # times the number of references


def shortest(lengths: np.ndarray, count: int, *, published: bool = False) -> np.ndarray:
    """The positions of the `count` shortest. `published` breaks ties as PGPG's code does, by argpartition."""
    if published and count < len(lengths):
        return np.argpartition(lengths, count)[:count]
    return np.argsort(lengths, kind="stable")[:count]


@dataclass(frozen=True)
class Candidates:
    """Episodes by their position in the expert's pool."""

    count: int  # of references wanted
    in_turn: list[int]  # shortest first
    # Of every length, since the shortest may all be aborted, and would then vouch for each other. None: no screening.
    witnesses: list[int]

    @classmethod
    def among(
        cls, places: np.ndarray, lengths: np.ndarray, count: int, *, screen: bool, published: bool = False
    ) -> "Candidates":
        if not screen:
            return cls(count, places[shortest(lengths, count, published=published)].tolist(), [])
        order = places[shortest(lengths, len(places))]
        spread = order[np.unique(np.linspace(0, len(order) - 1, 16).round().astype(int))].tolist()
        return cls(count, list(dict.fromkeys([*order[: _MOST_TRIED * count].tolist(), *spread])), spread)

    @property
    def first_needed(self) -> list[int]:
        return list(dict.fromkeys([*self.in_turn[: self.count], *self.witnesses]))

    def choose(self, load: Callable[[Sequence[int]], list[Features]]) -> tuple[list[int], list[int]]:
        """The references, and the shorter episodes that were passed over. Only those that are tried are loaded."""
        if not self.witnesses:
            return self.in_turn, []
        chosen: list[int] = []
        passed_over: list[int] = []
        waiting = self.in_turn
        while waiting and (missing := self.count - len(chosen)):
            tried, waiting = waiting[:missing], waiting[missing:]
            places = list(dict.fromkeys([*self.witnesses, *tried]))
            is_bad = dict(zip(places, ends_otherwise(load(places), witnesses=len(self.witnesses)), strict=True))
            for place in tried:
                (passed_over if is_bad[place] else chosen).append(place)
        return chosen, passed_over
