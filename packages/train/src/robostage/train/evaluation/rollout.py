"""One closed-loop episode. This runs in the simulator's process, and asks for each chunk of actions."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from robostage.core.video import write_video
from robostage.train.evaluation.pool import Ask
from robostage.train.evaluation.scores import Outcome
from robostage.train.evaluation.simulator import CONTROL_HZ, Scene, Simulator, sim_package

if TYPE_CHECKING:
    from robostage.sim import Env

type StateKind = Literal["state", "joints", "objects", "state_with_objects", "query_points"]

_STEPS_A_VIDEO_FRAME = 2
_VIDEO_SIZE = 192
VIDEO_FPS = CONTROL_HZ / _STEPS_A_VIDEO_FRAME
_STATES: dict[str, Callable[["Env"], np.ndarray]] = {
    "state": lambda env: env.state(),
    "joints": lambda env: env.joint_state(),
    "objects": lambda env: env.object_poses(),
    "state_with_objects": lambda env: np.concatenate([env.state(), env.object_poses()]),
}


@dataclass(frozen=True)
class Senses:
    """What the policy looks at: the camera behind each image key of a request, and the kind of its state."""

    cameras: tuple[tuple[str, str], ...]
    state: StateKind | None

    def request(self, env: "Env", image_size: int) -> dict[str, Any]:
        request: dict[str, Any] = {key: env.render(camera, image_size) for key, camera in self.cameras}
        if self.state == "query_points":
            from robostage.train.tracks import query_points, scene_calibration

            request["observation/query_state"] = query_points(env.state(), scene_calibration(env.scene)).ravel()
        elif self.state is not None:
            request["observation/state"] = _STATES[self.state](env)
        return request | {"prompt": env.task.text}


@dataclass(frozen=True)
class Preflight:
    """Builds a scene and names the renderer, so that a lack of either shows before a large model is loaded."""

    scene: Scene

    def run(self, simulator: Simulator, ask: Ask) -> str:
        renderer = sim_package().check_renderer()
        simulator.env(self.scene)
        return renderer


@dataclass(frozen=True)
class Rollout:
    scene: Scene
    start: int
    speed: float
    seed: int
    max_steps: int
    replan_steps: int
    senses: Senses
    image_size: int
    video: Path | None = None

    def run(self, simulator: Simulator, ask: Ask) -> Outcome:
        env = simulator.env(self.scene)
        env.reset(env.start(self.start, self.seed))
        # The noise is the same at every speed, which sharpens comparisons between speeds.
        seeds = np.random.default_rng([self.seed, zlib.crc32(self.scene.task.encode()), self.start])
        frames = [env.render("agent", _VIDEO_SIZE)] if self.video else []
        steps, clipped_steps, success = 0, 0, False
        while not success and steps < self.max_steps:
            request = self.senses.request(env, self.image_size) | {"speed": self.speed}
            chunk = ask((request, int(seeds.integers(2**31))))
            for action in chunk[: min(self.replan_steps, self.max_steps - steps)]:
                clipped_steps += bool(np.abs(action[:-1]).max() > env.action_limit)
                success = bool(env.step(action))
                steps += 1
                if self.video and (success or steps % _STEPS_A_VIDEO_FRAME == 0):
                    frames.append(env.render("agent", _VIDEO_SIZE))
                if success:
                    break
        if self.video:
            write_video(self.video, frames, VIDEO_FPS)
        return Outcome(self.scene.task, self.start, self.speed, success, steps, clipped_steps)
