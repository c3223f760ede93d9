"""Closed-loop evaluation of a checkpoint at each commanded speed."""

import dataclasses
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.files import write_json, write_text
from robostage.core.fingerprints import to_jsonable
from robostage.core.outputs import claim_output, require_same_settings
from robostage.core.progress import Progress, say
from robostage.train.checkpoint import Checkpoint
from robostage.train.evaluation import results
from robostage.train.evaluation.from_checkpoint import image_size_for, policy_inputs, trained_tasks
from robostage.train.evaluation.jsonl import FORMAT_VERSION, append_jsonl, read_jsonl, read_versioned
from robostage.train.evaluation.pool import Crash, InferBatch, run_jobs
from robostage.train.evaluation.results import Evaluation
from robostage.train.evaluation.rollout import Rollout, SimulatorCheck
from robostage.train.evaluation.runs import root_and_run
from robostage.train.evaluation.scores import Outcome
from robostage.train.evaluation.settings import EvalSettings, with_1x, worker_count
from robostage.train.evaluation.simulator import EnvSpec, sim_package, simulator_versions

_DARKENED_SUITE = "libero_object"


def evaluate(
    checkpoint: str | Path,
    settings: EvalSettings | None = None,
    *,
    project_root: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    overwrite: bool = False,
    tokenizer: str | Path | None = None,
    fast_paths: bool = True,
) -> Evaluation:
    """Evaluate what `Checkpoint.open` finds at `checkpoint`. Episodes that are already done are kept.

    Results go under `project_root`: by default the one that holds the checkpoint, else the current folder.
    """
    settings, workers = settings or EvalSettings(), worker_count(workers)
    saved = Checkpoint.open(checkpoint, tokenizer=tokenizer)
    if not settings.tag:  # so that folders and reports tell these apart from the usual evaluation
        unusual = {settings.loop: settings.loop != "fast", f"flow{settings.flow_steps}": settings.flow_steps}
        settings = dataclasses.replace(settings, tag="-".join(name for name, applies in unusual.items() if applies))
    controller = settings.controller or saved.controller or "widened"  # a policy with none is refused below
    folder = _folder(saved, project_root, controller, settings.tag)
    rollouts = _plan(saved, settings, controller, folder)
    [(_, renderer)] = run_jobs([SimulatorCheck(rollouts[0].spec)], workers)
    if isinstance(renderer, Crash):
        raise RobostageError(
            f"The simulator crashed while it set up {rollouts[0].spec.task}. {renderer.cause}",
            "Check the graphics driver; MUJOCO_GL=osmesa draws on the CPU.",
        )
    description = _description(saved, settings, controller)

    with claim_output(folder):
        _resume_or_clear(folder, description, overwrite)
        done = {(one.task, one.speed, one.start) for one in Evaluation.open(folder).outcomes if one.crash is None}
        to_run = [
            rollout
            for rollout in rollouts
            if (rollout.spec.task, rollout.speed, rollout.start) not in done
            or (rollout.video is not None and not rollout.video.exists())
        ]
        model = "the tiny stand-in for PI0.5" if saved.stand_in else "PI0.5"
        say(f"Evaluating {saved.path} ({model}) on the {controller} controller, rendered with {renderer}.")
        if saved.published:
            say(f"It is in {saved.config.name}'s layout, and has {saved.describe()}.")
        if len(to_run) < len(rollouts):
            say(f"{len(rollouts) - len(to_run)} of {len(rollouts)} episodes are already done.")
        if to_run:
            (folder / results.SUMMARY_FILE).unlink(missing_ok=True)
            with (
                loaded_policy(saved, device, settings.flow_steps, fast_paths, workers) as infer_batch,
                Progress("Evaluating", len(rollouts), "episodes", done=len(rollouts) - len(to_run)) as progress,
            ):
                for rollout, outcome in run_jobs(to_run, workers, infer_batch):
                    if isinstance(outcome, Crash):
                        outcome = Outcome(rollout.spec.task, rollout.start, rollout.speed, crash=outcome.cause)
                    append_jsonl(folder / results.EPISODES_FILE, dataclasses.asdict(outcome))
                    progress.advance()
        evaluation = Evaluation.open(folder)
        scores = {
            "suites": {suite: evaluation.scores(suite) for suite in evaluation.suites},
            "tasks": {task: evaluation.scores(task) for task in evaluation.tasks},
        }
        write_json(folder / results.SUMMARY_FILE, to_jsonable(description | scores))
    return evaluation


