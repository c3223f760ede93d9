"""A policy's rollouts as a LeRobot dataset. In the simulator it has the columns of `robostage sim record`."""

import math
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.outputs import claim_output
from robostage.core.progress import Progress, say
from robostage.core.recorded_policy import AUTO_COLUMN, INTERVENTION_COLUMN, speed_columns
from robostage.core.robot.speeds import Auto, settled, top_speed
from robostage.core.writers import EpisodeData, LeRobotWriter
from robostage.train.evaluation.environments import find_tasks
from robostage.train.evaluation.environments.base import Environment, Task
from robostage.train.evaluation.policies import OpenedPolicy, PolicySource, open_policy
from robostage.train.evaluation.rollout import Rollout, check_horizon
from robostage.train.evaluation.settings import RolloutSettings, worker_count
from robostage.train.evaluation.workers import Crash, EnvCache, Infer, InferBatch, is_physics_failure, run_jobs
from robostage.train.policy.info import PolicyInfo

_CRF = 18  # a policy trains on these frames and then acts on uncompressed ones
# The correlation between one step's push and the next. A policy that misses does so by centimetres, the same way each
# time, and only a push that lasts for the whole approach moves the hand so far.
_NOISE_MEMORY = 0.99
_ATTEMPTS = 3
_CAMERAS = "observation.images."


@dataclass(frozen=True, kw_only=True)
class RecordedRollout(Rollout):
    """A rollout that goes on after success, where it can. If it stopped there, its length would reveal its outcome."""

    index: int  # in the dataset
    noise: float
    has_auto: bool = False  # whether any rollout of the dataset is told it
    corrections: bool = False

    def run(self, envs: EnvCache, infer: Infer) -> EpisodeData:
        # The same noise would break the physics again on every rerun, so another is tried.
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._attempt(envs.get(self.task), infer, attempt)
            except RobostageError as error:
                if not is_physics_failure(error):
                    raise
        return self._attempt(envs.get(self.task), infer, _ATTEMPTS - 1)

    def _attempt(self, env: Environment, infer: Infer, attempt: int) -> EpisodeData:
        env.reset(self.start, self.seed)
        rng = np.random.default_rng([self.seed, zlib.crc32(self.task.name.encode()), self.index, attempt])
        seeds, shakes = rng.spawn(2)
        told = {
            name: value for name, value in speed_columns(self.speed).items() if self.has_auto or name != AUTO_COLUMN
        }
        push, rows = shakes.standard_normal(3), list[dict[str, Any]]()
        supervisor = env.supervisor(rng) if self.corrections else None

        def pushed_and_kept(action: np.ndarray) -> np.ndarray:
            action, marks = env.as_executed(action, self.noise * push), {}
            if supervisor is not None:
                corrected = supervisor.correct(action)
                action, marks = action if corrected is None else corrected, {INTERVENTION_COLUMN: corrected is not None}
            rows.append({**env.columns(), "action": action, **told, **marks})
            return action

        for result in self.play(env, infer, seeds, pushed_and_kept):
            rows[-1] |= {"next.reward": np.float32(env.reward()), "next.success": result.success}
            push = _NOISE_MEMORY * push + math.sqrt(1 - _NOISE_MEMORY**2) * shakes.standard_normal(3)
            if supervisor is not None and supervisor.done:
                break

        columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        frames = {name: columns.pop(name) for name in rows[0] if name.startswith(_CAMERAS)}
        metadata = {
            "task_name": self.task.name,
            "success": bool(columns["next.success"].any()),  # at any step, as evaluation counts it
            "speed": top_speed(self.speed),
            "start_number": self.start,
        }
        return EpisodeData(env.prompt, columns, frames, metadata | env.episode_metadata())


