"""A dataset's actions, ready to be retimed for a trainer that is not ours."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, name_episodes
from robostage.core.labels.settings import Selection
from robostage.core.progress import say
from robostage.core.retime.demonstration import EpisodeRetimer, scanned_demonstrations
from robostage.core.retime.examples import find_examples
from robostage.core.retime.profiles import Profiler
from robostage.core.retime.settings import STOCK_ACTION_LIMIT, ProfileSettings, RetimeSettings
from robostage.core.robot.description import Robot
from robostage.core.robot.file import usual_robot_file
from robostage.core.robot.measuring import measured
from robostage.core.robot.proposal import ask_about
from robostage.core.robot.reading import Reading, Told
from robostage.core.robot.recording import Recording
from robostage.core.robot.speeds import Auto, Speed, spell_speed
from robostage.core.scan import scan_dataset

_MEASURED_FRAMES = 300_000
_MEASURED_EPISODES = 64


@dataclass(frozen=True)
class RetimingChoices:
    """What the user has said. `prefix` begins their command's flags for the last three, if it has any."""

    prefix: str | None
    state_column: str
    action_column: str
    robot_file: str | None = None
    action_limit: float | None = None
    profile: str | None = None

    def flag(self, name: str) -> str | None:
        return self.prefix and self.prefix + (name.replace("_", "-") if self.prefix == "--" else name)


class DatasetRetimer:
    """It holds every state and action. Episodes that cannot be read are not among its `episodes`."""

    def __init__(self, source: EpisodeSource, choices: RetimingChoices, selection: Selection | None = None) -> None:
        self._choices, self._selection = choices, selection
        scan = scan_dataset(source, (choices.action_column, choices.state_column), ())
        if not scan.numbers:
            raise DatasetError(f"No episode of {source.path} can be read.", next(iter(scan.faults.values()), ""))
        episodes = scanned_demonstrations(scan, {task: task for task in scan.tasks})
        if bad := [e.number for e in episodes if not (np.isfinite(e.actions).all() and np.isfinite(e.states).all())]:
            raise DatasetError(
                f"{source.path} has NaN or infinite values in {name_episodes(bad)}.",
                "Leave them out, as `robostage convert` does.",
            )
        self.episodes = {one.number: one for one in episodes}
        spread = episodes[:: sum(scan.lengths) // _MEASURED_FRAMES + 1]
        self._recording = Recording.of((e.states[a:b], e.actions[a:b]) for e in spread for a, b in e.stretches())
        self.robot = self._read_robot(source)
        limit = choices.action_limit or self._usual_limit()
        lag = 1.0 if self.robot.lag is None else self.robot.lag
        self.settings = RetimeSettings.for_controller(
            "widened", parts=self.robot.parts, action_limit=limit, tracking_lag=min(lag, 1.0) if limit else lag
        )
        self._retimers: dict[tuple[int, bool], EpisodeRetimer] = {}

    def retimer(self, number: int, speed: Speed) -> EpisodeRetimer:
        if (key := (number, isinstance(speed, Auto))) not in self._retimers:
            episode = self.episodes[number]
            if isinstance(speed, Auto):
                self._retimers[key] = self._profiler.retimer(episode)
            else:
                self._retimers[key] = EpisodeRetimer(episode, self.settings)
        return self._retimers[key]

    def describe(self, speeds: list[Speed]) -> str:
        """What the actions are taken to be, and how fast they really go at `speeds`."""
        episodes = list(self.episodes.values())[:: len(self.episodes) // _MEASURED_EPISODES + 1]
        recorded, realised = sum(len(one.actions) for one in episodes), []
        for speed in speeds:
            steps = sum(len(each.actions) for one in episodes for each in self.retimer(one.number, speed).whole(speed))
            realised.append(f"{spell_speed(speed)}={recorded / steps:.2f}x")
        return f"Actions: {self.robot.describe()}. Speed of the retimed data: {' '.join(realised)}."

    @functools.cached_property
    def _profiler(self) -> Profiler:
        examples = find_examples(list(self.episodes.values()), self._selection, self._choices.profile)
        return Profiler(self.robot, self._recording, self.settings, ProfileSettings(), examples)

    def _read_robot(self, source: EpisodeSource) -> Robot:
        choices, usual = self._choices, usual_robot_file(source.path)
        file = Path(choices.robot_file).expanduser() if choices.robot_file else usual if usual.is_file() else None
        reading = Reading(source, Told(choices.state_column, choices.action_column, file=file), self._recording)
        if reading.doubts:
            raise ask_about(reading, self._recording, source.path, None, choices.flag("robot_file"))
        return measured(reading.robot, self._recording)

    def _usual_limit(self) -> float | None:
        """Deltas that fill the range of ±1 are most likely for a controller that would clip any more."""
        deltas = self._recording.actions[:, self.robot.columns_of("delta")]
        if self.robot.action_space != "delta" or not 0.5 < np.abs(deltas).max(initial=0) <= STOCK_ACTION_LIMIT:
            return None
        flag = self._choices.flag("action_limit") or "--policy.action_limit"
        say(f"The deltas stay within ±1, so retiming keeps them there. If the controller takes more, give {flag}.")
        return STOCK_ACTION_LIMIT
