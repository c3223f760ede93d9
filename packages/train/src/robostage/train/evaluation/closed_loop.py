"""Closed-loop evaluation of a policy at each commanded speed."""

import dataclasses
import shutil
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.files import append_json_line, write_json
from robostage.core.fingerprints import to_jsonable
from robostage.core.outputs import claim_output, read_versioned, require_same_settings
from robostage.core.progress import Progress, say
from robostage.core.retime.chunks import check_resampled_speed
from robostage.core.retime.motion_limits import rms_acceleration
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.speeds import Speed
from robostage.core.video import write_video
from robostage.train.checkpoint import migrations
from robostage.train.evaluation import results
from robostage.train.evaluation.environments import find_tasks
from robostage.train.evaluation.environments.base import Task
from robostage.train.evaluation.policies import OpenedPolicy, PolicySource, open_policy
from robostage.train.evaluation.results import VIDEO_FPS, Evaluation
from robostage.train.evaluation.rollout import Rollout, check_horizon
from robostage.train.evaluation.scores import Outcome, RewardedOutcome
from robostage.train.evaluation.settings import WIDE_SPEEDS, EvalSettings, with_1x, worker_count
from robostage.train.evaluation.workers import Crash, EnvCache, Infer, run_jobs

_VIDEO_SIZE = 192


@dataclass(frozen=True, kw_only=True)
class ScoredRollout(Rollout):
    """A rollout that stops at the first success."""

    video: Path | None = None
    parts: Sequence[ActionPart] = ()

    def run(self, envs: EnvCache, infer: Infer) -> Outcome:
        task, env = self.task, envs.get(self.task)
        env.reset(self.start, self.seed)
        # The policy's sampling noise does not depend on the speed, so speeds are compared on equal terms.
        seeds = np.random.default_rng([self.seed, zlib.crc32(task.name.encode()), self.start])
        frames = [env.picture(_VIDEO_SIZE)] if self.video else []
        steps, rewards, actions = [], [], []

        def kept(action: np.ndarray) -> np.ndarray:
            actions.append(action)
            return action

        for result in self.play(env, infer, seeds, kept):
            steps.append(result)
            if task.scores_reward:
                rewards.append(env.reward())
            due = max(1 + int(len(steps) * VIDEO_FPS / task.rate) - len(frames), int(result.success))
            if self.video and due:
                frames += [env.picture(_VIDEO_SIZE)] * due
            if result.success:
                break
        if self.video:
            write_video(self.video, frames, VIDEO_FPS)
        figures = task.name, self.start, self.speed, steps[-1].success, len(steps), sum(step.clipped for step in steps)
        acceleration = rms_acceleration(self.parts, np.array(actions))
        if rewards:
            return RewardedOutcome(*figures, acceleration=acceleration, best_reward=max(rewards))
        return Outcome(*figures, acceleration=acceleration)


@dataclass(frozen=True)
class _TaskCheck:
    """Opens the environment, so that a fault shows before a large model is loaded."""

    task: Task

    def run(self, envs: EnvCache, infer: Infer) -> str:
        remark = self.task.check()
        envs.get(self.task)
        return remark


def evaluate(
    checkpoint: PolicySource,
    settings: EvalSettings | None = None,
    *,
    project_root: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    overwrite: bool = False,
    tokenizer: str | Path | None = None,
    fast_paths: bool = True,
    name: str | None = None,
) -> Evaluation:
    """Evaluate a checkpoint's folder, a server's address or an object with `infer`. Finished episodes are kept.

    Results go under `project_root`: by default the one that holds the checkpoint, else the current folder.
    """
    settings, workers = settings or EvalSettings(), worker_count(workers)
    policy = open_policy(checkpoint, name=name, tokenizer=tokenizer, flow_steps=settings.flow_steps)
    tasks = find_tasks(settings, policy.info)
    # An unusual evaluation gets a tag, so that folders and reports tell it apart.
    tag = settings.tag or "-".join([*([settings.loop] if settings.loop != "fast" else []), *policy.tags])
    tag = "-".join(filter(None, [tag, results.RESAMPLED])) if settings.resample_chunks else tag
    parts = (str(policy.info.step), tasks[0].controller, tag)
    folder = policy.results_folder(project_root, results.EVALUATIONS_FOLDER) / "-".join(filter(None, parts))
    rollouts = _plan(policy, settings, tasks, folder)
    [(_, remark)] = run_jobs([_TaskCheck(tasks[0])], workers)
    if isinstance(remark, Crash):
        raise RobostageError(
            f"The simulator crashed while it set up {tasks[0].name}. {remark.cause}",
            "Check the graphics driver; MUJOCO_GL=osmesa draws on the CPU.",
        )
    description = _description(policy, settings, tasks[0], tag)

    with claim_output(folder):
        _resume_or_clear(folder, description, overwrite)
        done = {(one.task, one.speed, one.start) for one in Evaluation.open(folder).outcomes if one.crash is None}
        to_run = [
            rollout
            for rollout in rollouts
            if (rollout.task.name, rollout.speed, rollout.start) not in done
            or (rollout.video is not None and not rollout.video.exists())
        ]
        where = "in gym" if tasks[0].controller == "gym" else f"on the {tasks[0].controller} controller"
        say(f"Evaluating {policy} {where}{remark}.")
        if len(to_run) < len(rollouts):
            say(f"{len(rollouts) - len(to_run)} of {len(rollouts)} episodes are already done.")
        if to_run:
            (folder / results.SUMMARY_FILE).unlink(missing_ok=True)
            with (
                policy.loaded(device=device, fast_paths=fast_paths, largest_batch=max(workers, 1)) as infer_batch,
                Progress("Evaluating", len(rollouts), "episodes", done=len(rollouts) - len(to_run)) as progress,
            ):
                for rollout, outcome in run_jobs(to_run, workers, infer_batch):
                    if isinstance(outcome, Crash):
                        outcome = Outcome(rollout.task.name, rollout.start, rollout.speed, crash=outcome.cause)
                    append_json_line(folder / results.EPISODES_FILE, dataclasses.asdict(outcome))
                    progress.advance()
        evaluation = Evaluation.open(folder)
        scores: dict[str, Any] = {
            "suites": {suite: evaluation.scores(suite) for suite in evaluation.suites},
            "tasks": {task: evaluation.scores(task) for task in evaluation.tasks},
        }
        if tasks[0].scores_reward:
            scores["best_rewards"] = {task: evaluation.best_rewards(task) for task in evaluation.tasks}
        write_json(folder / results.SUMMARY_FILE, to_jsonable(description | scores))
    return evaluation


