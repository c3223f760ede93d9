"""The settings of `robostage convert`."""

from dataclasses import dataclass
from typing import Literal

from robostage.core.cli import EpisodeList
from robostage.core.labels.settings import LEAVE_OUT_HELP, LeftOut, labels_setting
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
