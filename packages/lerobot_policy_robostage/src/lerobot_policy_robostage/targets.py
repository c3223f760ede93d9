"""The retimed chunk of each sample that `lerobot-train` draws."""

from typing import Any

import numpy as np
from lerobot.utils.constants import ACTION, OBS_STATE

from lerobot_policy_robostage.configuration_speed import SpeedFlags
from robostage.core import open_dataset
from robostage.core.errors import DatasetError
from robostage.core.labels.matching import read_labels
from robostage.core.labels.settings import Selection
from robostage.core.progress import say
from robostage.core.retime.dataset import DatasetRetimer, RetimingChoices
from robostage.core.retime.retimer import Retimed
from robostage.core.robot.speeds import Auto, Speed, draw_speed

_SHARE_AT_1X = 1 / 3  # so that learning other speeds costs little at the demonstrations' own
_SAME_ACTION = 1e-3  # of its range


class Targets:
    def __init__(self, flags: SpeedFlags, dataset_meta: Any) -> None:
        self._flags, self._source = flags, open_dataset(dataset_meta.root)
        labels = read_labels(self._source, None).episodes.values() if flags.auto_up_to else ()
        precise = Selection(precise=tuple((label.episode, *span) for label in labels for span in label.precise))
        choices = RetimingChoices("--policy.", OBS_STATE, ACTION, flags.robot_file, flags.action_limit, flags.profile)
        self._retimer = DatasetRetimer(self._source, choices, precise)
        self.robot = self._retimer.robot
        episodes = dataset_meta.episodes
        self._first_index = dict(zip(episodes["episode_index"], episodes["dataset_from_index"], strict=True))
        self._tolerance = _SAME_ACTION * np.array(
            [one.high - one.low + abs(one.high) + 1e-3 for one in self.robot.motions]
        )
        say(self._retimer.describe([*flags.speed_range, *([Auto(flags.auto_up_to)] if flags.auto_up_to else [])]))

    def speed(self, share: float) -> Speed:
        return draw_speed(share, self._constant_speed, self._flags.auto_up_to)

    def _constant_speed(self, share: float) -> float:
        slowest, fastest = self._flags.speed_range
        if slowest <= 1 <= fastest:
            if share < _SHARE_AT_1X:
                return 1.0
            share = (share - _SHARE_AT_1X) / (1 - _SHARE_AT_1X)
        return round(slowest * (fastest / slowest) ** share, 2)

    def chunk(self, episode: int, index: int, action: np.ndarray, speed: Speed, horizon: int) -> Retimed:
        """From the frame with lerobot's `index`, whose own `action` shows that both read the same data alike."""
        row, known = index - self._first_index[episode], self._retimer.episodes.get(episode)
        is_there = known is not None and 0 <= row < len(known.actions)
        if not (known and is_there) or (np.abs(known.actions[row] - action) > self._tolerance).any():
            raise DatasetError(
                f"Step {row} of episode {episode} is not the same in {self._source.path} and in lerobot's batch.",
                "Train on a whole dataset on disk, without streaming or processors that change the action.",
            )
        return self._retimer.retimer(episode, speed).chunk(row, speed, horizon, 0)
