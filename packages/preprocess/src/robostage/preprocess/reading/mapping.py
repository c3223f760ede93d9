"""How one dataset's cameras and columns become Ctrl-World's views and states."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.roles import choose_cameras, choose_column, find_column
from robostage.preprocess.layout import CAMERA_VIEWS
from robostage.preprocess.reading.geometry import HEIGHT, WIDTH, fit_frame
from robostage.preprocess.reading.panda import moves_like_a_panda, with_flange_poses
from robostage.preprocess.reading.state_names import are_informative, read_names
from robostage.preprocess.reading.states import (
    PANDA_GRIPPER_RANGE,
    STATE_WIDTH,
    ctrl_world_states,
    droid_states,
    pose_width,
)
from robostage.preprocess.settings import DROID_FPS, Fit, PreprocessSettings, Rotation

_JOINTS = 7
EPISODES_TO_TRY = 5  # a check that needs one readable episode gives up after this many


@dataclass(frozen=True)
class SourceMapping:
    """Which cameras and columns of one dataset are read, and how, with every default filled in."""

    cameras: tuple[str, ...]
    state_column: tuple[str, ...]
    state_dims: tuple[int, ...] | None
    rotation: Rotation
    gripper_range: tuple[float, ...] | None  # set only by --preset droid
    joints_column: str | None
    instruction: str
    frame_stride: int
    fit: Fit
    flange: bool | None = None  # under --preset droid, whether poses come from the joints of a Panda

    @property
    def views(self) -> dict[int, str]:
        return dict(zip(CAMERA_VIEWS, self.cameras, strict=False))

    def raw_state(self, episode: Episode) -> np.ndarray:
        if not episode.length:
            raise DatasetError(f"There are no steps in {episode}.", "Export that episode again.")
        raw = np.concatenate([_numbers(episode, name) for name in self.state_column], axis=1)
        return raw if self.state_dims is None else raw[:, list(self.state_dims)]

    def states(self, episode: Episode) -> np.ndarray:
        """(N, 7), for the frames that are kept."""
        raw = _finite(self.raw_state(episode), episode, " + ".join(self.state_column))
        states = ctrl_world_states(raw, self.rotation)[:: self.frame_stride]
        if self.gripper_range is None:
            return states
        states = droid_states(states, self.rotation, self.gripper_range)
        if not self.flange or (joints := self.joints(episode)) is None:
            return states
        if not moves_like_a_panda(states, joints):
            raise DatasetError(
                f"In {episode}, the joints in {self.joints_column!r} do not put a Panda's hand where the state has it.",
                "Repair that episode in the source.",
            )
        return with_flange_poses(states, joints)

    def joints(self, episode: Episode) -> np.ndarray | None:
        if self.joints_column is None:
            return None
        return _finite(_numbers(episode, self.joints_column), episode, self.joints_column)[:: self.frame_stride]

    def frames(self, episode: Episode, view: int, chunk: int) -> Iterator[np.ndarray]:
        """The view's kept frames as uint8 (n, 192, 320, 3), at most `chunk` at a time."""
        kept = range(0, episode.length, self.frame_stride)
        frames = episode.iter_frames(self.views[view], kept)
        for start in range(0, len(kept), chunk):
            fitted = np.empty((min(chunk, len(kept) - start), HEIGHT, WIDTH, 3), np.uint8)
            for place in fitted:
                fit_frame(next(frames), self.fit, out=place)
            yield fitted
        # Run the decoder to its end, where it may still find that a video is longer than its episode.
        next(frames, None)


def choose_mapping(source: EpisodeSource, settings: PreprocessSettings, fps: float | None) -> SourceMapping:
    cameras = choose_cameras(source, settings.cameras, "--cameras")
    columns = settings.state_column or (choose_column(source, "state", None, "--state-column"),)
    source.require_columns(columns)
    settings = _following_names(source, columns, settings)
    rotation = settings.rotation or "axis-angle"
    width = state_width(source, columns, settings.state_dims)
    fingers = width - pose_width(rotation)
    state = f"The state of {source.path} ({' + '.join(columns)}) has {width} numbers"
    if fingers > 2 or (fingers < 1 and (rotation == "quaternion" or settings.preset)):
        raise SettingsError(
            f"{state}; with {rotation} rotations, {pose_width(rotation) + 1} or {pose_width(rotation) + 2} are needed: "
            "position, orientation, then the gripper or its two fingers.",
            "Choose them with --state-column, --state-dims and --rotation. "
            f"Its columns are: {', '.join(f'{name} ({_width(source, name)})' for name in source.columns)}.",
        )
    if settings.preset and fingers == 1 and not (settings.rotation and settings.gripper_range):
        raise SettingsError(
            f"{state}, and --preset droid cannot tell what they mean.",
            "Give --rotation and --gripper-range OPEN CLOSED.",
        )
    mapping = SourceMapping(
        cameras=cameras,
        state_column=tuple(columns),
        state_dims=settings.state_dims,
        rotation=rotation,
        gripper_range=(settings.gripper_range or PANDA_GRIPPER_RANGE) if settings.preset else None,
        joints_column=_choose_joints(source, settings.joints_column),
        instruction=settings.instruction,
        frame_stride=settings.frame_stride or (_droid_stride(source, fps) if settings.preset else 1),
        fit=settings.fit,
    )
    return replace(mapping, flange=_is_panda(mapping, source)) if settings.preset else mapping


