"""Finding a dataset's state, action, reward and cameras by the names that the common formats give them."""

from collections.abc import Sequence
from typing import Literal

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, choices_hint

type ColumnRole = Literal["state", "action", "joints", "reward"]

_COLUMNS: dict[ColumnRole, tuple[str, ...]] = {
    "state": ("observation.state", "state", "obs"),
    "action": ("action", "actions"),
    "joints": ("observation.joint_state", "joint_state", "joint_states", "robot0_joint_pos"),
    "reward": ("next.reward", "reward", "rewards"),
}
_AGENT_VIEWS = ("observation.images.image", "image", "agentview_rgb", "agentview_image")
_WRIST_VIEWS = (
    "observation.images.wrist_image",
    "observation.images.image2",
    "wrist_image",
    "eye_in_hand_rgb",
    "robot0_eye_in_hand_image",
)


def find_column(source: EpisodeSource, role: ColumnRole) -> str | None:
    """The column that usually has this role, if the dataset has it."""
    return next((name for name in _COLUMNS[role] if name in source.columns), None)


def choose_column(source: EpisodeSource, role: ColumnRole, chosen: str | None, flag: str) -> str:
    """`chosen` if it is given and exists, else the usual column, else an error that points to `flag`."""
    name = chosen or find_column(source, role)
    if name is None:
        raise DatasetError(
            f"{source.path} has no {role} column under a usual name ({', '.join(_COLUMNS[role])}).",
            f"Name it with {flag}. {choices_hint(role, source.columns)}",
        )
    source.require_columns([name])
    return name


def is_wrist_camera(name: str) -> bool:
    return name in _WRIST_VIEWS or "wrist" in name or "eye_in_hand" in name


def choose_cameras(source: EpisodeSource, chosen: Sequence[str] | None, flag: str) -> tuple[str, ...]:
    """`chosen` if given; else the agent view, then the wrist view if there is one; else the only camera."""
    if chosen:
        source.require_cameras(chosen)
        return tuple(chosen)
    agent = [name for name in _AGENT_VIEWS if name in source.cameras][:1]
    if agent:
        return (*agent, *[name for name in _WRIST_VIEWS if name in source.cameras][:1])
    if len(source.cameras) == 1:
        return tuple(source.cameras)
    if not source.cameras:
        raise DatasetError(
            f"{source.path} has no camera frames.",
            "Use a dataset with images, or put videos/episode_<i>.mp4 beside an HDF5 or zarr dataset.",
        )
    raise DatasetError(
        f"{source.path} has several cameras and none under a usual name.",
        f"Name them with {flag}. Choose from: {', '.join(source.cameras)}.",
    )
