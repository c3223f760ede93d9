"""One recorded rollout. It runs in a worker process, and calls the parent's policy for each action chunk."""

import math
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from robostage.core.writers import EpisodeData
from robostage.train.evaluation.pool import Infer
from robostage.train.evaluation.rollout import STATE_READERS, PolicyInputs
from robostage.train.evaluation.simulator import EnvCache, EnvSpec, sim_package
from robostage.train.improve.settings import SPEED_COLUMN

if TYPE_CHECKING:
    from robostage.sim import Env

CAMERA_COLUMNS = {"agent": "observation.images.image", "wrist": "observation.images.wrist_image"}
# The correlation between one step's push and the next. A policy that misses does so by centimetres, the same way each
# time, and only a push that lasts for the whole approach moves the hand so far.
_NOISE_MEMORY = 0.99
_TRANSLATION = slice(0, 3)
# A policy misjudges where things lie on the table more than how high the table is. A full push in height spoils most
# grasps, by closing the hand above the object or pressing it on the table, and teaches little.
_PUSH_BY_AXIS = np.array([1, 1, 0.25])
_ATTEMPTS = 3


@dataclass(frozen=True)
class RecordedRollout:
    """It always lasts `steps`. One that stopped at success would give its outcome away by its length."""

    index: int  # in the dataset
    spec: EnvSpec
    start: int
    speed: float
    seed: int
    steps: int
    replan_steps: int
    noise: float
    inputs: PolicyInputs
    image_size: int
    states: tuple[str, ...]  # those of `STATE_READERS` to keep

    def run(self, envs: EnvCache, infer: Infer) -> EpisodeData:
        # The same noise would break the physics again on every rerun, so another is tried.
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._attempt(envs.get(self.spec), infer, attempt)
            except sim_package().SimulatorError:
                continue
        return self._attempt(envs.get(self.spec), infer, _ATTEMPTS - 1)

    def _attempt(self, env: "Env", infer: Infer, attempt: int) -> EpisodeData:
        start = env.start(self.start, self.seed)
        env.reset(start)
        key = [self.seed, zlib.crc32(self.spec.task.encode()), self.index, attempt]
        seeds, shakes = np.random.default_rng(key).spawn(2)
        push, rows = shakes.standard_normal(3), list[dict[str, Any]]()
        for step in range(self.steps):
            views = {}
            if step % self.replan_steps == 0:
                request = self.inputs.request(env, self.image_size) | {"speed": self.speed}
                chunk = infer((request, int(seeds.integers(2**31))))
                views = {camera: request[name] for name, camera in self.inputs.cameras}
            row: dict[str, Any] = {f"observation.{name}": STATE_READERS[name](env) for name in self.states}
            for camera, column in CAMERA_COLUMNS.items():
                row[column] = views[camera] if camera in views else env.render(camera, self.image_size)
            action = chunk[step % self.replan_steps].astype(np.float32)
            action[_TRANSLATION] += self.noise * _PUSH_BY_AXIS * push
            action[:-1] = action[:-1].clip(-env.action_limit, env.action_limit)  # what the arm really does
            action[-1] = np.sign(action[-1])  # all that the gripper reads
            push = _NOISE_MEMORY * push + math.sqrt(1 - _NOISE_MEMORY**2) * shakes.standard_normal(3)
            success = bool(env.step(action))
            outcome = {"next.reward": np.float32(env.reward()), "next.success": success}
            rows.append({**row, "action": action, SPEED_COLUMN: np.float32(self.speed), **outcome})

        columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        frames = {column: columns.pop(column) for column in CAMERA_COLUMNS.values()}
        metadata = {
            "task_name": env.task.name,
            "scene": env.scene,
            "controller": env.controller,
            "success": bool(columns["next.success"].any()),  # at any step, as evaluation counts it
            "speed": self.speed,
            "start_number": self.start,
            "start": start.to_json(),
        }
        return EpisodeData(env.task.text, columns, frames, metadata)
