"""The one description of a robot, which retiming, statistics, evaluation, serving and the arm's limits share."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from robostage.core.robot.columns import spell_places
from robostage.core.robot.parts import ActionPart, ActionSpace, as_parts
from robostage.core.settings import Settings

NO_STATE = -1
STEP_SPANS = (1, 2, 3, 4, 8, 16)

_LEAST_FINGERS = 3  # two numbers are more likely the jaws of a gripper
_HOLDING = ("follows", "scale", "shift")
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
class Motion(Settings):
    """How one number of the action moved in the demonstrations."""

    low: float
    high: float
    largest_steps: tuple[float, ...]  # over each of `STEP_SPANS`
    # The command that holds the robot where it is, is `scale` times the state's number `follows`, plus `shift`.
    follows: int = NO_STATE
    scale: float = 1.0
    shift: float = 0.0
    lead: float = 0.0  # the furthest that a command was from that one
    sag: float = 0.0  # how much of that distance can remain once the robot has arrived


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
    cameras: tuple[str, ...] = ()
    relative_fingers: bool = False
    # The rest is measured, or where the demonstrations are gone, estimated from a checkpoint's statistics.
    lag: float | None = None  # steps until the state is at a target
    state_low: tuple[float, ...] = ()
    state_high: tuple[float, ...] = ()
    motions: tuple[Motion, ...] = ()
    is_estimate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "parts", as_parts(self.parts))
        motions = (one if isinstance(one, Motion) else Motion.from_dict(one) for one in self.motions)
        object.__setattr__(self, "motions", tuple(motions))

    def meaning(self) -> dict[str, Any]:
        """What decides the samples that training makes, for comparing two runs."""
        parts = [[part.kind, part.columns, part.degrees, part.axes, part.turn] for part in self.parts]
        relative = [(column, self.matching_state[column]) for column in self.relative_columns]
        limits = [[part.columns, part.max_velocity, part.max_acceleration] for part in self.parts if part.has_limits]
        dims = {"action_dims": self.action_dims, "state_dims": self.state_dims}
        return {"parts": parts, "relative": relative, **dims, **({"limits": limits} if limits else {})}

    @property
    def moving_parts(self) -> tuple[ActionPart, ...]:
        """Those that have limits. Where the parts are unclear, every number is limited as a target is."""
        if not self.parts:
            return (ActionPart("action", "target", tuple(range(len(self.action_dims)))),)
        return tuple(part for part in self.parts if part.is_pose or part.kind == "delta")

    def columns_of(self, *kinds: str) -> list[int]:
        return sorted(column for part in self.parts if part.kind in kinds for column in part.columns)

    @property
    def velocity_columns(self) -> list[int]:
        """The deltas that stay the same at another control rate."""
        return [column for part in self.parts if part.unit == "per_second" for column in part.columns]

    def chosen_state(self, state: np.ndarray) -> np.ndarray:
        """A state may have all the dataset's numbers, or only the chosen ones."""
        is_whole = state.shape == (self.dataset_state_width,) != (len(self.state_dims),)
        return state[list(self.state_dims)] if is_whole else state

    def holding(self, states: np.ndarray) -> np.ndarray:
        """The commands that would hold the robot at `states`, with NaN for those that the state does not tell."""
        follows, scale, shift = (np.array([getattr(one, name) for one in self.motions]) for name in _HOLDING)
        return np.where(follows == NO_STATE, np.nan, scale * states[..., follows] + shift)

    def largest_steps(self, speed: float | np.ndarray) -> np.ndarray:
        """Each number's largest step in the demonstrations, once they are retimed to `speed`."""
        shares = np.minimum(np.reshape(speed, (-1, 1)) / STEP_SPANS, 1)
        return (np.array([one.largest_steps for one in self.motions]) * shares).max(axis=1)

    def name_of(self, place: int, *, in_state: bool = False) -> str:
        names = self.state_names if in_state else self.action_names
        return names[place] if names else f"number {place}"

    @property
    def action_space(self) -> ActionSpace | None:
        """Absolute if any part is, as when an arm of targets rides on a base of velocities."""
        if not self.parts:
            return None
        has_pose = any(part.is_pose for part in self.parts)
        return "absolute" if has_pose or all(part.kind != "delta" for part in self.parts) else "delta"

    @property
    def gripper_columns(self) -> tuple[int, ...]:
        return tuple(sorted(column for part in self.parts if part.is_gripper for column in part.columns))

    @functools.cached_property
    def relative_columns(self) -> tuple[int, ...]:
        """The targets that the state follows, and perhaps a hand's fingers. Grippers and rotations never are."""
        hands = [part for part in self.parts if part.kind == "gripper" and len(part.columns) >= _LEAST_FINGERS]
        fingers = [column for hand in hands for column in hand.columns] if self.relative_fingers else []
        columns = sorted([*self.columns_of("target"), *fingers])
        return tuple(column for column in columns if self.matching_state[column] != NO_STATE)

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
    unit = f", {part.turn:g} to a turn" if part.turn else unit
    return _IN_WORDS.get(part.kind, part.kind) + axes + unit
