"""A checkpoint's rollouts in the simulator, as a LeRobot dataset with the columns of `robostage sim record`."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.outputs import claim_output
from robostage.core.progress import Progress, say
from robostage.core.writers import EpisodeData, LeRobotWriter
from robostage.train.checkpoint import Checkpoint
from robostage.train.evaluation.closed_loop import loaded_policy
from robostage.train.evaluation.from_checkpoint import image_size_for, policy_inputs, trained_tasks
from robostage.train.evaluation.pool import Crash, InferBatch, run_jobs
from robostage.train.evaluation.settings import worker_count
from robostage.train.evaluation.simulator import CONTROL_HZ, EnvSpec, sim_package, simulator_versions
from robostage.train.improve.rollout import RecordedRollout
from robostage.train.improve.settings import RolloutSettings

_CRF = 18  # a policy trains on these frames and then acts on uncompressed ones


def record_rollouts(
    checkpoint: str | Path,
    out: str | Path,
    settings: RolloutSettings | None = None,
    *,
    device: str = "auto",
    workers: int | None = None,
    tokenizer: str | Path | None = None,
    fast_paths: bool = True,
) -> Path:
    """Write a LeRobot v2.1 dataset at `out`. Run it again to finish a stopped recording, or to add starts."""
    settings, out = settings or RolloutSettings(), Path(out).expanduser()
    saved = Checkpoint.open(checkpoint, tokenizer=tokenizer)
    rollouts, workers = _plan(saved, settings), worker_count(workers)
    sim_package().check_renderer()
    with claim_output(out):
        writer = LeRobotWriter(out, fps=CONTROL_HZ, video=settings.video, crf=_CRF, settings=_content(saved, settings))
        if writer.count > len(rollouts):
            raise SettingsError(
                f"{out} already holds {writer.count} rollouts, more than the {len(rollouts)} asked for.",
                "Ask for at least as many, or choose another output.",
            )
        if writer.count < len(rollouts):
            say(f"Recording {saved.path} ({'the tiny stand-in for PI0.5' if saved.stand_in else 'PI0.5'}).")
            with loaded_policy(saved, device, settings.flow_steps, fast_paths, workers) as infer_batch:
                _record(infer_batch, rollouts, writer, workers)
        writer.finish()
    return out


def _record(infer_batch: InferBatch, rollouts: Sequence[RecordedRollout], writer: LeRobotWriter, workers: int) -> None:
    early: dict[int, EpisodeData] = {}  # those that finished before their turn
    with (
        Progress("Recording", len(rollouts), "rollouts", done=writer.count) as progress,
        closing(run_jobs(rollouts[writer.count :], workers, infer_batch)) as finished,  # type: ignore[type-var]
    ):
        for rollout, episode in finished:
            if isinstance(episode, Crash):
                raise RobostageError(
                    f"The simulator crashed in rollout {rollout.index}, of {rollout.spec.task}. {episode.cause}",
                    f"The first {writer.count} are saved. Run the same command again, perhaps with fewer --workers.",
                )
            early[rollout.index] = episode
            while writer.count in early:
                writer.append(early.pop(writer.count))
                progress.advance()


def _plan(checkpoint: Checkpoint, settings: RolloutSettings) -> list[RecordedRollout]:
    inputs, model = policy_inputs(checkpoint), checkpoint.config.model
    tasks = sim_package().expand_tasks(settings.tasks) if settings.tasks else trained_tasks(checkpoint)
    for speed in settings.speeds:
        model.check_speed(speed)
    is_told = model.speed_integration != "none" and len(checkpoint.config.data.speeds) > 1
    settings.require("speeds", is_told or settings.speeds == (1,), "1, since this policy has learnt no other")
    settings.require("replan_steps", settings.replan_steps <= model.action_horizon, f"{model.action_horizon} or fewer")
    if stored := [task.num_starts for task in tasks if task.num_starts is not None]:
        settings.require("first_start", settings.first_start < min(stored), f"below the {min(stored)} stored starts")
        say(f"LIBERO's stored starts {settings.first_start} and up are used in turn. Evaluate on earlier ones only.")
    size = settings.image_size or max(image_size_for(checkpoint, task) for task in tasks)
    # LIBERO's scenes differ in their objects, and one dataset's episodes must have the same columns.
    kinds = ["state", "joint_state", *["object_poses"] * (not stored), inputs.state]
    states = tuple(dict.fromkeys(kind for kind in kinds if kind not in (None, "query_points")))

    rollouts: list[RecordedRollout] = []
    for number in range(settings.starts):
        speed = settings.speeds[number % len(settings.speeds)]
        for task in tasks:
            offset = number % (task.num_starts - settings.first_start) if task.num_starts else number
            rollouts += [
                RecordedRollout(
                    index=len(rollouts) + repeat,
                    spec=EnvSpec(task.name, checkpoint.controller or "widened", settings.libero_assets),
                    start=settings.first_start + offset,
                    speed=speed,
                    seed=settings.seed,
                    steps=math.ceil(round((settings.steps or task.max_steps) / min(speed, 1), 6)),
                    replan_steps=settings.replan_steps,
                    noise=settings.noise,
                    inputs=inputs,
                    image_size=size,
                    states=states,
                )
                for repeat in range(settings.repeats)
            ]
    return rollouts


def _content(checkpoint: Checkpoint, settings: RolloutSettings) -> dict[str, Any]:
    """Whatever decides the rollouts."""
    chosen = {name: value for name, value in settings.to_dict().items() if name not in ("starts", "libero_assets")}
    if settings.flow_steps is None:
        del chosen["flow_steps"]
    return chosen | {
        **checkpoint.fingerprints(),
        "stand_in": checkpoint.stand_in,
        "simulator": simulator_versions(),
    }