def record_rollouts(
    checkpoint: PolicySource,
    out: str | Path,
    settings: RolloutSettings | None = None,
    *,
    device: str = "auto",
    workers: int | None = None,
    tokenizer: str | Path | None = None,
    fast_paths: bool = True,
    name: str | None = None,
) -> Path:
    """Write a LeRobot v2.1 dataset at `out`. Run it again to finish a stopped recording, or to add starts."""
    settings, out, workers = settings or RolloutSettings(), Path(out).expanduser(), worker_count(workers)
    policy = open_policy(checkpoint, name=name, tokenizer=tokenizer, flow_steps=settings.flow_steps)
    tasks = find_tasks(settings, policy.info)
    rollouts = _plan(policy.info, settings, tasks)
    tasks[0].check()
    with claim_output(out):
        content = _content(policy, settings) | tasks[0].protocol()
        writer = LeRobotWriter(out, fps=tasks[0].rate, video=settings.video, crf=_CRF, settings=content)
        if writer.count > len(rollouts):
            raise SettingsError(
                f"{out} already holds {writer.count} rollouts, more than the {len(rollouts)} asked for.",
                "Ask for at least as many, or choose another output.",
            )
        if writer.count < len(rollouts):
            say(f"Recording {policy}.")
            with policy.loaded(device=device, fast_paths=fast_paths, largest_batch=max(workers, 1)) as infer_batch:
                _record(infer_batch, rollouts, writer, workers)
        writer.finish()
    return out


def _record(infer_batch: InferBatch, rollouts: Sequence[RecordedRollout], writer: LeRobotWriter, workers: int) -> None:
    early: dict[int, EpisodeData] = {}  # those that finished before their turn
    with (
        Progress("Recording", len(rollouts), "rollouts", done=writer.count) as progress,
        closing(run_jobs(rollouts[writer.count :], workers, infer_batch)) as finished,
    ):
        for rollout, episode in finished:
            if isinstance(episode, Crash):
                raise RobostageError(
                    f"The simulator crashed in rollout {rollout.index}, of {rollout.task.name}. {episode.cause}",
                    f"The first {writer.count} are saved. Run the same command again, perhaps with fewer --workers.",
                )
            early[rollout.index] = episode
            while writer.count in early:
                writer.append(early.pop(writer.count))
                progress.advance()


def _plan(policy: PolicyInfo, settings: RolloutSettings, tasks: Sequence[Task]) -> list[RecordedRollout]:
    knows_one_speed = policy.speed_integration == "none" or (
        policy.run_id and len(policy.data.speeds) == 1 and not policy.data.max_speed
    )
    settings.require(
        "speeds", settings.speeds == (1,) or not knows_one_speed, "1, since this policy has learnt no other"
    )
    policy.check_speeds(settings.speeds)
    has_expert = all(task.has_expert for task in tasks)
    settings.require("corrections", has_expert or not settings.corrections, "off: only our own tasks have an expert")
    check_horizon(policy.action_horizon, settings.replan_steps, settings.delay_steps)
    if stored := [task.num_starts for task in tasks if task.num_starts is not None]:
        settings.require("first_start", settings.first_start < min(stored), f"below the {min(stored)} stored starts")
        say(f"LIBERO's stored starts {settings.first_start} and up are used in turn. Evaluate on earlier ones only.")
    size = max((task.image_size for task in tasks if task.image_size), default=None)  # a dataset has only one
    rollouts: list[RecordedRollout] = []
    has_auto = any(isinstance(speed, Auto) for speed in settings.speeds)
    for number in range(settings.starts):
        speed = settled(settings.speeds[number % len(settings.speeds)], policy.data.max_speed)
        for task in (replace(task, image_size=size) for task in tasks):
            offset = number % (task.num_starts - settings.first_start) if task.num_starts else number
            own = {"start": settings.first_start + offset, "noise": settings.noise, "has_auto": has_auto}
            own["corrections"] = settings.corrections
            for _ in range(settings.repeats):
                rollouts.append(RecordedRollout.planned(task, settings, speed, index=len(rollouts), **own))
    return rollouts


def _content(policy: OpenedPolicy, settings: RolloutSettings) -> dict[str, Any]:
    """The settings that a resumed recording must keep. The task adds its own through `protocol`."""
    elsewhere = ["starts", "libero_assets", "flow_steps", "env_args", "prompt"]
    unused = [] if settings.delay_steps else ["delay_steps", "rtc"]
    unused += [] if settings.corrections else ["corrections"]
    chosen = {name: value for name, value in settings.to_dict().items() if name not in (*elsewhere, *unused)}
    return chosen | (policy.fingerprints() or {"policy": policy.info.run}) | {"stand_in": policy.info.stand_in}
