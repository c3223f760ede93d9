"""What retiming needs to know about the actions and the robot."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.robot.parts import ActionPart, ActionSpace, as_parts
from robostage.core.robot.speeds import LONGEST_LAG
from robostage.core.settings import Settings, setting

type Scheme = Literal["anchored", "blocks"]

STOCK_ACTION_LIMIT = 1.0
RECOMMENDED_DWELL = 8  # steps for the Panda's fingers to close fully, as they must on a thin object
RECOMMENDED_CATCH_UP = 0.15  # makes up the dwell's lost time at 2x; in replay, more only added failures
_USUAL_THRESHOLD = 0.5


@dataclass(frozen=True)
class ProfileSettings(Settings):
    """How the automatic speed is worked out."""

    flag_prefix = "data.auto."
    profile: str | None = setting(
        None, "What `robostage train profile --search` found.", shown_default="from the data and its labels"
    )
    velocity_limit: float = setting(
        2.0,
        "The most that a part may move in a step, as a multiple of the demonstrations' most.",
        at_least=1,
        shown_default="2",
    )
    acceleration_limit: float = setting(
        4.0, "The same for the change from one step to the next.", at_least=1, shown_default="4"
    )


@dataclass(frozen=True)
class RetimeSettings(Settings):
    """How to retime. The defaults suit deltas with the gripper last, and know of no physical limit."""

    scheme: Scheme = "anchored"  # `blocks` ignores the limit, the dwell and the catch-up
    action_space: ActionSpace = "delta"  # whether the motion columns are changes of pose or targets
    gripper_columns: tuple[int, ...] = (-1,)  # negative numbers count from the end
    action_limit: float | None = setting(None, "The most a step may move; retiming slows to obey it.", above=0)
    gripper_dwell: int = setting(0, "Source steps after a gripper switch that go no faster than 1x.", at_least=0)
    catch_up: float = setting(0.0, "How much other motion may speed up to offset the dwell: 0.25 is 25%.", at_least=0)
    switch_threshold: float = setting(_USUAL_THRESHOLD, at_least=0)  # see `raw_threshold`
    parts: tuple[ActionPart, ...] | None = None  # every column's meaning, in place of the space and the grippers
    tracking_lag: float = setting(1.0, at_least=0, at_most=LONGEST_LAG)  # steps until the robot is at a target

    def __post_init__(self) -> None:
        super().__post_init__()
        allows_lag = self.scheme == "anchored" and self.action_limit is None
        self.require("tracking_lag", allows_lag or self.tracking_lag <= 1, "0 or 1 with an action limit or with blocks")
        self.require("tracking_lag", not 0 < self.tracking_lag < 1, "0, or else 1 or more")
        if self.parts is not None:
            object.__setattr__(self, "parts", as_parts(self.parts))

    @property
    def raw_threshold(self) -> float | None:
        """A `switch_threshold` that was chosen, in the gripper's own unit. The numbers are then not examined.

        Grippers are copied, any larger change of one in a step is a switch, and rotations count as plain targets.
        """
        return self.switch_threshold if self.switch_threshold != _USUAL_THRESHOLD else None

    @classmethod
    def for_controller(cls, controller: str, **changes: Any) -> Self:
        """The settings that replay best on robosuite's `stock` or `widened` controller, with any field changed."""
        limits = {"stock": STOCK_ACTION_LIMIT, "widened": None}
        if controller not in limits:
            raise SettingsError(f"There is no controller {controller!r}.", choices_hint(controller, limits))
        limit = None if changes.get("action_space") == "absolute" else limits[controller]  # it bounds deltas
        recommended = cls(action_limit=limit, gripper_dwell=RECOMMENDED_DWELL, catch_up=RECOMMENDED_CATCH_UP)
        return recommended.updated(changes)

    def describe(self) -> str:
        """The scheme and the limits in force, in a few words."""
        if self.scheme == "blocks":
            return "blocks (no limit, no dwell)"
        limit = "no limit" if self.action_limit is None else f"limit {self.action_limit:g}"
        dwell = f"dwell {self.gripper_dwell}" if self.gripper_dwell else "no dwell"
        catch_up = f", catch-up {self.catch_up:g}" if self.gripper_dwell and self.catch_up else ""
        lag = f", tracking lag {self.tracking_lag:g}" if self.tracking_lag != 1 else ""
        return f"anchored ({limit}, {dwell}{catch_up}{lag})"
