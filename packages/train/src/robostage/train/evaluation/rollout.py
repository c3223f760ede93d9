"""One closed-loop episode. It runs in a worker process, and calls the parent's policy for each action chunk."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robostage.core.video import write_video
from robostage.train import tracks
from robostage.train.evaluation.pool import Infer
from robostage.train.evaluation.scores import Outcome
from robostage.train.evaluation.simulator import ACTION_WIDTH, CONTROL_HZ, EnvCache, EnvSpec, sim_package
from robostage.train.realtime import DELAY, LEFT_OVER

if TYPE_CHECKING:
    from robostage.sim import Env

_STEPS_PER_FRAME = 2
_VIDEO_SIZE = 192
VIDEO_FPS = CONTROL_HZ / _STEPS_PER_FRAME
# How to read each state column of a recording from the live simulator.
STATE_READERS: dict[str, Callable[["Env"], np.ndarray]] = {
    "state": lambda env: env.state(),
    "joint_state": lambda env: env.joint_state(),
    "joint_states": lambda env: env.joint_state(),
    "object_poses": lambda env: env.object_poses(),
    "state_with_objects": lambda env: np.concatenate([env.state(), env.object_poses()]),
}


@dataclass(frozen=True)
class PolicyInputs:
    """What the policy looks at: the camera behind each image key of a request, and the kind of its state."""

    cameras: tuple[tuple[str, str], ...]
    state: str | None  # one of `STATE_READERS`, or "query_points"

    def request(self, env: "Env", image_size: int) -> dict[str, Any]:
        request: dict[str, Any] = {key: env.render(camera, image_size) for key, camera in self.cameras}
        if self.state == "query_points":
            points = tracks.query_points(env.state(), tracks.scene_calibration(env.scene))
            request["observation/query_state"] = points.ravel()
        elif self.state is not None:
            request["observation/state"] = STATE_READERS[self.state](env)
        return request | {"prompt": env.task.text}


@dataclass(frozen=True)
class SimulatorCheck:
    """Makes an environment and returns the renderer's name, so that either fails before a large model is loaded."""

    spec: EnvSpec

    def run(self, envs: EnvCache, infer: Infer) -> str:
        renderer = sim_package().check_renderer()
        envs.get(self.spec)
        return renderer


@dataclass(frozen=True)
class Rollout:
    spec: EnvSpec
    start: int
    speed: float
    seed: int
    max_steps: int
    replan_steps: int
    inputs: PolicyInputs
    image_size: int
    video: Path | None = None
    delay_steps: int = 0
    rtc: bool = True

    def run(self, envs: EnvCache, infer: Infer) -> Outcome:
        env = envs.get(self.spec)
        env.reset(env.start(self.start, self.seed))
        # The policy's sampling noise does not depend on the speed, so speeds are compared on equal terms.
        seeds = np.random.default_rng([self.seed, zlib.crc32(self.spec.task.encode()), self.start])
        frames = [env.render("agent", _VIDEO_SIZE)] if self.video else []
        steps, clipped_steps, success = 0, 0, False
        left_over = np.empty((0, ACTION_WIDTH))
        while not success and steps < self.max_steps:
            request = self.inputs.request(env, self.image_size) | {"speed": self.speed}
            # The arm stands until its first chunk. After that, the old chunk runs on while a new one is computed.
            meanwhile = left_over[: self.delay_steps]
            if len(meanwhile) and self.rtc:
                request |= {LEFT_OVER: left_over, DELAY: len(meanwhile)}
            chunk = infer((request, int(seeds.integers(2**31))))
            if len(meanwhile):
                chunk = np.concatenate([meanwhile, chunk[len(meanwhile) :]])
            left_over = chunk[self.replan_steps :]
            for action in chunk[: min(self.replan_steps, self.max_steps - steps)]:
                clipped_steps += bool(np.abs(action[:-1]).max() > env.action_limit)
                success = bool(env.step(action))
                steps += 1
                if self.video and (success or steps % _STEPS_PER_FRAME == 0):
                    frames.append(env.render("agent", _VIDEO_SIZE))
                if success:
                    break
        if self.video:
            write_video(self.video, frames, VIDEO_FPS)
        return Outcome(self.spec.task, self.start, self.speed, success, steps, clipped_steps)
