"""One action for each tick of a control loop, with the next chunk fetched while the arm moves."""

import copy
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any, Self

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.train.policy.realtime import DELAY, LEFT_OVER
from robostage.train.serving.client import PolicyClient

_REMEMBERED_DELAYS = 10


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
    """

    def __init__(
        self,
        url: str = "ws://127.0.0.1:8000",
        *,
        rate: float | None = None,
        replan_steps: int | None = None,
        max_lag: float = 1,
        timeout: float = 5,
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

    def step(self, request: Mapping[str, Any]) -> np.ndarray | None:
        """This tick's action, or None if there is no fresh one: then hold still.

        A server that is gone, refuses the request or stays silent past the timeout raises `ServerError`.
        """
        if self._coming is not None and self._coming.reply.done():
            self._receive(self._coming)
        if self._running is not None and (not len(self._running.left_over) or self._lag(self._running) > self._max_lag):
            self._running = None
        running, speed = self._running, np.asarray([request.get("speed"), request.get("speed_label")], object).tolist()
        if self._coming is None and (not running or running.position >= self._replan_steps or running.speed != speed):
            self._coming = self._ask(request, speed)

        if running is None:
            if self._moving:
                say(f"Warning: no fresh action is left, as {self._client.url} or this loop is late. Holding still.")
            self._moving = False
            self.missed_steps += self._last_action is not None
            return None
        self._moving, self._last_action = True, running.left_over[0]
        for chunk in filter(None, (running, self._coming)):
            chunk.position += 1
        return self._last_action.copy()

    def _ask(self, request: Mapping[str, Any], speed: object) -> _Chunk:
        message = copy.deepcopy(dict(request))  # a camera may write its next frame into the same memory
        message["last_action"], delay = self._last_action, 0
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
        return monotonic() - chunk.observed_at - chunk.position / self.rate
