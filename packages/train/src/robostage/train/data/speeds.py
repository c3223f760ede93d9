"""How fast the retimed data really goes. The action limit, the dwell and the blocks scheme can all hold it back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.core.robot.description import Robot
from robostage.train.data.demonstrations import Demonstration, Demonstrations
from robostage.train.retime import Retimer
from robostage.train.retime.settings import LONGEST_LAG

_TOLERANCE = 0.15
_MOST_EPISODES = 64
_LAG_TOLERANCE = 0.75  # steps. At 0.5x, replanning every 5, that much moves the speed by the tolerance.


@dataclass(frozen=True)
class DataSpeeds:
    """`realised` is, for each commanded speed, the recorded steps over the retimed ones, in evenly spread episodes."""

    realised: Mapping[float, float]
    cause: str = ""
    unheeded_lag: float | None = None

    @classmethod
    def measure(cls, demos: Demonstrations) -> Self:
        config = demos.config
        if not config.retimes:
            return cls({})
        settings = config.retime_settings()
        episodes = demos.episodes[:: -(-len(demos.episodes) // _MOST_EPISODES)]
        retimers = [Retimer(episode.actions, settings) for episode in episodes]
        recorded = sum(retimer.length for retimer in retimers)
        realised = {
            speed: recorded / sum(len(retimer.episode(speed, seed).actions) for seed, retimer in enumerate(retimers))
            for speed in sorted(config.speeds)
        }
        causes = {
            "--data.action-limit": settings.action_limit is not None,
            "--data.gripper-dwell": settings.gripper_dwell > 0 and bool(settings.gripper_columns),
            "the action's copied parts, whose every change ends a step": True,
        }
        named = [name for name, applies in causes.items() if applies]
        can_lead = settings.scheme == "anchored" and settings.action_limit is None and config.speeds != (1,)
        lag = tracking_lag(episodes, config.robot) if can_lead and config.robot else None
        is_unheeded = lag is not None and abs(lag - settings.tracking_lag) > _LAG_TOLERANCE
        cause = "--data.retime-scheme" if settings.scheme == "blocks" else " and ".join(named)
        return cls(realised, cause, lag if is_unheeded else None)

    def describe(self) -> str:
        return " ".join(f"{speed:g}x={realised:.2f}x" for speed, realised in self.realised.items())

    def warnings(self) -> list[str]:
        off = {speed: found for speed, found in self.realised.items() if abs(found / speed - 1) > _TOLERANCE}
        listed = ", ".join(f"{found:.2f}x for {speed:g}x" for speed, found in off.items())
        text = f"The retimed data moves at {listed}, so a policy will be over {_TOLERANCE:.0%} off. Check {self.cause}."
        found = [text] if off else []
        if (lag := self.unheeded_lag) is not None:
            found.append(
                f"The state reaches a target after about {lag:g} steps, which retiming does not allow for, so a policy "
                f"will miss its speeds a little at each new chunk. For a new run, give --data.tracking-lag {lag:g}."
            )
        return found


def tracking_lag(episodes: Sequence[Demonstration], robot: Robot) -> float | None:
    """The delay, to a tenth of a step and at least 1, at which the state moves most like the targets."""
    columns = list(robot.relative_columns)
    matching_state = [robot.matching_state[column] for column in columns]
    pairs = [(one.actions[:, columns], one.states[:, matching_state]) for one in episodes]
    pairs = [(targets, states) for targets, states in pairs if len(targets) > 2 * LONGEST_LAG]
    if not (columns and pairs):
        return None
    targets = np.concatenate([targets[:-LONGEST_LAG] for targets, _ in pairs])
    later = (
        np.concatenate([states[lag:][: len(states) - LONGEST_LAG] for _, states in pairs])
        for lag in range(LONGEST_LAG + 1)
    )
    # The variance leaves out a constant offset, as of an arm that sags.
    errors = np.array([(targets - states).var(axis=0).sum() for states in later])
    best = int(errors.argmin())
    if best in (0, LONGEST_LAG):
        return None if best else 1.0
    before, at, after = errors[best - 1 : best + 2]
    return max(round(best + float((before - after) / (2 * (before - 2 * at + after))), 1), 1.0)
