"""The one check of whether a second source is of the same robot, and how its numbers become the first one's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.robot.description import NO_STATE, Robot
from robostage.core.robot.names import places_by_name
from robostage.core.robot.parts import ActionPart

type Ranges = tuple[np.ndarray, np.ndarray]

# Each unit's quantity, and its size in radians or in metres.
_UNITS = {
    "radians": ("angle", 1),
    "degrees": ("angle", math.pi / 180),
    "metres": ("length", 1),
    "millimetres": ("length", 1e-3),
}
_OTHER_UNIT = 8.0  # the least factor between usual units is the 11 from degrees to a servo's counts
_STILL_SHARE = 0.1  # a number that hardly moved is judged against this share of the widest range
_SAME_END = 0.25  # of a gripper's range
_RATE_TOLERANCE = 0.02
_CONVERT = (
    "If it is the same robot, give each dataset a robot.toml that has the `unit` of its parts and the `open` and "
    "`closed` of its grippers, and they are converted."
)


class OtherRobot(SettingsError):
    """The two differ in their joints or in the kind of their actions, and not merely in how they write them."""


@dataclass(frozen=True, eq=False)
class Conversion:
    """Takes the numbers at `places`, and then scales and shifts them."""

    places: Sequence[int]
    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def by_name(cls, wanted: Sequence[str], offered: Sequence[str], widths: tuple[int, int], what: str) -> Self:
        if widths[0] != widths[1]:
            raise OtherRobot(f"{what} has {widths[1]} numbers, and not {widths[0]}.")
        try:
            places = places_by_name(wanted, offered, what)
        except SettingsError as error:
            raise OtherRobot(error.problem) from None
        return cls(places or range(widths[0]), np.ones(widths[0]), np.zeros(widths[0]))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values[..., self.places] * self.scale + self.shift).astype(values.dtype)

    @property
    def reorders(self) -> bool:
        return list(self.places) != sorted(self.places)

    @property
    def rescales(self) -> bool:
        return bool((self.scale != 1).any() or self.shift.any())

    def of_ranges(self, ranges: Ranges) -> Ranges:
        low, high = np.sort(self(np.stack(ranges)), axis=0)
        return low, high


@dataclass(frozen=True)
class Match:
    """`pace` is the second source's steps in one step of the first."""

    state: Conversion
    action: Conversion
    pace: float

    def describe(self) -> str:
        """What is changed, or nothing."""
        changes = {
            "joints put in order by name": self.state.reorders or self.action.reorders,
            "units converted": self.state.rescales or self.action.rescales,
            f"resampled from {self.pace:.3g} times the rate": self.pace != 1,
        }
        return ", ".join(change for change, applies in changes.items() if applies)


def pace_between(own: float | None, other: float | None) -> float:
    """The steps at the `other` rate in one at our `own`. It is 1 if they are about the same, or one is unknown."""
    return other / own if own and other and abs(other / own - 1) > _RATE_TOLERANCE else 1.0


def match_robots(own: Robot, other: Robot, own_name: object, other_name: object) -> Match:
    """How `other` becomes `own`. This raises `OtherRobot`, or a `SettingsError` for units that nothing converts."""
    try:
        widths = [(len(own.state_dims), len(other.state_dims)), (len(own.action_dims), len(other.action_dims))]
        state = Conversion.by_name(own.state_names, other.state_names, widths[0], "Its state")
        action = Conversion.by_name(own.action_names, other.action_names, widths[1], "Its action")
        theirs = {column: part for part in other.parts for column in part.columns}
        for part in own.parts if theirs else ():
            for column in part.columns:
                _convert(own, column, part, theirs[action.places[column]], state, action)
    except OtherRobot as error:
        remedy = (
            "Use data of one robot, or choose the same parts of each with --data.state-dims and --data.action-dims."
        )
        raise OtherRobot(f"{other_name} is not of the same robot as {own_name}. {error.problem}", remedy) from None
    if own.state_low and other.state_low and (difference := _unit_difference(own, other, state, action)):
        raise SettingsError(f"{other_name} does not write its numbers as {own_name} does: {difference}.", _CONVERT)
    return Match(state, action, pace_between(own.fps, other.fps))


def _convert(
    robot: Robot, column: int, own: ActionPart, other: ActionPart, state: Conversion, action: Conversion
) -> None:
    """Set one column's conversion, and that of the state which follows it."""

    if (own.kind == "delta" and other.is_pose) or (own.is_pose and other.kind == "delta"):
        raise OtherRobot(f"At {robot.name_of(column)}, one has a target and the other a delta.")
    scale, shift = 1.0, 0.0
    units = [_UNITS.get("degrees" if part.degrees else part.unit or "") for part in (own, other)]
    if own.open is not None and own.closed is not None and other.open is not None and other.closed is not None:
        scale = (own.closed - own.open) / (other.closed - other.open)
        shift = own.open - scale * other.open
    elif units[0] and units[1]:
        if units[0][0] != units[1][0]:
            raise OtherRobot(f"Its action is in {other.unit} where that is in {own.unit}, at {robot.name_of(column)}.")
        scale = units[1][1] / units[0][1]
    action.scale[column], action.shift[column] = scale, shift
    if (follower := robot.matching_state[column]) != NO_STATE:
        state.scale[follower], state.shift[follower] = scale, shift


def state_ranges(robot: Robot) -> Ranges:
    return np.array(robot.state_low), np.array(robot.state_high)


def action_ranges(robot: Robot) -> Ranges:
    return np.array([one.low for one in robot.motions]), np.array([one.high for one in robot.motions])


