"""How fast the retimed data really goes. The action limit, the dwell and the blocks scheme can all hold it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from robostage.core.robot.speeds import Auto, Speed, spell_speed
from robostage.train.data.demonstrations import Demonstrations
from robostage.train.data.profiles import retimer_for

_TOLERANCE = 0.15
_MOST_EPISODES = 64


@dataclass(frozen=True)
class DataSpeeds:
    """`realised` is, for each commanded speed, the recorded steps over the retimed ones, in evenly spread episodes."""

    realised: Mapping[Speed, float]
    cause: str = ""

    @classmethod
    def measure(cls, demos: Demonstrations) -> Self:
        config = demos.config
        if not config.retimes:
            return cls({})
        settings = config.retime_settings()
        episodes = demos.episodes[:: -(-len(demos.episodes) // _MOST_EPISODES)]
        recorded = sum(len(episode.actions) for episode in episodes)

        def steps_at(speed: Speed) -> int:
            retimed = (retimer_for(demos, one, speed).whole(speed, seed) for seed, one in enumerate(episodes))
            return sum(len(stretch.actions) for stretches in retimed for stretch in stretches)

        speeds: list[Speed] = [*sorted(config.speeds), *config.automatic_speeds]
        realised = {speed: recorded / steps_at(speed) for speed in speeds}
        causes = {
            "--data.action-limit": settings.action_limit is not None,
            "--data.gripper-dwell": settings.gripper_dwell > 0 and bool(settings.gripper_columns),
            "the action's copied parts, whose every change ends a step": True,
        }
        named = [name for name, applies in causes.items() if applies]
        cause = "--data.retime-scheme" if settings.scheme == "blocks" else " and ".join(named)
        return cls(realised, cause)

    def describe(self) -> str:
        return " ".join(f"{spell_speed(speed)}={realised:.2f}x" for speed, realised in self.realised.items())

    def warnings(self) -> list[str]:
        constant = {speed: found for speed, found in self.realised.items() if not isinstance(speed, Auto)}
        off = {speed: found for speed, found in constant.items() if abs(found / speed - 1) > _TOLERANCE}
        listed = ", ".join(f"{found:.2f}x for {speed:g}x" for speed, found in off.items())
        text = f"The retimed data moves at {listed}, so a policy will be over {_TOLERANCE:.0%} off. Check {self.cause}."
        return [text] if off else []
