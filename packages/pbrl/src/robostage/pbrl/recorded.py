"""What an output folder was labelled with, so that a change of defaults never changes its labels."""

import dataclasses
from pathlib import Path
from typing import Any

from robostage.core.outputs import LOCK_FILE
from robostage.core.pairs import MANIFEST, SavedPairs
from robostage.core.progress import say
from robostage.pbrl.settings import VideoSettings

# Left by every build that starts a folder. The first release left only its lock, which shows whose a stopped build is.
_STARTED = ".started"
FIRST_SCORER = "progress_v1"
_ADDED_SINCE_FIRST_RELEASE = {"frame_stride": 1, "frame_size": None, "screen_references": False}


def in_todays_terms(settings: dict[str, Any]) -> dict[str, Any]:
    """A manifest's settings. What the first release called `progress` is now `progress_v1`."""
    video = settings["video"]
    if video is None or "screen_references" in video:
        return settings
    scorer = FIRST_SCORER if video["scorer"] == "progress" else video["scorer"]
    return settings | {"video": video | _ADDED_SINCE_FIRST_RELEASE | {"scorer": scorer}}


def recorded_video(folder: Path) -> dict[str, Any]:
    """The video settings of the build in `folder`, as far as they are known. Empty if there is none."""
    if (folder / MANIFEST).is_file():
        return in_todays_terms(SavedPairs.open(folder).manifest["settings"])["video"] or {}
    if (folder / LOCK_FILE).exists() and not (folder / _STARTED).exists():
        return {"scorer": FIRST_SCORER, "feature_extractor": "r3m_resnet18", **_ADDED_SINCE_FIRST_RELEASE}
    return {}


def as_recorded(video: VideoSettings, folder: Path) -> VideoSettings:
    """`video`, but labelling as the first release did if that began the folder."""
    recorded = recorded_video(folder)
    if recorded.get("screen_references") is False:
        video = dataclasses.replace(video, screen_references=False)
    if (recorded.get("scorer"), video.scorer) == (FIRST_SCORER, "progress"):
        say(f"{folder} keeps its scorer, {FIRST_SCORER}. To label it with today's, add --overwrite.")
        video = dataclasses.replace(video, scorer=FIRST_SCORER)
    return video


def mark_started(folder: Path) -> None:
    (folder / _STARTED).touch()
