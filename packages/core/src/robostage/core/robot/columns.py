"""What a dataset calls the numbers of its state and its action, and choosing among them by name or range."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Self

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, choices_hint
from robostage.core.files import read_json

MODALITY_FILE = "meta/modality.json"
MODALITY_COLUMNS = {"state": "observation.state", "action": "action"}  # those that GR00T's groups are of


@dataclass(frozen=True)
class Columns:
    """The numbers of one column. `groups` are GR00T's, and `dims` are the numbers' places in the dataset."""

    dims: tuple[int, ...]
    names: tuple[str, ...] = ()
    groups: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, source: EpisodeSource, column: str | None, role: str) -> Self:
        assert column is not None
        width, names = source.width(column), source.names.get(column, ())
        # Two arms often have the same names, so a name's second use is numbered.
        own = [f"{name}_{count + 1}" if (count := names[:n].count(name)) else name for n, name in enumerate(names)]
        return cls(tuple(range(width)), tuple(own) if len(own) == width else (), _groups(source, column, role, width))

    def places(self, words: Iterable[str], flag: str) -> tuple[int, ...]:
        """The places that `words` name, in their order: numbers, ranges such as 0-6, names, patterns and groups."""
        return tuple(dict.fromkeys(place for word in words for place in self._places(word, flag)))

    def chosen(self, words: Sequence[str] | None, flag: str) -> Self:
        """The layout of the numbers that `words` choose. None is all."""
        if words is None:
            return self
        places = self.places(words, flag)
        groups = {name: [places.index(p) for p in own if p in places] for name, own in self.groups.items()}
        return type(self)(
            tuple(self.dims[place] for place in places),
            tuple(self.names[place] for place in places) if self.names else (),
            {name: tuple(own) for name, own in groups.items() if own},
        )

    def _places(self, word: str, flag: str) -> Sequence[int]:
        if word in self.groups:
            return self.groups[word]
        if numbers := re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", word):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            if not first <= last < len(self.dims):
                raise SettingsError(f"{flag} has {word}.", f"Give places or rising ranges in 0-{len(self.dims) - 1}.")
            return range(first, last + 1)
        if word in self.names:
            return [self.names.index(word)]
        found = [place for place, name in enumerate(self.names) if fnmatch.fnmatchcase(name, word)]
        found = found or [place for name in fnmatch.filter(self.groups, word) for place in self.groups[name]]
        if not found:
            known = [*self.groups, *self.names]
            hint = choices_hint(word, known) if known else "The dataset names none, so give places, such as 0-6."
            raise SettingsError(f"{flag} has {word!r}, which names none of the numbers.", hint)
        return found


def spell_places(places: Iterable[int]) -> str:
    """Such as "0-6,14"."""
    runs = [[place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _groups(source: EpisodeSource, column: str, role: str, width: int) -> dict[str, tuple[int, ...]]:
    path = Path(source.path) / MODALITY_FILE
    if not path.is_file():
        return {}
    try:
        groups = {
            name: tuple(range(entry["start"], entry["end"]))
            for name, entry in read_json(path).get(role, {}).items()
            if (entry.get("original_key") or MODALITY_COLUMNS[role]) == column
        }
    except (AttributeError, KeyError, TypeError) as error:
        problem = f"In {path}, `{role}` does not give each part a `start` and an `end`."
        raise DatasetError(problem, "Mend that file, or move it away.") from error
    for name, places in groups.items():
        if not places or places[0] < 0 or places[-1] >= width:
            problem = f"In {path}, the {role}'s part {name!r} is not within the {width} numbers of {column!r}."
            raise DatasetError(problem, "Mend that file, or move it away.")
    return groups
