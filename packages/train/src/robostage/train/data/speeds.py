"""How fast the retimed data really goes. The action limit, the dwell and the blocks scheme can all hold it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from robostage.train.data.demonstrations import Demonstrations
from robostage.train.data.reading import EpisodeRetimer

_TOLERANCE = 0.15
_MOST_EPISODES = 64


@dataclass(frozen=True)
class DataSpeeds:
    """`realised` is, for each commanded speed, the recorded steps over the retimed ones, in evenly spread episodes."""

    realised: Mapping[float, float]
    cause: str = ""

    @classmethod
    def measure(cls, demos: Demonstrations) -> Self:
        config = demos.config
        if not config.retimes:
            return cls({})
        settings = config.retime_settings()
        episodes = demos.episodes[:: -(-len(demos.episodes) // _MOST_EPISODES)]
        retimers = [each for episode in episodes for each in EpisodeRetimer(episode, settings).stretches]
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
        cause = "--data.retime-scheme" if settings.scheme == "blocks" else " and ".join(named)
        return cls(realised, cause)

    def describe(self) -> str:
        return " ".join(f"{speed:g}x={realised:.2f}x" for speed, realised in self.realised.items())

    def warnings(self) -> list[str]:
        off = {speed: found for speed, found in self.realised.items() if abs(found / speed - 1) > _TOLERANCE}
        listed = ", ".join(f"{found:.2f}x for {speed:g}x" for speed, found in off.items())
        text = f"The retimed data moves at {listed}, so a policy will be over {_TOLERANCE:.0%} off. Check {self.cause}."
        return [text] if off else []
