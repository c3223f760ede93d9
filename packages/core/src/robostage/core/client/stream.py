"""One action for each tick of a control loop, with the next chunk fetched while the arm moves."""

import copy
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any, Self

import numpy as np

from robostage.core.client.connection import PolicyClient
from robostage.core.client.guard import ESTIMATE_NOTICE, ArmGuard
from robostage.core.client.request_values import DELAY, GUARDED, LEFT_OVER, SIMULATED
from robostage.core.errors import SettingsError
from robostage.core.progress import say

_REMEMBERED_DELAYS = 10
_TICKS_BEFORE_MOVING, _TIMED_TICKS, _RATE_TOLERANCE = 3, 10, 1.3


@dataclass
class _Chunk:
    reply: Future[dict[str, Any]]
    observed_at: float
    speed: object
    held_steps: int | None
    """How many of its steps the server was told would pass before it arrives, if a cap depends on that."""
    position: int = 0
    """The actions that have run since its observation, and so the place of the next one."""

    @property
    def left_over(self) -> np.ndarray:
        return self.reply.result()["actions"][self.position :]


class ActionStream:
    """Call `step` on every tick with the newest observation. It never waits for the server.

    `rate` is the loop's, in Hz, and by default the dataset's. A new chunk is asked for once `replan_steps` of the last
    have run, by default a third of them, or as soon as the speed changes. An action that would run over `max_lag`
    seconds after the moment that it was planned for is stale, and is dropped.

    Each action is checked and limited from the state in its request. Another rate than the dataset's needs `resample`.
    `limits=False` turns all of that off, for a simulator.
    """

    def __init__(
        self,
        url: str = "ws://127.0.0.1:8000",
        *,
        rate: float | None = None,
        replan_steps: int | None = None,
        max_lag: float = 1,
        timeout: float = 5,
        resample: bool = False,
        limits: bool = True,
    ) -> None:
        self._client = PolicyClient(url, timeout=timeout)
        self.metadata = self._client.metadata
        self.rate: float = rate or self.metadata.get("rate") or 0
        horizon = self.metadata["action_horizon"]
        self._replan_steps = max(horizon // 3, 1) if replan_steps is None else replan_steps
        if self.rate <= 0 or not 0 < self._replan_steps <= horizon:
            self._client.close()
            raise SettingsError(
                f"The rate is {self.rate or 'unknown'} and replan_steps is {self._replan_steps}.",
                f"Give the loop's rate in Hz, and from 1 to {horizon} steps.",
            )
        try:
            self._guard = ArmGuard(self.metadata, self.rate, resample=resample) if limits else None
        except SettingsError:
            self._client.close()
            raise
        if self._guard and self._guard.robot.is_estimate:
            say(ESTIMATE_NOTICE)
        self._policy_rate = self.rate * (self._guard.pace if self._guard else 1)
        self._max_lag = max_lag
        self._fetcher = ThreadPoolExecutor(1, thread_name_prefix="chunks")
        self._delays = deque([horizon // 3], _REMEMBERED_DELAYS)
        self.missed_steps = 0
        """The ticks that got no action, leaving out those before an episode's first."""
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._fetcher.shutdown(cancel_futures=True)
        self._client.close()

    def reset(self) -> None:
        """Forget every planned action, as between two episodes."""
        self._running: _Chunk | None = None
        self._coming: _Chunk | None = None
        self._last_action: np.ndarray | None = None
        self._moving = False
        self._ticks: deque[float] = deque(maxlen=_TIMED_TICKS + 1)
        if self._guard:
            self._guard.reset()

    def step(self, request: Mapping[str, Any]) -> np.ndarray | None:
        """This tick's action, or None if there is no fresh one: then hold still.

        A server that is gone, refuses the request or stays silent past the timeout raises `ServerError`. A state,
        a speed or a loop's rate that the policy cannot be trusted with raises `SettingsError`.
        """
        if self._guard is None:
            return self._next_action({**request, SIMULATED: True}, self._last_action)
        may_move, request = self._keeps_its_rate(), {**request, GUARDED: True}
        return self._guard.command(request, lambda start: self._next_action(request, start, may_move=may_move))

    def _keeps_its_rate(self) -> bool:
        """Whether the arm may move. Before it has, the loop must show over a few ticks that it runs at `rate`."""
        self._ticks.append(monotonic())
        has_moved, periods = self._last_action is not None, np.diff(self._ticks)
        if len(periods) < _TICKS_BEFORE_MOVING:
            return has_moved
        ratio = 1 / (self.rate * max(float(np.median(periods)), 1e-9))
        # A loop that slows down later is caught by `max_lag`.
        is_right = ratio < _RATE_TOLERANCE and (has_moved or ratio > 1 / _RATE_TOLERANCE)
        if not is_right and len(periods) == _TIMED_TICKS:
            self.reset()
            raise SettingsError(
                f"The loop calls `step` {ratio * self.rate:.3g} times a second, and its rate should be {self.rate:g}.",
                "Keep to `stream.rate`, or give the loop's own as `rate`, with resample=True.",
            )
        return is_right or has_moved

    def _next_action(
        self, request: Mapping[str, Any], start: np.ndarray | None, *, may_move: bool = True
    ) -> np.ndarray | None:
        if self._coming is not None and self._coming.reply.done():
            self._receive(self._coming)
        if self._running is not None and (not len(self._running.left_over) or self._lag(self._running) > self._max_lag):
            self._running = None
        running = self._running
        speed = np.asarray([request.get(key) for key in ("speed", "speed_label", "max_speed")], object).tolist()
        if self._coming is None and (not running or self._is_due(running) or running.speed != speed):
            self._coming = self._ask(request, speed, start)

        if running is None or not may_move:
            if self._moving:
                say(f"Warning: no fresh action is left, as {self._client.url} or this loop is late. Holding still.")
            self._moving = False
            self.missed_steps += self._last_action is not None
            return None
        self._moving, self._last_action = True, running.left_over[0]
        for chunk in filter(None, (running, self._coming)):
            chunk.position += 1
        return self._last_action.copy()

    def _is_due(self, chunk: _Chunk) -> bool:
        """A chunk that was resampled is shorter, and is replaced after the same share of it."""
        steps = chunk.position + len(chunk.left_over)
        return chunk.position * self.metadata["action_horizon"] >= self._replan_steps * steps

    def _ask(self, request: Mapping[str, Any], speed: object, start: np.ndarray | None) -> _Chunk:
        message = copy.deepcopy(dict(request))  # a camera may write its next frame into the same memory
        message["last_action"], delay = start, 0
        if self._running is not None:
            delay = max(self._delays) + 1
            message |= {LEFT_OVER: self._running.left_over, DELAY: delay}
        capped = request.get("max_step") is not None or self.metadata.get("max_step") is not None
        return _Chunk(self._fetcher.submit(self._client.infer, message), monotonic(), speed, delay if capped else None)

    def _receive(self, chunk: _Chunk) -> None:
        self._coming = None
        if error := chunk.reply.exception():
            self.reset()
            raise error
        if chunk.position:
            self._delays.append(chunk.position)
        if (lag := self._lag(chunk)) > self._max_lag:
            say(f"Warning: a chunk from {self._client.url} came {lag:.2g} s late, and is dropped as stale.")
        # Past the held steps the arm and the chunk have parted, and joining the chunk there could break the cap.
        elif chunk.held_steps is None or chunk.position <= chunk.held_steps:
            self._running = chunk

    def _lag(self, chunk: _Chunk) -> float:
        return monotonic() - chunk.observed_at - chunk.position / self._policy_rate
