"""The settings of `robostage convert`."""

from dataclasses import dataclass
from typing import Literal

from robostage.core.cli import EpisodeList, SpeedList
from robostage.core.labels.settings import LEAVE_OUT_HELP, LeftOut, labels_setting
from robostage.core.robot.speeds import USUAL_CEILING, Auto, Speed, as_speed
from robostage.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(Settings):
    episodes: tuple[int, ...] | None = setting(None, "Convert only these, such as 0-39 45.", flag_type=EpisodeList())
    cameras: tuple[str, ...] | None = setting(None, "Convert only these.", shown_default="all")
    state_column: str | None = setting(None, "What becomes observation.state, if it has no usual name; a+b joins two.")
    action_column: str | None = setting(None, "What becomes action, if it has no usual name; a+b joins two.")
    instruction: str = setting("", "The task of episodes that have none.")
    fps: float | None = setting(None, "The source's rate, if it records none or a wrong one.", above=0, at_most=1000)
    pictures: Literal["auto", "video", "images"] = setting(
        "auto", "auto copies stored JPEGs and PNGs as they are, and makes video of the rest. images loses nothing."
    )
    crf: int = setting(18, "The quality of H.264 video: lower is better and larger.", at_least=0, at_most=51)
    verbatim: bool = False
    """Keep the source's names and episode numbers, and assume no rate. Only robostage can read such a copy."""
    labels: str | None = labels_setting()
    leave_out: tuple[LeftOut, ...] | None = setting(None, LEAVE_OUT_HELP, shown_default="faults failures")
    speeds: tuple[Speed, ...] = setting(
        (), "Retime to these: numbers, auto, or auto:3 for up to 3x.", flag_type=SpeedList()
    )
    robot_file: str | None = setting(
        None, "For --speeds: what the actions mean.", shown_default="the dataset's robot.toml"
    )
    action_limit: float | None = setting(
        None,
        "For --speeds: slow down where a motion would exceed this.",
        above=0,
        shown_default="1 for deltas within ±1",
    )
    profile: str | None = setting(None, "For auto: what `robostage train profile --search` found.")

    def __post_init__(self) -> None:
        super().__post_init__()
        speeds = (Auto(USUAL_CEILING) if speed == Auto() else speed for speed in map(as_speed, self.speeds))
        object.__setattr__(self, "speeds", tuple(dict.fromkeys(speeds)))
        for name in ("robot_file", "action_limit"):
            self.require(name, bool(self.speeds) or getattr(self, name) is None, "left out without --speeds")
        has_auto = any(isinstance(speed, Auto) for speed in self.speeds)
        self.require("profile", has_auto or self.profile is None, "left out unless auto is among --speeds")
