"""What each column and camera of the source becomes."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from robostage.core.conversion.settings import ConvertSettings
from robostage.core.conversion.steps import ticks_of
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import SettingsError
from robostage.core.pictures import is_depth
from robostage.core.readers.video import VideoSource
from robostage.core.robot.recording import time_columns
from robostage.core.roles import LIBERO_FPS, ColumnRole, choose_column, find_column

_SOURCE_TIMES = "source.timestamp"
_SAME_TIME = 1e-4  # seconds; lerobot's own tolerance
# The writer makes these afresh, since episodes and rows are numbered anew.
BOOKKEEPING = {
    "timestamp": "float32",
    **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64"),
}
_LEROBOT_NAMES: dict[ColumnRole, str] = {"state": "observation.state", "action": "action", "reward": "next.reward"}


@dataclass(frozen=True)
class Plan:
    """Each map goes from a name in the output to the name in the source."""

    columns: dict[str, str]
    images: dict[str, str]
    videos: dict[str, str]
    fps: float | None

    @property
    def cameras(self) -> dict[str, str]:
        return self.images | self.videos

    @property
    def bookkeeping(self) -> list[str]:
        return [name for name in BOOKKEEPING if self.fps or name != "timestamp"]

    @property
    def annotations(self) -> list[tuple[str, str]]:
        """GR00T's columns that count into the tasks, which a conversion numbers anew."""
        return [(name, column) for name, column in self.columns.items() if name.startswith("annotation.")]

    def features(self, source: EpisodeSource) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for name, camera in self.cameras.items():
            (height, width), kind = source.cameras[camera], "video" if name in self.videos else "image"
            features[name] = {"dtype": kind, "shape": [height, width, 3], "names": ["height", "width", "channels"]}
            if kind == "video":
                pixels = "yuv444p" if height % 2 or width % 2 else "yuv420p"
                details = {"height": height, "width": width, "channels": 3, "codec": "h264", "pix_fmt": pixels}
                features[name]["info"] = {f"video.{key}": value for key, value in (details | {"fps": self.fps}).items()}
        for name, column in self.columns.items():
            spec, names = source.columns[column], source.names.get(column)
            features[name] = {"dtype": spec.dtype, "shape": list(spec.shape) or [1], "names": names and list(names)}
        return features | {name: {"dtype": BOOKKEEPING[name], "shape": [1], "names": None} for name in self.bookkeeping}

    def describe(self) -> str:
        renamed = [f"{old} as {new}" for new, old in (self.columns | self.cameras).items() if new != old]
        stored = [
            f"{len(names)} as {kind}" for kind, names in (("images", self.images), ("video", self.videos)) if names
        ]
        return f"Cameras: {', '.join(stored) or 'none'}." + (f" Renamed: {', '.join(renamed)}." if renamed else "")


def make_plan(source: EpisodeSource, settings: ConvertSettings, begun: Plan | None = None) -> Plan:
    """`begun` is the plan of the conversion that this one goes on with."""
    if isinstance(source, VideoSource):
        source.require_one_size()
    cameras = list(source.cameras if settings.cameras is None else settings.cameras)
    source.require_cameras(cameras)
    images: dict[str, str] = {}
    videos: dict[str, str] = {}
    for camera in cameras:
        is_video = settings.pictures == "video" or (settings.pictures == "auto" and not _is_encoded(source, camera))
        bare = re.sub(r"^(observation\.)?(images?\.|video\.)?", "", camera.replace("/", "."))
        name = camera if settings.verbatim else f"observation.images.{bare}"
        if name in images | videos:
            raise SettingsError(f"Two cameras of {source.path} would be {name}.", "Leave one out with --cameras.")
        (videos if is_video else images)[name] = camera
    return Plan(_columns(source, settings), images, videos, _rate(source, settings, begun))


def with_source_times(plan: Plan, source: EpisodeSource, begun: Plan | None) -> Plan:
    """`plan` with a column for the source's own timestamps, if it needs one. Finding that out reads them all."""
    if not plan.fps or _SOURCE_TIMES in plan.columns:
        return plan
    is_needed = _SOURCE_TIMES in begun.columns if begun else _has_own_times(source, plan.fps)
    return replace(plan, columns=plan.columns | {_SOURCE_TIMES: "timestamp"}) if is_needed else plan


def _has_own_times(source: EpisodeSource, fps: float) -> bool:
    """Whether the source's timestamps are other than the whole periods that lerobot needs."""
    return "timestamp" in time_columns(source) and any(
        not np.allclose(episode.column("timestamp").ravel(), ticks_of(episode) / fps, rtol=0, atol=_SAME_TIME)
        for episode in source
    )


def _is_encoded(source: EpisodeSource, camera: str) -> bool:
    return source[0].encoded_frames(camera) is not None


def _columns(source: EpisodeSource, settings: ConvertSettings) -> dict[str, str]:
    chosen = {"state": settings.state_column, "action": settings.action_column}
    roles = {}
    for role, name in _LEROBOT_NAMES.items():
        given = chosen.get(role)
        if found := choose_column(source, role, given, f"--{role}-column") if given else find_column(source, role):
            roles[found if settings.verbatim else name] = found
        elif role in chosen and not settings.verbatim:
            source.note(role, f"{source.path} has no {role} under a usual name. --{role}-column makes one {name}.")
    columns = dict(roles)
    for column, spec in source.columns.items():
        if is_depth(column) and len(spec.shape) >= 2:
            source.note(column, f"{column!r} holds depth, and is left out.")
        elif column not in roles.values() and column not in BOOKKEEPING and source.width(column):
            name = column if settings.verbatim else column.replace("/", ".")  # lerobot allows no slash in a name
            columns[f"source.{name}" if name in columns else name] = column
    return columns


def _rate(source: EpisodeSource, settings: ConvertSettings, begun: Plan | None) -> float | None:
    fps = settings.fps or source.fps
    if fps is None and not settings.verbatim:
        if any(part.startswith("libero_") for part in source.path.parts[-2:]):
            fps = LIBERO_FPS
            source.note("rate", f"{source.path} is named as LIBERO's data, so its rate is {fps}. --fps gives another.")
        elif begun:
            fps = begun.fps
            source.note("rate", f"{source.path} does not record its rate. The output keeps its own, which is {fps}.")
        else:
            cause = "has videos of several rates" if source.format == "videos" else "does not record its rate"
            raise SettingsError(f"{source.path} {cause}.", "Give its steps in a second with --fps.")
    return fps and (int(fps) if float(fps).is_integer() else fps)
