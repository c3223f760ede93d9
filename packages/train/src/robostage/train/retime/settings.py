"""What retiming needs to know about the actions and the robot."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from robostage.core.errors import SettingsError, choices_hint

type Scheme = Literal["anchored", "blocks"]
type ActionSpace = Literal["delta", "absolute"]

SLOWEST, FASTEST = 0.05, 20.0
STOCK_ACTION_LIMIT = 1.0
RECOMMENDED_DWELL = 8  # the whole travel of the Panda's fingers, which a thin object needs
RECOMMENDED_CATCH_UP = 0.15  # enough to win that back at 2x; more only makes faster speeds fail


def check_speed(speed: float) -> float:
    """`speed` as a float, or a `SettingsError` if no demonstration can be retimed to it."""
    if not SLOWEST <= speed <= FASTEST:
        raise SettingsError(
            f"A speed of {speed} is not possible.",
            f"A speed is a positive multiple of the demonstrations' own, from {SLOWEST:g} to {FASTEST:g}.",
        )
    return float(speed)


@dataclass(frozen=True)
class RetimeSettings:
    """How to retime. The defaults suit deltas with the gripper last, and know of no physical limit.

    Attributes:
        scheme: `anchored`, or the published `blocks`, which has no limit, dwell or catch-up and ignores all three.
        action_space: whether the motion columns are changes of pose (`delta`) or targets (`absolute`).
        gripper_columns: columns that are copied and never blended. Negative numbers count from the end.
        action_limit: the most that one step may move in any column. Retiming slows down locally to respect it.
        gripper_dwell: source steps after each gripper switch that go no faster than 1x.
        catch_up: how much faster than commanded free motion may go to win back the dwell: 0.25 allows 25%.
        switch_threshold: a gripper column that changes by more than this in one step has switched.
    """

    scheme: Scheme = "anchored"
    action_space: ActionSpace = "delta"
    gripper_columns: tuple[int, ...] = (-1,)
    action_limit: float | None = None
    gripper_dwell: int = 0
    catch_up: float = 0.0
    switch_threshold: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "gripper_columns", tuple(self.gripper_columns))  # JSON gives a list
        for name, value, kind in (("scheme", self.scheme, Scheme), ("action space", self.action_space, ActionSpace)):
            if value not in (known := get_args(kind.__value__)):
                raise SettingsError(f"Retiming has no {name} {value!r}.", choices_hint(str(value), known))
        if self.action_limit is not None and not 0 < self.action_limit < math.inf:
            raise SettingsError(f"The action limit is {self.action_limit}.", "Give a positive number, or no limit.")
        if not (isinstance(self.gripper_dwell, int) and self.gripper_dwell >= 0):
            raise SettingsError(f"The gripper dwell is {self.gripper_dwell}.", "Give a whole number of steps, or 0.")
        for name, amount in (("catch-up", self.catch_up), ("switch threshold", self.switch_threshold)):
            if not 0 <= amount < math.inf:
                raise SettingsError(f"The {name} is {amount}.", "Give a finite number of 0 or more.")

    @classmethod
    def for_controller(cls, controller: str, **changes: Any) -> Self:
        """The settings that replay best on robosuite's `stock` or `widened` controller, with any field changed."""
        limits = {"stock": STOCK_ACTION_LIMIT, "widened": None}
        if controller not in limits:
            raise SettingsError(f"There is no controller {controller!r}.", choices_hint(controller, limits))
        recommended: dict[str, Any] = {
            "action_limit": limits[controller],
            "gripper_dwell": RECOMMENDED_DWELL,
            "catch_up": RECOMMENDED_CATCH_UP,
        }
        return cls(**(recommended | changes))

    def describe(self) -> str:
        """The scheme and the limits in force, in a few words."""
        if self.scheme == "blocks":
            return "blocks (no limit, no dwell)"
        limit = "no limit" if self.action_limit is None else f"limit {self.action_limit:g}"
        dwell = f"dwell {self.gripper_dwell}" if self.gripper_dwell else "no dwell"
        catch_up = f", catch-up {self.catch_up:g}" if self.gripper_dwell and self.catch_up else ""
        return f"anchored ({limit}, {dwell}{catch_up})"
