"""Deciding whether a state is one hand's pose, which becomes seven numbers, or is to be written whole."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError
from robostage.preprocess.layout import POSE_WIDTH
from robostage.preprocess.reading.columns import choose_dims, own_names, read_state, require_finite
from robostage.preprocess.reading.state_names import NamedState, are_informative, read_names
from robostage.preprocess.reading.states import mirror_each_other, pose_width
from robostage.preprocess.settings import PreprocessSettings, Rotation

_JOINT_WORDS = re.compile(r"joint|qpos|shoulder|elbow|\bj\d", re.IGNORECASE)
_EPISODES_TO_JUDGE = 3
_LONGEST_FINGER_TRAVEL = 0.1  # metres; a Panda's finger travels 0.04
_CLOSE_MIRROR = 0.05


@dataclass(frozen=True)
class ChosenState:
    dims: tuple[int, ...] | None  # None is all of them
    rotation: Rotation | None = None  # where --rotation or the names give it
    is_whole: bool = False  # more than seven numbers, and not one hand's pose


def choose_state(
    source: EpisodeSource, columns: Sequence[str], settings: PreprocessSettings, *, was_pose: bool
) -> ChosenState:
    """`was_pose` says that the output already holds this dataset's states as seven numbers, which settles any doubt."""
    dims = choose_dims(source, columns, settings.state_dims)
    width = len(dims) if dims else sum(map(source.width, columns))
    names = [name for column in columns for name in source.names.get(column, ())]
    is_named = dims is None and len(names) == width and are_informative(names)
    named = read_names(names) if is_named and not settings.whole_state else None
    if named and settings.rotation:
        # A rotation of another width says that the names are wrong.
        named = named if pose_width(settings.rotation) == pose_width(named.rotation) else None
    if named and (named.is_one_hand or settings.rotation or was_pose):
        return _following_names(source, names, named, settings)
    if settings.rotation or width <= POSE_WIDTH:
        return ChosenState(dims, settings.rotation)
    if settings.whole_state or width != pose_width("axis-angle") + 2:
        return ChosenState(dims, is_whole=True)
    is_pose = was_pose or (not is_named and _ends_in_two_fingers(source, columns, dims))
    return ChosenState(dims, is_whole=not is_pose)


def _following_names(
    source: EpisodeSource, names: Sequence[str], named: NamedState, settings: PreprocessSettings
) -> ChosenState:
    dims = None if named.dims == tuple(range(len(names))) else named.dims
    if dims:
        chosen = ", ".join(names[dim] for dim in dims)
        source.note("state", f"By their names, the state is made of {chosen}. --whole-state takes it as it is.")
    if settings.rotation is None and settings.preset and named.rotation == "euler" and len(named.dims) == 8:
        raise SettingsError(
            f"The state of {source.path} is named as Euler angles and two fingers. Copies of LIBERO give those names "
            "to an axis-angle.",
            "Say which it is with --rotation.",
        )
    # Without a preset, three angles are copied as they are, so it does not matter which kind they are.
    matters = settings.preset or named.rotation == "quaternion"
    return ChosenState(dims, settings.rotation or (named.rotation if matters else None))


def _ends_in_two_fingers(source: EpisodeSource, columns: Sequence[str], dims: Sequence[int] | None) -> bool:
    """Whether eight numbers are a pose and two fingers, as LIBERO's are, rather than seven joints and a gripper."""
    if _JOINT_WORDS.search(own_names(source, columns, dims)[0] or columns[0]):
        return False
    states = list(itertools.islice(_readable_states(source, columns, dims), _EPISODES_TO_JUDGE))
    if not states:
        return True  # every episode will fail with its own cause, so the answer does not matter
    fingers = np.concatenate(states)[:, -2:]
    if not mirror_each_other(fingers):
        return False
    # A wrist that stays near -1 beside a gripper near 1 also mirrors it roughly. Fingers are small, or mirror closely.
    if np.abs(fingers).max() <= _LONGEST_FINGER_TRAVEL or mirror_each_other(fingers, _CLOSE_MIRROR):
        return True
    raise SettingsError(
        f"The state of {source.path} has 8 numbers, of which the last two are only roughly equal and opposite. They "
        "could be two fingers, or a joint and a gripper.",
        "Give --rotation if it is one hand's pose, or --whole-state to keep all 8.",
    )


def _readable_states(source: EpisodeSource, columns: Sequence[str], dims: Sequence[int] | None) -> Iterator[np.ndarray]:
    for episode in source:
        with contextlib.suppress(DatasetError):
            yield require_finite(read_state(episode, columns, dims), episode, columns[0])