def _plan(policy: OpenedPolicy, settings: EvalSettings, tasks: Sequence[Task], folder: Path) -> list[ScoredRollout]:
    usual = with_1x((*policy.info.eval_speeds, *policy.info.data.automatic_speeds))
    resampler = policy.info.resampler(tasks[0].controller) if settings.resample_chunks else None
    speeds: Sequence[Speed]
    if resampler:
        speeds = list(map(check_resampled_speed, settings.speeds or with_1x(WIDE_SPEEDS)))
    else:
        speeds = policy.info.check_speeds(settings.speeds or usual)
    check_horizon(policy.info.action_horizon, settings.replan_steps, settings.delay_steps)
    for task in tasks:
        if task.num_starts is not None and settings.starts > task.num_starts:
            raise SettingsError(
                f"--starts is {settings.starts}, and {task.name} has {task.num_starts} stored starts.", "Choose fewer."
            )
    # The speed varies fastest, so that an unfinished evaluation can already compare speeds on the same starts.
    return [
        ScoredRollout.planned(
            task,
            settings,
            speed,
            start=start,
            resampler=resampler,
            parts=policy.info.parts,
            video=results.video_path(folder, task.name, start, speed) if start < settings.videos else None,
        )
        for task in tasks
        for start in range(settings.starts)
        for speed in speeds
    ]


def _description(policy: OpenedPolicy, settings: EvalSettings, task: Task, tag: str) -> dict[str, Any]:
    info = policy.info
    return {
        "format_version": results.VERSION,
        **{name: getattr(info, name) for name in ("config", "run", "run_id", "step")},
        "controller": task.controller,
        "tag": tag,
        "stand_in": info.stand_in,
        "batch_size": info.batch_size,
        "trained_speeds": info.data.speeds,
        "speed_integration": info.speed_integration,
        "retiming": info.data.retime_settings().describe() if info.data.retimes else "none",
        "protocol": {
            **{name: getattr(settings, name) for name in ("seed", "replan_steps", "max_steps", "image_size", "loop")},
            **policy.fingerprints(),
            **({"delay_steps": settings.delay_steps, "rtc": settings.rtc} if settings.delay_steps else {}),
            **({"resample_chunks": True} if settings.resample_chunks else {}),
            **task.protocol(),
        },
    }


def _resume_or_clear(folder: Path, description: Mapping[str, Any], overwrite: bool) -> None:
    """Keep the locked folder's episodes if they share this protocol, or delete them if asked to."""
    path, episodes = folder / results.DESCRIPTION_FILE, folder / results.EPISODES_FILE
    if not overwrite and path.exists() and episodes.exists() and episodes.stat().st_size:
        remedy = "Keep both with --tag NAME, or replace the old results with --overwrite."
        saved = read_versioned(path, results.VERSION)["protocol"]
        require_same_settings(folder, migrations.evaluation_protocol(saved), description["protocol"], remedy)
        migrations.set_aside_darkened_episodes(saved, episodes, folder / results.SUMMARY_FILE)
    else:
        (folder / results.SUMMARY_FILE).unlink(missing_ok=True)
        episodes.unlink(missing_ok=True)
        shutil.rmtree(folder / results.VIDEOS_FOLDER, ignore_errors=True)
    write_json(path, description)
