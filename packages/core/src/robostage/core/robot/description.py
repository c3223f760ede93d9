"""The one description of a robot's state and action, which retiming, statistics, evaluation and serving share."""

import functools
from dataclasses import dataclass

import numpy as np

from robostage.core.robot.columns import spell_places
from robostage.core.robot.parts import ActionPart, ActionSpace, as_parts
from robostage.core.settings import Settings

NO_STATE = -1

_IN_WORDS = {
    "delta": "deltas",
    "target": "targets",
    "angle": "wrapping angle",
    "axis_angle": "axis-angle",
    "euler": "Euler angles",
    "rotation_6d": "6-D rotation",
    "gripper": "continuous gripper",
    "binary_gripper": "two-valued gripper",
    "flag": "copied",
}


@dataclass(frozen=True)
class Robot(Settings):
    """A checkpoint stores this. Places count within the chosen state and action, except in the two `dims`."""

    parts: tuple[ActionPart, ...]  # none, where the data leaves them unclear and nothing needs them
    matching_state: tuple[int, ...]  # for each number of the action, the state's number that goes to it, or NO_STATE
    action_dims: tuple[int, ...]  # the places in the dataset's own action
    state_dims: tuple[int, ...]
    dataset_state_width: int
    action_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()
    fps: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "parts", as_parts(self.parts))

    @property
    def action_space(self) -> ActionSpace | None:
        """Absolute if any part is, as when an arm of targets rides on a base of velocities."""
        if not self.parts:
            return None
        has_pose = any(part.kind == "target" or part.is_rotation for part in self.parts)
        return "absolute" if has_pose or all(part.kind != "delta" for part in self.parts) else "delta"

    @property
    def gripper_columns(self) -> tuple[int, ...]:
        return tuple(sorted(column for part in self.parts if part.is_gripper for column in part.columns))

    @functools.cached_property
    def relative_columns(self) -> tuple[int, ...]:
        """The targets that the state follows. Grippers and rotations are never relative."""
        targets = sorted(column for part in self.parts if part.kind == "target" for column in part.columns)
        return tuple(column for column in targets if self.matching_state[column] != NO_STATE)

    def origins(self, states: np.ndarray) -> np.ndarray:
        """What relative actions are measured from, as (..., action width): the state for targets, and 0 elsewhere."""
        origins = np.zeros((*states.shape[:-1], len(self.matching_state)), np.float32)
        origins[..., self.relative_columns] = states[
            ..., [self.matching_state[place] for place in self.relative_columns]
        ]
        return origins

    def describe(self) -> str:
        return ", ".join(f"{part.name} {spell_places(part.columns)} ({_in_words(part)})" for part in self.parts)


def _in_words(part: ActionPart) -> str:
    axes, unit = f" {part.axes}" if part.kind == "euler" else "", ", degrees" if part.degrees else ""
    return _IN_WORDS.get(part.kind, part.kind) + axes + unit
