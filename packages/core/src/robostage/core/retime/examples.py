"""The episodes whose speeds are known, from a person's marks or from a search."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from robostage.core.labels.settings import Selection
from robostage.core.retime.demonstration import Demonstration
from robostage.core.retime.profile_file import SearchedProfile
from robostage.core.retime.profiles import Example, Span


def find_examples(episodes: Sequence[Demonstration], selection: Selection | None, profile: str | None) -> list[Example]:
    spans, trims = defaultdict(list), selection.kept_spans if selection else {}
    for number, *rows in selection.precise if selection else ():
        first = trims[number][0] if number in trims else 0
        spans[number].append([max(row - first, 0) for row in rows])
    found = [
        Example(one.prompt, one.states, one.actions, [Span(*map(one.step_at, rows)) for rows in spans[one.number]])
        for one in episodes
        if one.number in spans
    ]
    if profile:
        path, numbered = Path(profile).expanduser(), {one.number: one for one in episodes}
        found += [searched.example(path, numbered) for searched in SearchedProfile.read_all(path)]
    return found