def _folder(checkpoint: Checkpoint, project_root: str | Path | None, controller: str, tag: str) -> Path:
    own_root, run = root_and_run(checkpoint)
    root = Path(project_root or own_root or ".").expanduser().absolute()
    name = "-".join(part for part in (str(checkpoint.step), controller, tag) if part)
    return root / results.EVALUATIONS_FOLDER / checkpoint.config.name / run / name


def _plan(checkpoint: Checkpoint, settings: EvalSettings, controller: str, folder: Path) -> list[Rollout]:
    inputs, model = policy_inputs(checkpoint), checkpoint.config.model
    tasks = sim_package().expand_tasks(settings.tasks) if settings.tasks else trained_tasks(checkpoint)
    speeds = settings.speeds or with_1x(checkpoint.eval_speeds)
    for speed in speeds:
        model.check_speed(speed)
        if model.speed_integration != "none" and (warning := checkpoint.config.data.speed_warning(speed)):
            say(f"Warning: {warning}")
    if model.speed_integration == "none" and len(speeds) > 1:
        say("This policy is not told the speed, so only the step cap differs between speeds.")
    if settings.replan_steps > model.action_horizon:
        raise SettingsError(
            f"--replan-steps is {settings.replan_steps}, and the policy plans {model.action_horizon} steps at a time.",
            f"Choose {model.action_horizon} or fewer.",
        )
    if settings.replan_steps + settings.delay_steps > model.action_horizon:
        raise SettingsError(
            f"A chunk of {model.action_horizon} steps would run out before the next one came.",
            f"Choose --replan-steps and --delay-steps that add up to {model.action_horizon} or fewer.",
        )
    if not checkpoint.stand_in and any(task.suite != results.OWN_SUITE for task in tasks):
        say(results.comparison_note(_batch_size(checkpoint), settings.loop))
    for task in tasks:
        task.entry_point_for(settings.loop)  # refuses a task that the loop cannot run
        if task.num_starts is not None and settings.starts > task.num_starts:
            raise SettingsError(
                f"--starts is {settings.starts}, and {task.name} has {task.num_starts} stored starts.", "Choose fewer."
            )
    # The speed varies fastest, so that an unfinished evaluation can already compare speeds on the same starts.
    return [
        Rollout(
            EnvSpec(task.name, controller, settings.libero_assets, settings.loop),
            start,
            speed,
            seed=settings.seed,
            max_steps=math.ceil(round((settings.max_steps or task.max_steps) / min(speed, 1), 6)),
            replan_steps=settings.replan_steps,
            inputs=inputs,
            image_size=settings.image_size or image_size_for(checkpoint, task),
            video=results.video_path(folder, task.name, start, speed) if start < settings.videos else None,
            delay_steps=settings.delay_steps,
            rtc=settings.rtc,
        )
        for task in tasks
        for start in range(settings.starts)
        for speed in speeds
    ]


def _batch_size(checkpoint: Checkpoint) -> int | None:
    return None if checkpoint.published else checkpoint.config.batch_size


