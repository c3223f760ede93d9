"""Finding a dataset's state, action, reward and cameras by the names that the common formats give them."""

import re
from collections.abc import Sequence
from typing import Literal

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, choices_hint
from robostage.core.pictures import is_depth

type ColumnRole = Literal["state", "action", "joints", "reward"]

_COLUMNS: dict[ColumnRole, tuple[str, ...]] = {
    "state": ("observation.state", "state", "obs", "qpos"),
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
# Words by which a camera of another name is taken for the main view, the strongest first.
_MAIN_WORDS = (
    "agent",
    "main",
    "high",
    "front",
    "head",
    "ego",
    "top",
    "overhead",
    "base",
    "exterior",
    "static",
    "scene",
)
_MOST_CAMERAS = 3
LIBERO_FPS = 20  # LIBERO's RLDS and HDF5 files do not record their rate


def find_column(source: EpisodeSource, role: ColumnRole) -> str | None:
    """The column that usually has this role, if the dataset has it."""
    return next((name for name in _COLUMNS[role] if name in source.columns), None)


def choose_column(source: EpisodeSource, role: ColumnRole, chosen: str | None, flag: str) -> str:
    """`chosen` if it is given and exists, else the usual column, else an error that points to `flag`.

    `chosen` may join several columns, as in "a+b".
    """
    name = chosen or find_column(source, role)
    if name is None:
        raise DatasetError(
            f"{source.path} has no {role} column under a usual name ({', '.join(_COLUMNS[role])}).",
            f"Name it with {flag}, or join several as a+b. {choices_hint(role, source.columns)}",
        )
    if name not in source.columns and "+" in name:
        source.join_columns(name, [part.strip() for part in name.split("+")])
    source.require_columns([name])
    return name


def unused_commands(source: EpisodeSource, action_column: str) -> list[str]:
    """The other columns that are named like commands, such as Mobile ALOHA's `base_action`."""
    used = {action_column, *source.joined.get(action_column, ())}
    others = (name for name in source.columns if name not in used and name not in source.joined)
    return [
        name for name in others if {"action", "actions", "command", "cmd"} & _words(name) and "annotation" not in name
    ]


def is_wrist_camera(name: str) -> bool:
    return name in _WRIST_VIEWS or "wrist" in name or "eye_in_hand" in name


def choose_cameras(source: EpisodeSource, chosen: Sequence[str] | None, flag: str) -> tuple[str, ...]:
    """`chosen` if given; else the agent view, then the wrist view if there is one; else those of other names.

    Of other names, up to three are all used, the likeliest main view first. Among more, that view must be evident.
    """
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
    names = [name for name in source.cameras if not is_depth(name)]
    # Metadata may list a camera that was never exported.
    names = [name for name in names if not source[0].missing_files([name])] or names
    wrists = [name for name in names if is_wrist_camera(name.lower()) or {"hand", "gripper"} & _words(name)]
    others = sorted((name for name in names if name not in wrists), key=_main_rank)
    ordered = [*others[:1], *wrists, *others[1:]]
    if len(ordered) > _MOST_CAMERAS and (
        len(others) == 1 or (others and _main_rank(others[0]) < _main_rank(others[1]))
    ):
        ordered = [others[0], *wrists]
    if not 0 < len(ordered) <= _MOST_CAMERAS:
        raise DatasetError(
            f"{source.path} has several cameras and none under a usual name.",
            f"Name them with {flag}. Choose from: {', '.join(source.cameras)}.",
        )
    source.note("cameras", f"Of the cameras in {source.path}, {ordered[0]} is taken as the main view ({flag}).")
    return tuple(ordered)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower().replace("view", " ").replace("cam", " cam")))


def _main_rank(name: str) -> int:
    return next((rank for rank, word in enumerate(_MAIN_WORDS) if word in _words(name)), len(_MAIN_WORDS))
