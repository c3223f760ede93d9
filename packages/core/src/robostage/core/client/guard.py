"""Everything that stands between a queue of actions and an arm."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import numpy as np

from robostage.core.client.request_values import joint_order, request_max_step, request_speed, request_state
from robostage.core.client.resampling import Resampler
from robostage.core.errors import SettingsError
from robostage.core.robot.description import Robot
from robostage.core.robot.limits import StepLimiter
from robostage.core.robot.matching import pace_between, require_near
from robostage.core.robot.speeds import SpeedCheck, top_speed

ESTIMATE_NOTICE = (
    "This policy does not record its demonstrations' steps, so the limit on each step is a cautious guess, and may "
    "slow the arm. Give a max_step, or export one of our runs again with --repo-id and its demonstrations."
)
_USUAL_RATE = 30
_TICKS_OF_A_PAUSE = 3  # beyond the robot's lag


def served_robot(metadata: Mapping[str, Any]) -> Robot:
    if not metadata.get("robot"):
        raise SettingsError(
            "The server does not describe its robot, so no step could be limited.",
            "Serve the checkpoint with this release of robostage.",
        )
    return Robot.from_dict(metadata["robot"])


class ArmGuard:
    """Checks the speed, the rate and the measured state, and limits each command. Actions are in the arm's own order.

    `rate` is the loop's, in Hz. It must be the policy's, unless `resample` is set.
    """

    def __init__(self, metadata: Mapping[str, Any], rate: float | None = None, *, resample: bool = False) -> None:
        self.robot = robot = served_robot(metadata)
        self._state_column, self._max_step = metadata["state_column"], metadata.get("max_step")
        self.pace = 1 / pace_between(robot.fps, rate)
        if self.pace != 1 and not (resample and robot.parts):
            raise SettingsError(
                f"The policy was trained at {robot.fps:g} Hz and the loop runs at {rate:g}, so the arm would move "
                f"{1 / self.pace:.2g} times as fast as it is told.",
                f"Run the loop at {robot.fps:g} Hz (in lerobot, --fps={robot.fps:g})"
                + (
                    ", or resample its actions (resample=True; in lerobot, --policy.resample=true)."
                    if robot.parts
                    else "."
                ),
            )
        self._pause_seconds = ((robot.lag or 1) + _TICKS_OF_A_PAUSE) / min(
            each for each in (robot.fps, rate, _USUAL_RATE) if each
        )
        self._check_speed = SpeedCheck(metadata)
        self._limiter, self._resampler = StepLimiter(robot), Resampler(robot, self.pace)
        self.reset()

    def reset(self) -> None:
        """Start again from the measured state."""
        self._limiter.reset()
        self._resampler.reset()
        self._commanded_at = -np.inf

    def command(
        self, request: Mapping[str, Any], next_action: Callable[[np.ndarray | None], np.ndarray | None]
    ) -> np.ndarray | None:
        """This tick's command, or None if the queue has no action.

        `next_action` takes the next one from the queue. It is told where the step starts, if that is known.
        """
        after_pause, order = monotonic() - self._commanded_at > self._pause_seconds, joint_order(self.robot, request)
        state, limits = self._check(request)
        start = self._limiter.start_of_step(state, limits, after_pause=after_pause)
        if self._limiter.last is not None:
            start = np.where(np.isnan(start), self._limiter.last, start)

        def take() -> np.ndarray | None:
            action = next_action(None if np.isnan(start).any() else order.to_arm(start))
            return None if action is None else order.from_arm(action)

        if (action := self._resampler(take)) is None:
            return None
        self._commanded_at = monotonic()
        return order.to_arm(self._limiter(action, state, limits, after_pause=after_pause))

    def limited_chunk(self, request: Mapping[str, Any], chunk: np.ndarray, running: np.ndarray | None) -> np.ndarray:
        """For a queue that no guard follows: `chunk` within the limits, from the `running` action or the state."""
        order, limiter = joint_order(self.robot, request), StepLimiter(self.robot)
        state, limits = self._check(request)
        limiter.last = None if running is None else order.from_arm(running)
        steps = [limiter(action, None if step else state, limits) for step, action in enumerate(order.from_arm(chunk))]
        return order.to_arm(np.stack(steps))

    def _check(self, request: Mapping[str, Any]) -> tuple[np.ndarray | None, np.ndarray]:
        """The measured state in the policy's order, and this tick's limits."""
        speed = top_speed(self._check_speed(request_speed(request), drives_an_arm=True))
        if (state := request_state(request, self.robot, self._state_column)) is not None:
            require_near(self.robot, state, is_under_way=self._limiter.last is not None)
        if self._limiter.last is None and request.get("last_action") is not None:
            self._limiter.last = joint_order(self.robot, request).from_arm(
                np.asarray(request["last_action"], np.float32)
            )
        caps = [cap for cap in (self._max_step, request_max_step(request)) if cap is not None]
        return state, self._limiter.limits(speed, min(caps, default=None), self.pace)
