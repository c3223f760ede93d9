"""Everything that this stage knows about folders that release 0.1.0 wrote.

That release did not screen its references, and what it called the scorer `progress` is now `progress_v1`.
"""

import dataclasses
from typing import Any

from robostage.core.progress import say
from robostage.pbrl.settings import VideoSettings

_FIRST_SCORER = "progress_v1"


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """`manifest` with the keys and the names that this release would have written for the same labels."""
    video = manifest["settings"]["video"]
    if video is None or "screen_references" in video:
        return manifest
    scorer = _FIRST_SCORER if video["scorer"] == "progress" else video["scorer"]
    video = video | {"scorer": scorer, "frame_stride": 1, "frame_size": None, "screen_references": False}
    references = {"passed_over": {}, "camera_weights": {}, "estimated_accuracy": None} | manifest["references"]
    return manifest | {"settings": manifest["settings"] | {"video": video}, "references": references}


def with_recorded_labels(video: VideoSettings, recorded: dict[str, Any]) -> VideoSettings:
    """`video`, changed so that the command which built an old folder still finds its own pairs there."""
    if recorded.get("screen_references") is False:
        video = dataclasses.replace(video, screen_references=False)
    if recorded.get("scorer") == _FIRST_SCORER and video.scorer in ("progress", _FIRST_SCORER):
        say(f"This folder keeps its scorer, {_FIRST_SCORER}, which often misses a failure. --overwrite relabels it.")
        video = dataclasses.replace(video, scorer=_FIRST_SCORER)
    return video


def digests_only_drawn_episodes(video: VideoSettings) -> bool:
    """Whether the folder's digest of its inputs leaves out the videos that are in no pair, as that release's did."""
    return not video.screen_references