def _is_panda(mapping: SourceMapping, source: EpisodeSource) -> bool:
    """Judged by the first readable episode. If none is readable, each later one is checked as it is converted."""
    for position in range(min(len(source), EPISODES_TO_TRY)):
        try:
            episode = source[position]
            joints = mapping.joints(episode)
            return joints is not None and moves_like_a_panda(mapping.states(episode), joints)
        except DatasetError:
            continue
    return mapping.joints_column is not None


def _following_names(
    source: EpisodeSource, columns: tuple[str, ...], settings: PreprocessSettings
) -> PreprocessSettings:
    """`settings` with the state's numbers and rotation that its names give, where the flags leave them open."""
    names = [name for column in columns for name in source.names.get(column, ())]
    if settings.state_dims or len(names) != state_width(source, columns, None) or not are_informative(names):
        return settings
    named = read_names(names)
    if named is None or (named.rotation == "quaternion" and len(named.dims) == pose_width("quaternion")):
        if len(names) > STATE_WIDTH and settings.rotation is None:
            raise SettingsError(
                f"The state of {source.path} has {len(names)} numbers, and their names do not give one position, "
                f"orientation and gripper: {', '.join(f'{place} {name}' for place, name in enumerate(names))}.",
                "Choose up to 7 with --state-dims, or other columns with --state-column.",
            )
        return settings
    if settings.rotation and pose_width(settings.rotation) != pose_width(named.rotation):
        return settings  # the user says that the names are wrong
    if named.dims != tuple(range(len(names))):
        source.note("state", f"By their names, the state is made of {', '.join(names[dim] for dim in named.dims)}.")
        settings = replace(settings, state_dims=named.dims)
    if settings.rotation is None and settings.preset and named.rotation == "euler" and len(named.dims) == 8:
        raise SettingsError(
            f"The state of {source.path} is named as Euler angles and two fingers. Copies of LIBERO give those names "
            "to an axis-angle.",
            "Say which it is with --rotation.",
        )
    # Without a preset, three angles are copied as they are, so it does not matter which kind they are.
    matters = settings.preset or named.rotation == "quaternion"
    return replace(settings, rotation=named.rotation) if matters and settings.rotation is None else settings


def describe_mapping(mapping: SourceMapping, source: EpisodeSource) -> str:
    """What will be read, and as what, for the user to check."""
    width = state_width(source, mapping.state_column, mapping.state_dims)
    if width < STATE_WIDTH:
        meaning = f"{width} numbers, filled to 7 with zeros"
    elif width == pose_width(mapping.rotation) + 2:
        meaning = f"position, {mapping.rotation}, two fingers"
    elif mapping.gripper_range or mapping.rotation == "quaternion":
        meaning = f"position, {mapping.rotation}, gripper"
    else:
        meaning = "as it is"
    views = ", ".join(f"view {view} {camera}" for view, camera in sorted(mapping.views.items()))
    stride = f"; one frame in {mapping.frame_stride}" if mapping.frame_stride > 1 else ""
    joints = f"joints {mapping.joints_column}" if mapping.joints_column else "no joints"
    joints += ", which give DROID's poses of a Panda's flange" if mapping.flange else ""
    return f"{views}; state {' + '.join(mapping.state_column)} ({meaning}); {joints}{stride}"


def state_width(source: EpisodeSource, columns: tuple[str, ...], dims: tuple[int, ...] | None) -> int:
    width = sum(_width(source, name) for name in columns)
    if dims is not None and not (dims and all(0 <= dim < width for dim in dims)):
        raise SettingsError(
            f"--state-dims is {list(dims)}, but the state of {source.path} has {width} numbers.",
            f"Choose from 0 to {width - 1}.",
        )
    return width if dims is None else len(dims)


def _width(source: EpisodeSource, column: str) -> int:
    return math.prod(source.columns[column].shape)


def _choose_joints(source: EpisodeSource, chosen: str | None) -> str | None:
    if chosen is None:
        usual = find_column(source, "joints")
        return usual if usual and _width(source, usual) == _JOINTS else None
    source.require_columns([chosen])
    if _width(source, chosen) != _JOINTS:
        raise SettingsError(
            f"Column {chosen!r} of {source.path} has {_width(source, chosen)} numbers; Ctrl-World's arm has 7 joints.",
            "Drop --joints-column: training does not read the joints' values.",
        )
    return chosen


def _droid_stride(source: EpisodeSource, fps: float | None) -> int:
    if fps is None:
        raise SettingsError(
            f"--preset droid keeps {DROID_FPS} frames a second, and {source.path} does not record its rate.",
            "Give it with --fps.",
        )
    stride = max(1, round(fps / DROID_FPS))
    if not math.isclose(fps / stride, DROID_FPS, rel_tol=0.01):
        raise SettingsError(
            f"No stride turns the {fps:g} Hz of {source.path} into the {DROID_FPS} Hz of --preset droid.",
            f"Add --frame-stride {stride} to accept {fps / stride:.3g} Hz.",
        )
    return stride


def _numbers(episode: Episode, column: str) -> np.ndarray:
    values = episode.column(column)
    if values.dtype.kind not in "biuf" or values.size != episode.length * _width(episode.source, column):
        raise DatasetError(
            f"In {episode}, column {column!r} is {values.dtype} {values.shape}, "
            f"not {_width(episode.source, column)} numbers a step.",
            "Name another column, or export that episode again.",
        )
    return values.reshape(episode.length, -1).astype(np.float64)


def _finite(values: np.ndarray, episode: Episode, column: str) -> np.ndarray:
    steps = np.flatnonzero(~np.isfinite(values).all(axis=1))
    if len(steps):
        raise DatasetError(
            f"In {episode}, column {column!r} is NaN or infinite at step {steps[0]} ({len(steps)} in all).",
            "Repair that episode in the source.",
        )
    return values