def _unit_difference(own: Robot, other: Robot, state: Conversion, action: Conversion) -> str | None:
    ours, theirs = action_ranges(own), action.of_ranges(action_ranges(other))
    for part in own.moving_parts:
        if difference := range_difference(ours, theirs, part.columns):
            return f"the action's {part.name} {difference}"
    if difference := range_difference(state_ranges(own), state.of_ranges(state_ranges(other))):
        return f"the state {difference}"
    for part in (part for part in own.parts if part.is_gripper):
        for column in part.columns:
            ends, other_ends = np.stack(ours)[:, column], np.stack(theirs)[:, column]
            if _has_other_ends(part, ends, other_ends):
                spelt = "from {:.3g} to {:.3g}, and not from {:.3g} to {:.3g}".format(*other_ends, *ends)
                return f"the gripper at {own.name_of(column)} runs {spelt}"
            mine, yours = own.motions[column], other.motions[action.places[column]]
            is_same_finger = mine.follows != NO_STATE and state.places[mine.follows] == yours.follows
            if is_same_finger and mine.scale * yours.scale * action.scale[column] * state.scale[mine.follows] < 0:
                return f"the gripper at {own.name_of(column)} moves the state's fingers the other way"
    return None


def _has_other_ends(gripper: ActionPart, ends: np.ndarray, other_ends: np.ndarray) -> bool:
    """A continuous gripper may open less in one task, and a hand may leave some fingers idle."""
    narrower, wider = sorted((np.ptp(ends), np.ptp(other_ends)))
    if gripper.kind == "binary_gripper":
        return narrower > 0 and np.abs(ends - other_ends).max() > _SAME_END * wider
    return len(gripper.columns) == 1 and wider > _OTHER_UNIT * narrower > 0


def range_difference(ours: Ranges, theirs: Ranges, columns: Sequence[int] | None = None) -> str | None:
    """How `theirs` differ from `ours`, if most of their numbers are far larger, far smaller or far away."""
    first, second = (
        np.stack(ranges)[:, slice(None) if columns is None else list(columns)] for ranges in (ours, theirs)
    )
    sizes, spans = np.abs([first, second]).max(axis=1), np.ptp([first, second], axis=1)
    if not (moved := (spans > 0).all(axis=0)).any():
        return None
    # One arm may idle in one of two datasets, and then it moves less but lies in the same place.
    ratios = [float(np.median(each[1, moved] / each[0, moved])) for each in (sizes, spans)]
    is_scaled = min(ratios) > _OTHER_UNIT or max(ratios) < 1 / _OTHER_UNIT
    gaps = np.maximum(first[0] - second[1], second[0] - first[1])
    if not is_scaled and np.mean(gaps > spans.max()) <= 0.5:
        return None
    return f"runs from {second.min():.4g} to {second.max():.4g}, and not {first.min():.4g} to {first.max():.4g}"


def require_near(robot: Robot, state: np.ndarray, *, is_under_way: bool = False) -> None:
    """Refuse a state that lies far outside the demonstrations: one number by twice its range, or most by a tenth.

    The second is a sign of other units or another calibration, so it does not stop an arm that `is_under_way`.
    """
    low, high = state_ranges(robot)
    if not len(low) or not (widest := (high - low).max()):
        return
    outside = np.maximum(low - state, state - high) / np.maximum(high - low, _STILL_SHARE * widest)
    if outside.max() > 2 or (np.mean(outside > 0.1) > 0.5 and not is_under_way):
        worst = int(outside.argmax())
        raise SettingsError(
            f"The state is far outside the demonstrations: {robot.name_of(worst, in_state=True)} is "
            f"{state[worst]:.4g}, and was between {low[worst]:.4g} and {high[worst]:.4g}.",
            "Check the state's units, order and calibration, and start from a pose like those of the demonstrations.",
        )


class JointOrder:
    """Between a policy's order of joints and that of an arm which names its own."""

    def __init__(self, robot: Robot, state_names: Sequence[str] | None, action_names: Sequence[str] | None) -> None:
        """Without `action_names`, an arm is taken to list its commands as it lists their states."""
        self._robot, self._state_width = robot, len(state_names or ())
        self._state = places_by_name(robot.state_names, state_names or (), "The robot's state")
        self._action = places_by_name(robot.action_names, action_names or (), "The robot's action")
        if action_names and len(action_names) != len(robot.action_dims):
            raise SettingsError(
                f"The robot takes {len(action_names)} commands, and the policy gives {len(robot.action_dims)}.",
                "Drive just the joints that were trained.",
            )
        if (
            not action_names
            and self._state
            and robot.action_names
            and set(robot.action_names) <= set(robot.state_names)
        ):
            places = [self._state[robot.state_names.index(name)] for name in robot.action_names]
            self._action = np.argsort(np.argsort(places)).tolist()

    def state(self, values: np.ndarray) -> np.ndarray:
        """The arm's state as the policy reads it."""
        if self._state is None:
            return self._robot.chosen_state(values)
        if values.shape != (self._state_width,):
            raise SettingsError(f"The state has the shape {values.shape}, and {self._state_width} names.", "Name each.")
        return values[self._state]

    def from_arm(self, actions: np.ndarray) -> np.ndarray:
        return (
            actions
            if self._action is None or actions.shape[-1:] != (len(self._action),)
            else actions[..., self._action]
        )

    def to_arm(self, actions: np.ndarray) -> np.ndarray:
        return actions if self._action is None else actions[..., np.argsort(self._action)]
