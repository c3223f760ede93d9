"""How one dataset's cameras and columns become Ctrl-World's views and states."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.roles import choose_cameras, choose_column, find_column
from robostage.preprocess.layout import CAMERA_VIEWS, POSE_NAMES, POSE_WIDTH
from robostage.preprocess.reading.columns import own_names, read_numbers, read_state, require_finite
from robostage.preprocess.reading.geometry import HEIGHT, WIDTH, fit_frame
from robostage.preprocess.reading.panda import moves_like_a_panda, with_flange_poses
from robostage.preprocess.reading.state_choice import choose_state
from robostage.preprocess.reading.states import PANDA_GRIPPER_RANGE, ctrl_world_states, droid_states, pose_width
from robostage.preprocess.settings import DROID_FPS, Fit, PreprocessSettings, Rotation

_JOINTS = 7
EPISODES_TO_TRY = 5  # a check that needs one readable episode gives up after this many


@dataclass(frozen=True)
class SourceMapping:
    """Which cameras and columns of one dataset are read, and how, with every default filled in."""

    cameras: tuple[str, ...]
    state_column: tuple[str, ...]
    state_dims: tuple[int, ...] | None
    rotation: Rotation | None  # None for a state of more than seven numbers that is written whole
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
        return read_state(episode, self.state_column, self.state_dims)

    def states(self, episode: Episode) -> np.ndarray:
        """(N, action_dim), for the frames that are kept."""
        raw = require_finite(self.raw_state(episode), episode, " + ".join(self.state_column))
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
        joints = read_numbers(episode, self.joints_column)
        return require_finite(joints, episode, self.joints_column)[:: self.frame_stride]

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


def choose_mapping(
    source: EpisodeSource, settings: PreprocessSettings, fps: float | None, *, was_pose: bool = False
) -> SourceMapping:
    cameras = choose_cameras(source, settings.cameras, "--cameras")
    columns = settings.state_column or (choose_column(source, "state", None, "--state-column"),)
    source.require_columns(columns)
    chosen = choose_state(source, columns, settings, was_pose=was_pose)
    dims, rotation = chosen.dims, chosen.rotation or "axis-angle"
    width = state_width(source, columns, dims)
    needed = pose_width(rotation)
    fingers = width - needed
    state = f"The state of {source.path} ({' + '.join(columns)}) has {width} numbers"
    choose = (
        "choose a pose with --state-column, --state-dims and --rotation. "
        f"Its columns are: {', '.join(f'{name} ({source.width(name)})' for name in source.columns)}."
    )
    if settings.preset and (chosen.is_whole or fingers not in (1, 2)):
        raise SettingsError(
            f"{state}, and --preset droid needs one hand's pose: its position, orientation and gripper.",
            f"Drop --preset to write the state whole, or {choose}",
        )
    if not chosen.is_whole and (fingers > 2 or (fingers < 1 and rotation == "quaternion")):
        raise SettingsError(
            f"{state}; with {rotation} rotations, {needed + 1} or {needed + 2} are needed: "
            "position, orientation, then the gripper or its two fingers.",
            f"Drop --rotation to write the state whole, or {choose}",
        )
    if settings.preset and fingers == 1 and not (chosen.rotation and settings.gripper_range):
        raise SettingsError(
            f"{state}, and --preset droid cannot tell what they mean. It needs one hand's pose.",
            "If they are one, give --rotation and --gripper-range OPEN CLOSED. Otherwise drop --preset.",
        )
    mapping = SourceMapping(
        cameras=cameras,
        state_column=tuple(columns),
        state_dims=dims,
        rotation=None if chosen.is_whole else rotation,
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


def state_names(mapping: SourceMapping, source: EpisodeSource) -> list[str]:
    """A name, or "", for each number that is written. The zeros that fill a narrow state to seven are not listed."""
    names = own_names(source, mapping.state_column, mapping.state_dims)
    is_copied = mapping.rotation is None or (len(names) <= POSE_WIDTH and mapping.gripper_range is None)
    return names if is_copied else list(POSE_NAMES)


def describe_mapping(mapping: SourceMapping, source: EpisodeSource) -> str:
    """What will be read, and as what, for the user to check."""
    width = state_width(source, mapping.state_column, mapping.state_dims)
    if mapping.rotation is None:
        meaning = f"{width} numbers, written whole"
    elif width < POSE_WIDTH:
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
    return sum(map(source.width, columns)) if dims is None else len(dims)


def _choose_joints(source: EpisodeSource, chosen: str | None) -> str | None:
    if chosen is None:
        usual = find_column(source, "joints")
        return usual if usual and source.width(usual) == _JOINTS else None
    source.require_columns([chosen])
    if source.width(chosen) != _JOINTS:
        raise SettingsError(
            f"Column {chosen!r} of {source.path} has {source.width(chosen)} numbers; Ctrl-World's arm has 7 joints.",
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
