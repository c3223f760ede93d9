"""The settings of `robostage review`."""

from dataclasses import dataclass
from pathlib import Path

from robostage.core.cli import EpisodeList
from robostage.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ReviewSettings(Settings):
    labels: Path | None = setting(None, "The file that gets the marks.", shown_default="DATASET.labels.json")
    pairs: Path | None = setting(None, "An output of `robostage pbrl build`, for its progress and its pairs.")
    blind: bool | None = setting(None, "Shuffle and hide the names.", shown_default="on for recorded trials")
    episodes: tuple[int, ...] | None = setting(None, "Only these, such as 0-39 45.", flag_type=EpisodeList())
    cameras: tuple[str, ...] | None = setting(None, "Only these.", shown_default="all")
    state_column: str | None = setting(None, "The robot's state, if it has no usual name.")
    action_column: str | None = setting(None, "The actions, if they have no usual name.")
    port: int | None = setting(
        None, "0 takes any.", at_least=0, at_most=65535, shown_default="8765, or any if that is taken"
    )
    browser: bool = setting(True, "Open the page in a browser, where there is a desktop.")
