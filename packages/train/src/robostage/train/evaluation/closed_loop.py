"""Closed-loop evaluation of a checkpoint at each commanded speed."""

import dataclasses
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robostage.core.errors import RobostageError, SettingsError, abridge
from robostage.core.files import exclusive, remove_partials, write_json
from robostage.core.fingerprints import differences, file_fingerprint, to_jsonable
from robostage.core.progress import Progress, say
from robostage.train.checkpoint import Checkpoint
from robostage.train.evaluation import results
from robostage.train.evaluation.journal import FORMAT_VERSION, Journal, read_versioned
from robostage.train.evaluation.matching import image_size_for, senses_of, trained_tasks
from robostage.train.evaluation.pool import Answer, Crash, run_jobs
from robostage.train.evaluation.results import Evaluation
from robostage.train.evaluation.rollout import Preflight, Rollout
from robostage.train.evaluation.scores import Outcome
from robostage.train.evaluation.settings import EvalSettings, with_1x, worker_count
from robostage.train.evaluation.simulator import Scene, sim_package, simulator_versions

if TYPE_CHECKING:
    from robostage.sim import Task


def evaluate(
    checkpoint: str | Path,
    settings: EvalSettings | None = None,
    *,
    project_root: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Evaluate a step's folder, or the newest step of a run's folder. Episodes that are already done are kept.

    Results go under `project_root`: by default the one that holds the checkpoint, else the current folder.
    """
    settings, saved, workers = settings or EvalSettings(), Checkpoint.open(checkpoint), worker_count(workers)
    controller = settings.controller or saved.controller
    folder = _folder(saved, project_root, controller, settings.tag)
    rollouts = _plan(saved, settings, controller, folder)
    [(_, renderer)] = run_jobs([Preflight(rollouts[0].scene)], workers)
    if isinstance(renderer, Crash):
        raise RobostageError(
            f"The simulator crashed while it set up {rollouts[0].scene.task}. {renderer.cause}",
            "Check the graphics driver; MUJOCO_GL=osmesa draws on the CPU.",
        )
    description = _description(saved, settings, controller)

    with exclusive(folder / ".lock", f"the evaluation in {folder}"):
        _claim(folder, description, overwrite)
        journal = Journal(folder / results.EPISODES_FILE)
        done = {(one.task, one.speed, one.start) for one in Evaluation.open(folder).outcomes if one.crash is None}
        to_run = [
            rollout
            for rollout in rollouts
            if (rollout.scene.task, rollout.speed, rollout.start) not in done
            or (rollout.video is not None and not rollout.video.exists())
        ]
        model = "the tiny stand-in for PI0.5" if saved.stand_in else "PI0.5"
        say(f"Evaluating {saved.path} ({model}) on the {controller} controller, drawn by {renderer}.")
        if len(to_run) < len(rollouts):
            say(f"{len(rollouts) - len(to_run)} of {len(rollouts)} episodes are already done.")
        if to_run:
            (folder / results.SUMMARY_FILE).unlink(missing_ok=True)
            with (
                _answering(saved, device) as answer,
                Progress("Evaluating", len(rollouts), "episodes", done=len(rollouts) - len(to_run)) as progress,
            ):
                for rollout, outcome in run_jobs(to_run, workers, answer):
                    if isinstance(outcome, Crash):
                        outcome = Outcome(rollout.scene.task, rollout.start, rollout.speed, crash=outcome.cause)
                    journal.append(dataclasses.asdict(outcome))
                    progress.advance()
        evaluation = Evaluation.open(folder)
        scores = {
            "suites": {suite: evaluation.scores(suite) for suite in evaluation.suites},
            "tasks": {task: evaluation.scores(task) for task in evaluation.tasks},
        }
        write_json(folder / results.SUMMARY_FILE, to_jsonable(description | scores))
    return evaluation


def _names(checkpoint: Checkpoint) -> tuple[Path | None, str]:
    """The project root that holds a checkpoint, if one does, and the name of its run."""
    path = checkpoint.path
    if not path.name.isdecimal():
        return None, path.name  # a step that was copied out of its run
    in_project = len(path.parents) > 3 and path.parents[2].name == "checkpoints"
    return path.parents[3] if in_project else None, path.parent.name


def _folder(checkpoint: Checkpoint, project_root: str | Path | None, controller: str, tag: str) -> Path:
    own_root, run = _names(checkpoint)
    root = Path(project_root or own_root or ".").expanduser().absolute()
    name = "-".join(part for part in (str(checkpoint.step), controller, tag) if part)
    return root / results.EVALUATIONS_FOLDER / checkpoint.config.name / run / name


def _plan(checkpoint: Checkpoint, settings: EvalSettings, controller: str, folder: Path) -> list[Rollout]:
    senses, model = senses_of(checkpoint), checkpoint.config.model
    tasks: Sequence[Task] = sim_package().expand_tasks(settings.tasks) if settings.tasks else trained_tasks(checkpoint)
    speeds = settings.speeds or with_1x(checkpoint.eval_speeds)
    for speed in speeds:
        model.check_speed(speed)
    if model.speed_integration == "none" and len(speeds) > 1:
        say("This policy is not told the speed, so only the step cap differs between speeds.")
    if settings.replan_steps > model.action_horizon:
        raise SettingsError(
            f"--replan-steps is {settings.replan_steps}, and the policy plans {model.action_horizon} steps at a time.",
            f"Choose {model.action_horizon} or fewer.",
        )
    for task in tasks:
        if task.num_starts is not None and settings.starts > task.num_starts:
            raise SettingsError(
                f"--starts is {settings.starts}, and {task.name} has {task.num_starts} stored starts.", "Choose fewer."
            )
    # Start by start, so that an unfinished evaluation has all the speeds of the starts that it reached.
    return [
        Rollout(
            Scene(task.name, controller, settings.libero_assets),
            start,
            speed,
            seed=settings.seed,
            max_steps=math.ceil(round((settings.max_steps or task.max_steps) / min(speed, 1), 6)),
            replan_steps=settings.replan_steps,
            senses=senses,
            image_size=settings.image_size or image_size_for(checkpoint, task),
            video=results.video_path(folder, task.name, start, speed) if start < settings.videos else None,
        )
        for task in tasks
        for start in range(settings.starts)
        for speed in speeds
    ]


def _description(checkpoint: Checkpoint, settings: EvalSettings, controller: str) -> dict[str, Any]:
    config = checkpoint.config
    retimed = bool(config.data.online_sliding_speeds)
    return {
        "format_version": FORMAT_VERSION,
        "config": config.name,
        "run": _names(checkpoint)[1],
        "run_id": checkpoint.run_id,
        "step": checkpoint.step,
        "controller": controller,
        "tag": settings.tag,
        "stand_in": checkpoint.stand_in,
        "trained_speeds": config.data.speeds,
        "speed_integration": config.model.speed_integration,
        "retiming": config.data.retime_settings().describe() if retimed else "none",
        "protocol": {
            **{name: getattr(settings, name) for name in ("seed", "replan_steps", "max_steps", "image_size")},
            "weights": file_fingerprint(checkpoint.weights_path),
            "statistics": file_fingerprint(checkpoint.norm_stats_path),
            "simulator": simulator_versions(),
        },
    }


def _claim(folder: Path, description: Mapping[str, Any], overwrite: bool) -> None:
    """Make the locked folder ready for episodes of this description, and of no other."""
    remove_partials(folder)
    path, episodes = folder / results.DESCRIPTION_FILE, folder / results.EPISODES_FILE
    if not overwrite and path.exists() and episodes.exists() and episodes.stat().st_size:
        if changes := differences(read_versioned(path)["protocol"], description["protocol"]):
            raise SettingsError(
                f"{folder} holds results of other weights or another protocol:{abridge(changes)}",
                "Keep both with --tag NAME, or replace the old ones with --overwrite.",
            )
    else:
        (folder / results.SUMMARY_FILE).unlink(missing_ok=True)
        episodes.unlink(missing_ok=True)
        shutil.rmtree(folder / results.VIDEOS_FOLDER, ignore_errors=True)
    write_json(path, description)


@contextmanager
def _answering(checkpoint: Checkpoint, device: str) -> Iterator[Answer]:
    """The policy, as a function from the waiting (request, seed) pairs to their chunks of actions."""
    import torch

    from robostage.train.policy import Policy

    policy = Policy.load(checkpoint.path, device=device)
    on_cpu = policy.device.type == "cpu"

    def answer(questions: list[tuple[dict[str, Any], int]]) -> list[np.ndarray]:
        # A batch rounds differently from its members alone. A CPU gains little by one, and without stays repeatable.
        batches = [[question] for question in questions] if on_cpu else [questions]
        return [
            reply["actions"]
            for batch in batches
            for reply in policy.infer_batch([request for request, _ in batch], [seed for _, seed in batch])
        ]

    threads = torch.get_num_threads()
    if on_cpu and checkpoint.stand_in:
        torch.set_num_threads(1)  # the cores are better spent on the simulators
    try:
        yield answer
    finally:
        torch.set_num_threads(threads)
