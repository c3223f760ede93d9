"""The one loop that rolls a policy out. It runs in a worker process, and asks the parent's policy for each chunk."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from robostage.core.client.request_values import DELAY, LEFT_OVER, SIMULATED
from robostage.core.errors import SettingsError
from robostage.core.retime.chunks import ChunkResampler
from robostage.core.robot.speeds import Speed, stored_speed, top_speed
from robostage.train.evaluation.environments.base import Environment, StepResult, Task, TaskOptions
from robostage.train.evaluation.workers import Infer


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One episode. A subclass says what is kept of it."""

    task: Task
    start: int
    speed: Speed
    seed: int
    max_steps: int
    replan_steps: int
    delay_steps: int = 0
    rtc: bool = True
    resampler: ChunkResampler | None = None

    @classmethod
    def planned(cls, task: Task, options: TaskOptions, speed: Speed, **own: Any) -> Self:
        """The step cap is stretched for a speed below 1x."""
        max_steps = math.ceil(round((options.step_cap or task.max_steps) / min(top_speed(speed), 1), 6))
        shared = {name: getattr(options, name) for name in ("seed", "replan_steps", "delay_steps", "rtc")}
        return cls(task=task, speed=speed, max_steps=max_steps, **shared, **own)

    def play(
        self,
        env: Environment,
        infer: Infer,
        seeds: np.random.Generator,
        before_step: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Iterator[StepResult]:
        """Step `env`, which has been reset, until it ends or the cap is reached. `before_step` may change an action."""
        chunk, place, last = np.empty((0, 0)), 0, None
        for _ in range(self.max_steps):
            # A chunk that was resampled may run out sooner.
            if place == self.replan_steps or place >= len(chunk) - self.delay_steps:
                request = env.observe() | {
                    "prompt": env.prompt,
                    "speed": stored_speed(self.speed),
                    SIMULATED: True,
                    "seed": int(seeds.integers(2**31)),
                }
                chunk, place = self._next_chunk(infer, request, chunk[place:], last), 0
            last, place = chunk[place], place + 1
            yield (result := env.step(before_step(last) if before_step else last))
            if result.ended:
                return

    def _next_chunk(
        self, infer: Infer, request: dict[str, Any], left_over: np.ndarray, last: np.ndarray | None
    ) -> np.ndarray:
        # The arm stands until its first chunk. After that, the old chunk runs on while a new one is computed.
        meanwhile = left_over[: self.delay_steps]
        if len(meanwhile) and self.rtc:
            request |= {LEFT_OVER: left_over, DELAY: len(meanwhile)}
        chunk = infer(self.resampler.at_1x(request, self.speed) if self.resampler else request)
        check_horizon(len(chunk), self.replan_steps, self.delay_steps)
        if self.resampler:
            chunk = self.resampler(chunk, self.speed, last)
        return np.concatenate([meanwhile, chunk[len(meanwhile) :]]) if len(meanwhile) else chunk


def check_horizon(horizon: int | None, replan_steps: int, delay_steps: int) -> None:
    if horizon is not None and replan_steps > horizon:
        raise SettingsError(
            f"--replan-steps is {replan_steps}, and the policy plans {horizon} steps at a time.",
            f"Choose {horizon} or fewer.",
        )
    if horizon is not None and replan_steps + delay_steps > horizon:
        raise SettingsError(
            f"A chunk of {horizon} steps would run out before the next one came.",
            f"Choose --replan-steps and --delay-steps that add up to {horizon} or fewer.",
        )
