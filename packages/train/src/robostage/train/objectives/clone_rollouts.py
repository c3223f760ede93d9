"""Flow matching on the good parts of a policy's rollouts, on a person's corrections, and on some demonstrations."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core import open_dataset
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import file_fingerprint
from robostage.core.recorded_policy import INTERVENTION_COLUMN
from robostage.train.configs import TrainConfig
from robostage.train.configs.rollouts import USUAL_DEMONSTRATION_SHARE, share_beside_corrections
from robostage.train.data import Loader
from robostage.train.data.samples import Sample
from robostage.train.model import BaseWeights
from robostage.train.objectives.flow_matching import FlowMatchingOnOwnSamples
from robostage.train.rollouts import selection
from robostage.train.rollouts.dataset import RolloutDataset, require_same_statistics
from robostage.train.rollouts.progress import read_progress
from robostage.train.rollouts.selection import Lesson
from robostage.train.rollouts.steering import Steering

_STREAM = 13  # keeps these draws apart from the loader's, which have the same seed
_MOST_COUNTED_LEADERS = 4  # so that with many tries, the steered frames do not crowd out the rest


class _Pool:
    """Lessons whose frames are all as likely to be drawn, except that a steered one counts once for each leader."""

    def __init__(self, lessons: Sequence[Lesson]) -> None:
        self._lessons = lessons
        counts = [np.clip(len(one.leaders), 1, _MOST_COUNTED_LEADERS) * len(one.frames) for one in lessons]
        self._ends = np.cumsum(counts)

    def draw(self, rng: np.random.Generator) -> tuple[Lesson, int]:
        lesson = self._lessons[self._ends.searchsorted(rng.integers(self._ends[-1]), side="right")]
        return lesson, int(rng.choice(lesson.frames))


class CloneRollouts(FlowMatchingOnOwnSamples):
    """Corrections and the policy's own frames get equal shares. Held-out loss is that of the demonstrations."""

    def __init__(self, config: TrainConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        settings, robot = config.rollouts, loader.demos.config.robot
        paths = [*settings.datasets, *settings.corrections]
        settings.require("datasets", bool(paths), "a policy's rollouts, unless there are --rollouts.corrections")
        config.data.require("shared_prefix", not config.data.shared_prefix, "off to train on rollouts")
        config.require("objective", not config.data.query_points, "another, since rollouts have no point tracks")
        self._fps = (robot and robot.fps) or 0.0
        if settings.datasets and not self._fps:
            raise DatasetError(
                f"{loader.demos.source.path} gives no rate, and progress is judged over a span of seconds.",
                "Give `rate` in the robot's file, which --data.robot-file names.",
            )
        self._steering = Steering.measure(loader.demos, self._fps) if settings.datasets else None
        self._notes: list[str] = []
        self._digests = [file_fingerprint(Path(file)) for file in settings.progress if Path(file).is_file()]
        own: list[Lesson] = []
        corrected: list[Lesson] = []
        for place, path in enumerate(paths):
            source = open_dataset(path)
            if place >= len(settings.datasets) and INTERVENTION_COLUMN not in source.columns:
                raise DatasetError(
                    f"{source.path} has no column {INTERVENTION_COLUMN!r}, so nothing says when a person took over.",
                    "Record with `lerobot-rollout --strategy.type=dagger`, or give it as --rollouts.datasets.",
                )
            dataset = RolloutDataset.open(source, loader, len(paths))
            # This leaves out the labels, so that a mark made in the meantime does not stop a run from resuming.
            self._digests.append(source.fingerprint())
            self._notes.append(f"Rollouts: {dataset.describe()}")
            if found := list(selection.corrections(dataset)):
                corrected += found
                self._notes.append(f"It has {len(found):,} corrections, of {_frames(found):,} frames in all.")
            if place < len(settings.datasets):
                own += self._select(dataset, read_progress(Path(settings.progress[place]), dataset))
        self._pools = [_Pool(lessons) for lessons in (own, corrected) if lessons]
        if not self._pools:
            raise DatasetError(
                f"There is nothing to learn from in {', '.join(paths)}: no rollout is good, and nobody took over.",
                "Mark any successes in `robostage review`, or record corrections, or more rollouts with less --noise.",
            )
        demonstrated = sum(len(episode.actions) for episode in loader.demos.episodes)
        usual = USUAL_DEMONSTRATION_SHARE if own else share_beside_corrections(demonstrated, _frames(corrected))
        self._demonstration_share = usual if settings.demonstration_share is None else settings.demonstration_share
        self._notes.append(f"The demonstrations give {self._demonstration_share:.0%} of the samples.")

    def identity(self) -> dict[str, Any]:
        return {"rollouts_and_progress": self._digests}

    def notes(self) -> list[str]:
        return self._notes

    def check_base(self, base: BaseWeights | None) -> None:
        require_same_statistics(base, self.loader)

    def sample(self, position: int) -> Sample:
        rng = np.random.default_rng([self.config.seed, _STREAM, position])
        if rng.random() < self._demonstration_share:
            return self.loader.training_sample(position)
        lesson, frame = self._pools[rng.integers(len(self._pools))].draw(rng)
        speed = self.config.data.speed_at(rng.random())
        if lesson.leaders and self._steering:
            return self._steering.sample(lesson, frame, speed, rng)
        return lesson.segment.sample(frame, speed, rng)

    def _select(self, dataset: RolloutDataset, progress: Mapping[int, np.ndarray]) -> list[Lesson]:
        if self.config.rollouts.selection == "advantage":
            lessons = list(selection.advantaged(dataset, progress, self._fps))
            self._notes.append(f"{_frames(lessons):,} of its frames have the greatest advantage, and are cloned.")
            return lessons
        usual = float(np.median([len(episode.actions) for episode in self.loader.demos.episodes]))
        cloned: list[Lesson] = []
        steered: list[Lesson] = []
        for best, tries in selection.ranked_tries(dataset, progress):
            cloned += [selection.without_stalls(dataset, number, progress[number], self._fps, usual) for number in best]
            steered += self._steering.lessons(dataset, best, tries) if self._steering else ()
        self._notes.append(
            f"{len(cloned):,} of its {len(progress):,} scored rollouts are good, and are cloned. "
            f"{len({one.segment.episode for one in steered}):,} are steered towards a good try from the same start."
        )
        return [lesson for lesson in cloned + steered if len(lesson.frames)]


def _frames(lessons: Iterable[Lesson]) -> int:
    return sum(len(lesson.frames) for lesson in lessons)


OBJECTIVE = CloneRollouts
