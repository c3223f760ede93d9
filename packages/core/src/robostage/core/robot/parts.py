"""The parts that an action is made of."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from robostage.core.settings import Settings, setting

type ActionSpace = Literal["delta", "absolute"]
type PartKind = Literal[
    "delta", "target", "angle", "axis_angle", "euler", "quaternion", "rotation_6d", "gripper", "binary_gripper", "flag"
]

type Unit = Literal["radians", "degrees", "metres", "millimetres", "per_second"]

ROTATION_WIDTHS = {"axis_angle": 3, "euler": 3, "quaternion": 4, "rotation_6d": 6}


@dataclass(frozen=True)
class ActionPart(Settings):
    """Some columns of an action that mean one thing, such as an arm's joint targets or a hand's fingers."""

    name: str
    kind: PartKind
    columns: tuple[int, ...] = setting(at_least=0)
    degrees: bool = False
    axes: str = "xyz"  # of Euler angles, as scipy spells them: lower case for fixed axes, upper case for moving ones
    # A gripper's range in each column, over the whole dataset. Without it, each episode's own is used.
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    unit: Unit | None = None
    turn: float | None = setting(None, above=0)  # of an angle that is neither in degrees nor in radians
    open: float | None = None  # a gripper's command for each of its ends
    closed: float | None = None
    # What retiming may ask of it: the length of one step, and of the change from one step to the next.
    max_velocity: float | None = setting(None, above=0)
    max_acceleration: float | None = setting(None, above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        width = ROTATION_WIDTHS.get(self.kind, len(self.columns) or 1)
        self.require("columns", len(set(self.columns)) == len(self.columns) == width, f"{width} for a {self.kind}")
        is_sequence = re.fullmatch(r"(?!.*(.)\1)([xyz]{3}|[XYZ]{3})", self.axes) is not None
        self.require("axes", is_sequence, "three axes, such as xyz or ZYX")
        self.require("degrees", not self.degrees or self.kind in ("angle", "axis_angle", "euler"), "only for angles")
        self.require("high", len(self.low) == len(self.high) in (0, width), "like low, one number for each column")
        self.require("turn", self.turn is None or (self.kind == "angle" and not self.degrees), "only for a plain angle")
        has_ends = self.is_gripper and None not in (self.open, self.closed) and self.open != self.closed
        self.require("closed", has_ends or self.open is self.closed is None, "given with another `open`, for a gripper")
        for name in ("max_velocity", "max_acceleration"):
            can_move = self.is_pose or self.kind == "delta"
            self.require(name, can_move or getattr(self, name) is None, "left out for a gripper or a flag")

    @property
    def has_limits(self) -> bool:
        return self.max_velocity is not None or self.max_acceleration is not None

    @property
    def is_pose(self) -> bool:
        return self.kind == "target" or self.is_rotation

    @property
    def is_rotation(self) -> bool:
        return self.kind == "angle" or self.kind in ROTATION_WIDTHS

    @property
    def is_gripper(self) -> bool:
        return self.kind in ("gripper", "binary_gripper")


def as_parts(parts: Iterable[ActionPart | Mapping[str, Any]]) -> tuple[ActionPart, ...]:
    return tuple(part if isinstance(part, ActionPart) else ActionPart.from_dict(part) for part in parts)
