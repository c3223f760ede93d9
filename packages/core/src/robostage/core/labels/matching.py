"""Labels matched with the episodes that a dataset has now, which may have been renumbered or recorded again."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, name_episodes
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.core.labels.file import LabelsFile, find_labels
from robostage.core.labels.marks import Label, Preference
from robostage.core.progress import say
from robostage.core.roles import find_column

_DIGITS = 12


def episode_digest(episode: Episode) -> str:
    """Of an episode's motion, which stays the same when its videos are joined or cut, or else of its pictures."""
    source = episode.source
    if names := [name for role in ("state", "action") if (name := find_column(source, role))]:
        columns = [episode.column(name).astype("float32") for name in names]
        if any((values != values[:1]).any() for values in columns):
            return bytes_fingerprint(*(values.tobytes() for values in columns))[:_DIGITS]
    return fingerprint([episode.length, *map(episode.camera_fingerprint, source.cameras)])[:_DIGITS]


class Digests:
    """Those of a whole dataset's episodes, whichever are selected, each read when it is first needed."""

    def __init__(self, source: EpisodeSource) -> None:
        self.source = copy.copy(source)
        self.source.indices = source.all_indices
        self._positions = {number: position for position, number in enumerate(self.source.indices)}
        self._known: dict[int, tuple[str | None, int]] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._positions

    def digest_and_length(self, number: int) -> tuple[str | None, int]:
        """An episode that cannot be read has no digest."""
        if number not in self._known:
            try:
                episode = self.source[self._positions[number]]
                self._known[number] = episode_digest(episode), episode.length
            except DatasetError:
                self._known[number] = None, 0
        return self._known[number]

    def of(self, number: int) -> str | None:
        return self.digest_and_length(number)[0] if number in self else None

    def numbers(self) -> dict[str | None, list[int]]:
        found: dict[str | None, list[int]] = {}
        for number in self._positions:
            found.setdefault(self.of(number), []).append(number)
        return found


@dataclass(frozen=True)
class Labels:
    """`episodes` are by today's numbers. `stale` are the labels whose episode is no longer as it was, or is gone."""

    file: Path | None = None
    episodes: Mapping[int, Label] = field(default_factory=dict)
    pairs: Sequence[Preference] = ()
    stale: Sequence[Label] = ()
    moved: int = 0

    @classmethod
    def matched(cls, file: Path, digests: Digests) -> Self:
        stored, episodes, lost = LabelsFile.read(file), dict[int, Label](), []
        for label in stored.episodes:
            now = digests.of(label.episode)
            if label.episode not in digests or (now is not None and label.digest not in (None, now)):
                lost.append(label)
            elif label.episode in episodes:
                raise DatasetError(f"{file} lists episode {label.episode} twice.", "Join the two entries.")
            elif now is not None and label.frames_needed > (length := digests.digest_and_length(label.episode)[1]):
                raise DatasetError(
                    f"In {file}, the marks of episode {label.episode} go past its {length} frames.",
                    "Correct that entry.",
                )
            else:
                episodes[label.episode] = replace(label, digest=label.digest or now)
        stale, numbers = [], digests.numbers() if lost else {}
        for label in lost:
            # Of two copies of an episode, the label of one says nothing of the other.
            if label.digest and len(free := [n for n in numbers.get(label.digest, ()) if n not in episodes]) == 1:
                episodes[free[0]] = replace(label, episode=free[0])
            else:
                stale.append(label)
        return cls(file, episodes, stored.pairs, stale, len(lost) - len(stale))

    def fingerprint(self) -> str:
        """Of what the marks say of outcomes and of which frames count."""
        marks = [replace(label, note="", precise=()) for _, label in sorted(self.episodes.items())]
        return fingerprint([[label for label in marks if not label.is_empty], self.pairs])

    def of(self, number: int) -> Label:
        return self.episodes.get(number) or Label(number)


def read_labels(source: EpisodeSource, given: str | Path | None = None) -> Labels:
    """The labels of a dataset, which are none if it has no file of them. Stale ones are refused."""
    if (file := find_labels(source.path, given)) is None:
        return Labels()
    labels = Labels.matched(file, digests := Digests(source))
    # A label that was written for an episode that is gone is harmless, and one that names a wrong number is not.
    if stale := [one.episode for one in labels.stale if one.episode in digests or one.digest is None]:
        raise DatasetError(
            f"{file} has labels for {name_episodes(stale)}, and in {source.path} those have changed or do not exist.",
            "Open the dataset with `robostage review` to discard those labels, or name another dataset's own file with "
            "--labels (for training, --data.labels).",
        )
    if labels.moved:
        say(f"{labels.moved} episodes of {source.path} have new numbers, and their labels in {file} follow them.")
    return labels
