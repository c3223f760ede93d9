"""Reads an evaluation's folder, whose files docs/evaluation.md describes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from robostage.core.errors import DatasetError
from robostage.core.files import read_json_lines
from robostage.core.outputs import read_versioned
from robostage.core.robot.speeds import Auto, Speed, as_speed, speed_order
from robostage.train.evaluation.scores import BestReward, Outcome, RewardedOutcome, Score, best_rewards, score
from robostage.train.evaluation.simulator import CONTROL_HZ

EVALUATIONS_FOLDER = "evaluations"
DESCRIPTION_FILE = "evaluation.json"
EPISODES_FILE = "episodes.jsonl"
SUMMARY_FILE = "summary.json"  # written last, so it marks a finished evaluation
VIDEOS_FOLDER = "videos"
OWN_SUITE = "robostage"
VIDEO_FPS = 10.0
VERSION = 3
RESAMPLED = "resampled"  # the tag of an evaluation whose chunks were resampled
_OPENPI_BATCH_SIZE = 256


def suite_of(task: str) -> str:
    suite, colon, _ = task.partition(":")
    return suite if colon else OWN_SUITE


def comparison_note(batch_size: int | None, loop: str) -> str:
    batch = "" if batch_size is None else f"has a batch of {batch_size} and "
    return (
        f"To compare LIBERO scores: this run {batch}is stepped by the {loop} loop. "
        f"openpi's pi05_libero has a batch of {_OPENPI_BATCH_SIZE}, and is scored in robosuite's (--loop robosuite)."
    )


def file_name(task: str) -> str:
    return re.sub("[:/]", "-", task)


def video_path(folder: Path, task: str, start: int, speed: Speed) -> Path:
    told = file_name(str(speed)) if isinstance(speed, Auto) else f"{speed:.12g}"
    return folder / VIDEOS_FOLDER / file_name(task) / f"start{start}_{told}x.mp4"


@dataclass(frozen=True)
class Evaluation:
    """Every episode run so far with one checkpoint under one protocol. `protocol` is as in evaluation.json."""

    path: Path
    config: str
    run: str
    run_id: str | None
    step: int
    controller: str
    tag: str
    stand_in: bool
    trained_speeds: Sequence[float]
    speed_integration: str
    retiming: str
    protocol: Mapping[str, Any]
    outcomes: Sequence[Outcome]

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read an evaluation's folder. It is safe while the evaluation goes on."""
        path = Path(path)
        description = read_versioned(path / DESCRIPTION_FILE, VERSION)
        try:
            outcomes = [
                (RewardedOutcome if "best_reward" in record else Outcome)(
                    **record | {"speed": as_speed(record["speed"])}
                )
                for record in read_json_lines(path / EPISODES_FILE, growing=True)
            ]
            # A later line replaces an earlier one of the same episode, such as a crash.
            newest = {(one.task, speed_order(one.speed), one.start): one for one in outcomes}
            known = {name: description[name] for name in cls.__dataclass_fields__ if name not in ("path", "outcomes")}
            return cls(path=path, outcomes=[newest[key] for key in sorted(newest)], **known)
        except (KeyError, TypeError) as error:
            raise DatasetError(
                f"The evaluation in {path} is damaged ({error!r}).", "Evaluate again with --overwrite."
            ) from error

    @property
    def is_complete(self) -> bool:
        return (self.path / SUMMARY_FILE).exists()

    @property
    def rate(self) -> float:
        return self.protocol.get("rate", CONTROL_HZ)

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(outcome.task for outcome in self.outcomes))

    @property
    def suites(self) -> list[str]:
        return list(dict.fromkeys(map(suite_of, self.tasks)))

    @property
    def crashes(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.crash is not None]

    def tasks_of(self, suite: str) -> list[str]:
        return [task for task in self.tasks if suite_of(task) == suite]

    def is_balanced(self, suite: str) -> bool:
        """Whether at each speed the suite's tasks were run equally often, so that its scores weigh them alike."""
        counts = Counter((one.speed, one.task) for one in self.outcomes if suite_of(one.task) == suite)
        tasks = self.tasks_of(suite)
        return all(counts[speed, task] == counts[speed, tasks[0]] for speed, _ in counts for task in tasks)

    def subject(self, suite: str) -> str:
        """What a suite's scores are of, in words: its tasks if they are few, else their number."""
        tasks = self.tasks_of(suite)
        return " and ".join(tasks) if len(tasks) <= 2 else f"{len(tasks)} tasks of {suite}"

    def best_rewards(self, task: str) -> list[BestReward]:
        """The task's best rewards at each speed. Empty unless its environment is scored by reward."""
        return best_rewards(one for one in self.outcomes if one.task == task)

    def scores(self, task_or_suite: str | None = None) -> list[Score]:
        """The scores at each speed: of one task, of a suite's tasks together, or of everything."""
        return score(one for one in self.outcomes if task_or_suite in (None, one.task, suite_of(one.task)))
