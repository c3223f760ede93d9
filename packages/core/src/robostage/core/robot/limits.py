"""The limit on each step of an arm, applied to one command at a time and from the arm's measured state."""

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.robot import rotations
from robostage.core.robot.columns import spell_places
from robostage.core.robot.description import Robot
from robostage.core.robot.matching import action_ranges
from robostage.core.robot.measuring import distances
from robostage.core.robot.parts import ActionPart

HEADROOM = 2  # times the demonstrations' largest step
_STEPS_AHEAD = 5  # an arm may lag by this many more steps than the demonstrations show
_MARGIN = 0.25  # of a target's range in the demonstrations
_ROUNDING = 1 - 1e-4  # keeps a step within its limit once it is rounded to float32


class StepLimiter:
    """Each target steps from the last command, or from the measured state if the arm is no longer following that."""

    def __init__(self, robot: Robot) -> None:
        self._robot = robot
        self._poses = [part for part in robot.moving_parts if part.is_pose]
        self._lead, self._sag = (np.array([getattr(one, name) for one in robot.motions]) for name in ("lead", "sag"))
        # An arm that arrives within a step has no reason to be away from its command after a pause.
        self._is_prompt = (robot.lag or 0) <= 1
        self._deltas, self._targets = robot.columns_of("delta"), robot.columns_of("target")
        self._fingers = sorted({*robot.relative_columns} - {*self._targets})
        self._ranges, self._limits_at_1x = action_ranges(robot), self.limits(1)
        self.reset()

    def reset(self) -> None:
        self.last: np.ndarray | None = None
        """The last command."""
        self._gap: np.ndarray = np.zeros(len(self._lead))

    def limits(self, speed: float, max_step: float | None = None, pace: float = 1) -> np.ndarray:
        """The most that each number may move in a tick that lasts `pace` of the policy's steps."""
        if max_step is not None and self._robot.is_estimate:
            return np.full(len(self._lead), max_step)
        speeds = np.full(len(self._lead), speed * pace)
        speeds[self._robot.velocity_columns] = speed
        return np.minimum(HEADROOM * self._robot.largest_steps(speeds), np.inf if max_step is None else max_step)

    def start_of_step(self, state: np.ndarray | None, limits: np.ndarray, *, after_pause: bool) -> np.ndarray:
        """Where the next step starts. It has NaN for what neither the state nor an earlier command tells."""
        held = self._held(state)
        if self.last is None:
            return held
        # An arm closes in on its command. One that is further from it than before has been moved by something else.
        usual = np.maximum(self._gap, self._sag) + 1e-3 * limits
        allowed = usual if after_pause else np.maximum(usual, self._lead) + limits
        if after_pause and self._is_prompt:
            allowed = np.minimum(allowed, 2 * _ROUNDING * limits + self._sag)  # a step can then be near both
        return np.where(self._distances(self.last, held) > allowed, held, self.last)

    def __call__(
        self, action: np.ndarray, state: np.ndarray | None, limits: np.ndarray, *, after_pause: bool = False
    ) -> np.ndarray:
        start, held = self.start_of_step(state, limits, after_pause=after_pause), self._held(state)
        self._require_known(start)
        command, deltas = action.astype(np.float64), self._deltas
        command[deltas] = command[deltas].clip(-_ROUNDING * limits[deltas], _ROUNDING * limits[deltas])
        if not self._robot.is_estimate:
            # Relative targets can drift without end. One that starts outside is left there, and goes no further.
            own, (low, high) = self._targets, self._ranges
            margin = _MARGIN * (high - low)
            command[own] = command.clip(np.fmin(low - margin, start), np.fmax(high + margin, start))[own]
            command[self._fingers] = command.clip(low, high)[self._fingers]
        # A blocked arm must not fall far behind its command, or it would snap there once it is free.
        ahead = HEADROOM * self._lead + _STEPS_AHEAD * np.maximum(limits, self._limits_at_1x)
        if after_pause and self._is_prompt:
            ahead = _ROUNDING * limits + self._sag
        for part in self._poses:
            own = list(part.columns)
            near = _towards(part, held[own], command[own], ahead[own])
            command[own] = _towards(part, start[own], near, _ROUNDING * limits[own])
        self.last = command.astype(np.float32)
        self._gap = np.nan_to_num(self._distances(self.last, held))
        return self.last.copy()

    def _held(self, state: np.ndarray | None) -> np.ndarray:
        return np.full(len(self._lead), np.nan) if state is None else self._robot.holding(state)

    def _distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        found = np.full(len(first), np.nan)
        for part in self._poses:
            own = list(part.columns)
            if part.kind in ("target", "angle") or not np.isnan(second[own]).any():
                found[own] = distances(part, first[None, own].astype(np.float64), second[None, own])[0]
        return found

    def _require_known(self, start: np.ndarray) -> None:
        motions = self._robot.motions
        targets = [column for part in self._robot.parts if part.is_pose for column in part.columns]
        if unknown := [
            column for column in targets if np.isnan(start[column]) and motions[column].high > motions[column].low
        ]:
            raise SettingsError(
                f"Nothing tells where the targets at {spell_places(unknown)} stand, so a step could be of any size.",
                "Send the robot's state. If no number of it follows them, send the commands that hold the arm still "
                "as `last_action`, or export the policy again with --repo-id and its demonstrations.",
            )


def _towards(part: ActionPart, start: np.ndarray, goal: np.ndarray, most: np.ndarray) -> np.ndarray:
    """`goal`, or the nearest to it that is within `most` of `start`. Where `start` is unknown, it is `goal`."""
    if part.kind == "target":
        return np.where(np.isnan(start), goal, goal.clip(start - most, start + most))
    if np.isnan(start).any():
        return goal
    if part.kind == "angle" and len(goal) > 1:
        one = ActionPart(part.name, "angle", (0,), part.degrees, turn=part.turn)
        return np.concatenate([_towards(one, *each[:, None]) for each in np.column_stack([start, goal, most])])
    angle = distances(part, start[None], goal[None])[0, 0]
    return goal if angle <= most[0] else rotations.between(part, start[None], goal[None], most[:1] / angle)[0]
