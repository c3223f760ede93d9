"""The marks that a person can make. Frames count from 0, and a span includes its start but not its end."""

from dataclasses import dataclass
from typing import Any

from robostage.core.settings import Settings, declared_settings, setting


@dataclass(frozen=True)
class Label(Settings):
    """One episode's marks. `digest` tells whether it is still the episode that was marked, and may be left out."""

    episode: int = setting(at_least=0)
    keep: bool | None = None
    success: bool | None = None
    done_at: int | None = setting(None, at_least=0)  # the frame at which the task was done
    trim: tuple[int, ...] | None = setting(None, at_least=0)  # the span that is kept
    reference: bool = False
    precise: tuple[Any, ...] = ()  # spans
    note: str = ""
    digest: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("trim", self.trim is None or _is_span(self.trim), "a start and a later end, such as [10, 200]")
        self.require("precise", all(map(_is_span, self.precise)), "a list of spans, such as [[40, 60]]")
        self.require("done_at", self.done_at is None or self.success is True, "left out unless success is true")
        object.__setattr__(self, "precise", tuple(sorted(map(tuple, self.precise))))

    @property
    def is_empty(self) -> bool:
        return self == Label(self.episode, digest=self.digest)

    @property
    def frames_needed(self) -> int:
        ends = [span[1] for span in (*self.precise, self.trim or (0, 0))]
        return max(*ends, 0 if self.done_at is None else self.done_at + 1)

    def stored(self) -> dict[str, Any]:
        declared = declared_settings(Label)
        return {name: value for name, value in self.to_dict().items() if getattr(self, name) != declared[name].default}


MARKS = tuple(name for name in declared_settings(Label) if name not in ("episode", "digest"))


@dataclass(frozen=True)
class Clip(Settings):
    """Some frames of an episode. It is known by its digest, since it may be of another dataset."""

    episode: int = setting(at_least=0)
    start: int = setting(at_least=0)
    end: int = setting(at_least=1)
    digest: str = setting()

    @property
    def identity(self) -> tuple[str, int, int]:
        return self.digest, self.start, self.end


@dataclass(frozen=True)
class Preference(Settings):
    better: Clip
    worse: Clip

    @property
    def clips(self) -> frozenset[tuple[str, int, int]]:
        return frozenset((self.better.identity, self.worse.identity))


def _is_span(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and all(type(each) is int for each in value)
    return is_pair and 0 <= value[0] < value[1]
