"""What a check says of an episode."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

type Kind = Literal[
    "unreadable",
    "black",
    "frozen",
    "swapped",
    "unfinished",
    "odd ending",
    "disagreement",
    "jump",
    "dropped rows",
    "duplicate",
    "jerk",
    "odd length",
    "idle start",
]


@dataclass(frozen=True)
class Flag:
    """A certain flag is a *fault*, and any other is a doubt. It is about the frames from `start` up to `end`."""

    kind: Kind
    reason: str
    start: int
    end: int
    is_certain: bool = False
    camera: str | None = None

    def __str__(self) -> str:
        return f"{self.reason} (frames {self.start} to {max(self.end - 1, self.start)})"


@dataclass(frozen=True)
class Findings:
    """`flags` has only the episodes with any. `notes` are about the dataset as a whole, and cost no episode."""

    flags: Mapping[int, Sequence[Flag]] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def faults(self) -> dict[int, list[Flag]]:
        found = {number: [flag for flag in flags if flag.is_certain] for number, flags in self.flags.items()}
        return {number: faults for number, faults in found.items() if faults}


def describe_flags(flags: Mapping[int, Sequence[Flag]]) -> list[str]:
    return [f"episode {number}: {'; '.join(map(str, own))}" for number, own in sorted(flags.items())]


def runs_of(mask: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and the end of each run of true values."""
    edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
    return zip(edges[::2], edges[1::2], strict=True)
