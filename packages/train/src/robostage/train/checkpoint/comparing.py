"""Whether a dataset can be of a checkpoint's robot, and which of its cameras are the checkpoint's."""

import re

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.robot.columns import spell_places
from robostage.core.roles import is_wrist_camera
from robostage.train.checkpoint.saved import Checkpoint
from robostage.train.data import DataConfig, Demonstrations

# Most of a robot's own numbers normalise to within 1, so a typical one this far out is in other units.
_FAR_OUT = 5.0


def width_difference(theirs: tuple[int | None, int], demos: Demonstrations) -> str | None:
    """`theirs` are the widths of a policy's state and action."""
    if theirs == (ours := (demos.state_dim, demos.action_dim)):
        return None
    return "its state and action have {} and {} numbers, and the dataset's have {} and {}".format(*theirs, *ours)


def robot_difference(theirs: DataConfig, widths: tuple[int | None, int], demos: Demonstrations) -> str | None:
    """Why the dataset is of another robot than a policy, if that is evident."""
    ours = demos.config
    if difference := width_difference(widths, demos):
        return difference
    their_names, our_names = (data.robot.action_names if data.robot else () for data in (theirs, ours))
    if their_names and our_names and their_names != our_names:
        return f"its actions are {', '.join(their_names)}, and the dataset's are {', '.join(our_names)}"
    if theirs.action_space and ours.action_space and theirs.action_space != ours.action_space:
        return f"its actions are {theirs.action_space}, and the dataset's are {ours.action_space}"
    return None


def scale_difference(checkpoint: Checkpoint, demos: Demonstrations) -> str | None:
    """Where a dataset of the same widths lies far outside the checkpoint's statistics, among the numbers that count."""
    config, statistics = checkpoint.config, checkpoint.statistics()
    states, actions = demos.evidence()
    if config.data.relative_actions and config.data.robot:
        actions = actions - config.data.robot.origins(states)
    columns = {"action": (statistics.actions, actions)}
    if config.model.state_input:
        columns["state"] = (statistics.state, states)
    for name, (column, values) in columns.items():
        far = np.flatnonzero(np.median(np.abs(column.normalize(values)), axis=0) > _FAR_OUT)
        if len(far) and column.method != "nothing":
            return f"most of the dataset's values at {spell_places(far.tolist())} of the {name} lie far outside them"
    return None


def matching_cameras(policy: str, data: DataConfig, demos: Demonstrations, remedy: str) -> tuple[str, ...]:
    """The dataset's camera for each of the checkpoint's: that of the same name, or else the only one in its role."""
    theirs, chosen = data.cameras or (), demos.config.cameras or ()
    cameras: list[str] = []
    for camera in theirs:
        named = [own for own in demos.source.cameras if _short_name(own) == _short_name(camera)]
        rivals = [other for other in theirs if is_wrist_camera(other) == is_wrist_camera(camera)]
        in_role = [own for own in chosen if is_wrist_camera(own) == is_wrist_camera(camera) and len(rivals) == 1]
        if len(found := named or in_role) == 1:
            cameras += found
    if len(set(cameras)) < len(theirs):
        raise SettingsError(
            f"{policy} looks through {', '.join(theirs)}, and it is not clear which cameras of "
            f"{demos.source.path} those are: it has {', '.join(demos.source.cameras)}.",
            remedy,
        )
    return tuple(cameras)


def _short_name(camera: str) -> str:
    return re.split(r"[./]", camera)[-1]
