"""Choosing a task's references: its shortest demonstrations that end as the others do, or its most finished ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from robostage.core.episodes import evenly_spread
from robostage.pbrl.scorers import Features
from robostage.pbrl.scorers.leftovers import most_finished_first
from robostage.pbrl.scorers.screening import ends_otherwise

_TRIED_PER_REFERENCE, _MOST_PEERS = 3, 16
_MOST_RANKED, _FEWEST_RANKED = 48, 6
_SURELY_GOOD_SHARE = 1 / 4  # so the references are good while up to three in four episodes fail
_FEWEST_REFERENCES = 3


def shortest(lengths: np.ndarray, count: int, *, published: bool = False) -> np.ndarray:
    """The positions of the `count` shortest. `published` breaks ties as PGPG's code does, by argpartition."""
    if published and count < len(lengths):
        return np.argpartition(lengths, count)[:count]
    return np.argsort(lengths, kind="stable")[:count]


@dataclass(frozen=True)
class Candidates:
    """Episodes by their position in the expert's pool."""

    count: int  # how many references are wanted
    shortest_first: list[int]
    # The episodes that a candidate's ending is compared with; empty if candidates are not screened. They are of all
    # lengths, since the shortest may all be aborted.
    peers: list[int]
    is_ranked: bool = False  # whether the most finished of the peers are chosen, whatever their length

    @classmethod
    def to_rank(cls, places: np.ndarray, count: int) -> "Candidates":
        if len(places) < _FEWEST_RANKED:
            return cls(count, places[:count].tolist(), [])
        peers = places[evenly_spread(len(places), _MOST_RANKED)].tolist()
        return cls(min(count, max(int(_SURELY_GOOD_SHARE * len(peers)), _FEWEST_REFERENCES)), peers, peers, True)

    @classmethod
    def among(
        cls, places: np.ndarray, lengths: np.ndarray, count: int, *, screen: bool, published: bool = False
    ) -> "Candidates":
        if not screen:
            return cls(count, places[shortest(lengths, count, published=published)].tolist(), [])
        order = places[shortest(lengths, len(places))]
        spread = order[evenly_spread(len(order), _MOST_PEERS)].tolist()
        return cls(count, list(dict.fromkeys([*order[: _TRIED_PER_REFERENCE * count].tolist(), *spread])), spread)

    @property
    def first_needed(self) -> list[int]:
        return list(dict.fromkeys([*self.shortest_first[: self.count], *self.peers]))

    def choose(self, load: Callable[[Sequence[int]], list[Features]]) -> tuple[list[int], list[int]]:
        """The references, and the shorter episodes that were passed over. Only those that are tried are loaded."""
        if not self.peers:
            return self.shortest_first, []
        if self.is_ranked:
            return [self.peers[place] for place in most_finished_first(load(self.peers))[: self.count]], []
        chosen: list[int] = []
        passed_over: list[int] = []
        waiting = self.shortest_first
        while waiting and (missing := self.count - len(chosen)):
            tried, waiting = waiting[:missing], waiting[missing:]
            places = list(dict.fromkeys([*self.peers, *tried]))
            is_bad = dict(zip(places, ends_otherwise(load(places), peers=len(self.peers)), strict=True))
            for place in tried:
                (passed_over if is_bad[place] else chosen).append(place)
        return chosen, passed_over
