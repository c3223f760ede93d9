"""A dataset under review: its labels, and its checks, which go on in the background."""

import functools
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from robostage.core.checks.flags import Findings
from robostage.core.checks.survey import Survey
from robostage.core.devices import usable_cores
from robostage.core.episodes import EpisodeSource
from robostage.core.fingerprints import fingerprint
from robostage.core.progress import say
from robostage.core.review.label_store import LabelStore

_LEAST_SECONDS_BETWEEN_FINDINGS = 1.0
_MOST_THREADS = 8
_TASKS_KEPT = 16


class ReviewedDataset:
    def __init__(
        self, source: EpisodeSource, labels: Path, cameras: Sequence[str] | None, columns: tuple[str | None, str | None]
    ) -> None:
        self.source, self.store, self.survey = source, LabelStore(source, labels), Survey(source, cameras, columns)
        # An id tells nothing of where a trial came from.
        self.ids = {number: fingerprint([source.path, number])[:10] for number in source.indices}
        self.findings, self.tasks = Findings(), dict[int, str]()
        self.checked, self.is_finished, self.version = 0, False, 0
        self._endings = functools.lru_cache(_TASKS_KEPT)(lambda task: self.survey.endings_of(task, self.findings))

    def check(self, stop: threading.Event) -> None:
        """One core is left for the page."""
        due = time.monotonic()
        try:
            with closing(self.survey.steps(min(max(usable_cores() - 1, 1), _MOST_THREADS))) as steps:
                for self.checked, _ in enumerate(steps, 1):
                    if stop.is_set():
                        return
                    if (started := time.monotonic()) > due:
                        self._publish()
                        due = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_FINDINGS, 10 * (time.monotonic() - started))
            self._publish()
        except Exception as error:  # the page and the marks must outlive the checks
            say(traceback.format_exc())
            self.findings = Findings(self.findings.flags, [f"The checks stopped early, with {error!r}."])
        self.is_finished, self.version = True, self.version + 1

    def rough_progress(self, number: int) -> np.ndarray | None:
        """At each step, once the checks are done. An episode with a dead camera has none."""
        measured = self.survey.measured.get(number) if self.is_finished else None
        if measured is None or (endings := self._endings(measured.task)) is None:
            return None
        if any(flag.is_certain for flag in self.findings.flags.get(number, ())):
            return None
        at_keyframes, length = endings.rough_progress(self.survey.keyframes(number)), measured.sampled.length
        return np.interp(np.arange(length), np.linspace(0, length - 1, len(at_keyframes)), at_keyframes)

    def _publish(self) -> None:
        self.findings = self.survey.findings()
        if not self.source.random_access:  # its list of episodes has no tasks, so they come as they are read
            self.tasks = {number: each.task for number, each in self.survey.measured.items()}
        self.version += 1