def _description(checkpoint: Checkpoint, settings: EvalSettings, controller: str) -> dict[str, Any]:
    config = checkpoint.config
    retimed = config.data.retimes
    return {
        "format_version": FORMAT_VERSION,
        "config": config.name,
        "run": root_and_run(checkpoint)[1],
        "run_id": checkpoint.run_id,
        "step": checkpoint.step,
        "controller": controller,
        "tag": settings.tag,
        "stand_in": checkpoint.stand_in,
        "batch_size": _batch_size(checkpoint),
        "trained_speeds": config.data.speeds,
        "speed_integration": config.model.speed_integration,
        "retiming": config.data.retime_settings().describe() if retimed else "none",
        "protocol": {
            **{name: getattr(settings, name) for name in ("seed", "replan_steps", "max_steps", "image_size")},
            "loop": settings.loop,
            **checkpoint.fingerprints(),
            **({"delay_steps": settings.delay_steps, "rtc": settings.rtc} if settings.delay_steps else {}),
            **({"flow_steps": settings.flow_steps} if settings.flow_steps else {}),
            "simulator": simulator_versions(),
        },
    }


def _resume_or_clear(folder: Path, description: Mapping[str, Any], overwrite: bool) -> None:
    """Keep the locked folder's episodes if they share this protocol, or delete them if asked to."""
    path, episodes = folder / results.DESCRIPTION_FILE, folder / results.EPISODES_FILE
    if not overwrite and path.exists() and episodes.exists() and episodes.stat().st_size:
        remedy = "Keep both with --tag NAME, or replace the old results with --overwrite."
        saved = read_versioned(path)["protocol"]
        require_same_settings(folder, {"loop": "fast"} | saved, description["protocol"], remedy)
        if "loop" not in saved:
            _set_aside_darkened_episodes(folder)
    else:
        (folder / results.SUMMARY_FILE).unlink(missing_ok=True)
        episodes.unlink(missing_ok=True)
        shutil.rmtree(folder / results.VIDEOS_FOLDER, ignore_errors=True)
    write_json(path, description)


def _set_aside_darkened_episodes(folder: Path) -> None:
    """Releases that recorded no loop drew LIBERO-Object too dark, so its episodes are run again, not mixed with new."""
    episodes, kept = folder / results.EPISODES_FILE, folder / f"darkened-{results.EPISODES_FILE}"
    records = list(read_jsonl(episodes))
    sound = [record for record in records if results.suite_of(record["task"]) != _DARKENED_SUITE]
    if len(sound) < len(records):
        shutil.copyfile(episodes, kept)
        (folder / results.SUMMARY_FILE).unlink(missing_ok=True)
        write_text(episodes, "".join(json.dumps(record) + "\n" for record in sound))
        say(f"The earlier episodes of {_DARKENED_SUITE} were drawn too dark, and no longer count. {kept} has them.")


@contextmanager
def loaded_policy(
    checkpoint: Checkpoint, device: str, flow_steps: int | None, fast_paths: bool, workers: int
) -> Iterator[InferBatch]:
    """The policy, as a function from the waiting (request, seed) pairs to their chunks of actions."""
    import torch

    from robostage.train.policy import Policy

    policy = Policy.load(checkpoint.path, device=device, flow_steps=flow_steps, tokenizer=checkpoint.tokenizer_file)
    policy.warm_up_for_batches(max(workers, 1), fast_paths=fast_paths)
    on_cpu = policy.device.type == "cpu"

    def infer_batch(waiting: list[tuple[dict[str, Any], int]]) -> list[np.ndarray]:
        # Batching changes the rounding and gains little on a CPU, so there each request runs alone and is repeatable.
        batches = [[pair] for pair in waiting] if on_cpu else [waiting]
        return [
            reply["actions"]
            for batch in batches
            for reply in policy.infer_batch([request for request, _ in batch], [seed for _, seed in batch])
        ]

    threads = torch.get_num_threads()
    if on_cpu and checkpoint.stand_in:
        torch.set_num_threads(1)  # the cores are better spent on the simulators
    try:
        yield infer_batch
    finally:
        torch.set_num_threads(threads)
