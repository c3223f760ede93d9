"""Changing a file of labels while other tabs, other servers and a person's editor may change it too.

Each change reads the file afresh, and says what it expects to replace, so it never undoes one that it has not seen.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from robostage.core.cache import cache_folder, in_turn
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import RobostageError, SettingsError
from robostage.core.files import file_stamp
from robostage.core.fingerprints import fingerprint
from robostage.core.labels.file import LabelsFile
from robostage.core.labels.marks import MARKS, Preference
from robostage.core.labels.matching import Digests, Labels


class ChangedElsewhere(RobostageError):
    def __init__(self) -> None:
        super().__init__("That mark was changed in another tab or in the file.", "It is left as it is now shown.")


class LabelStore:
    def __init__(self, source: EpisodeSource, file: Path) -> None:
        self.file, self.digests = file, Digests(source)
        self._lock = threading.RLock()
        self._read: tuple[object, Labels] = None, Labels(file)
        if file.exists():
            LabelsFile.read(file)  # so that a damaged file stops the command, before anyone marks anything

    def stamp(self) -> object:
        return file_stamp(self.file) if self.file.exists() else None

    def labels(self) -> Labels:
        with self._lock:
            if (stamp := self.stamp()) != self._read[0]:
                self._read = stamp, Labels.matched(self.file, self.digests) if stamp else Labels(self.file)
            return self._read[1]

    def mark(self, number: int, marks: Mapping[str, Any], before: Mapping[str, Any]) -> None:
        if not marks.keys() == before.keys() <= set(MARKS):
            raise SettingsError(f"The marks {sorted(marks)} cannot be made.", "Reload the page.")

        def change(labels: Labels) -> Labels:
            label, (digest, length) = labels.of(number), self.digests.digest_and_length(number)
            if any(label.to_dict()[name] != value for name, value in before.items()):
                raise ChangedElsewhere
            label = label.updated({**marks, "digest": digest})
            if label.frames_needed > length:
                raise SettingsError(f"That mark goes past the episode's {length} frames.")
            stale = [each for each in labels.stale if each.episode != number]
            return replace(labels, episodes={**labels.episodes, number: label}, stale=stale)

        self._change(change)

    def prefer(self, preference: Preference | None, before: Preference | None) -> None:
        """Replace what was said of two clips. Either may be None, for nothing."""

        def change(labels: Labels) -> Labels:
            clips = [each.clips for each in (preference, before) if each]
            if [pair for pair in labels.pairs if pair.clips in clips] != ([before] if before else []):
                raise ChangedElsewhere
            others = [pair for pair in labels.pairs if pair.clips not in clips]
            return replace(labels, pairs=[*others, *([preference] if preference else [])])

        self._change(change)

    def discard_stale(self) -> None:
        self._change(lambda labels: replace(labels, stale=()))

    def _change(self, change: Callable[[Labels], Labels]) -> None:
        with self._lock, in_turn(cache_folder("labels") / f"{fingerprint(self.file.resolve())}.lock"):
            self._read = None, Labels(self.file)  # two writes within one tick of the clock can have the same stamp
            labels = change(self.labels())
            LabelsFile([*labels.episodes.values(), *labels.stale], labels.pairs).write(self.file.resolve())
            self._read = self.stamp(), labels
