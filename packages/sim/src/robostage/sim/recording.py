"""Scripted episodes as a LeRobot dataset."""

import functools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError
from robostage.core.outputs import claim_output
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress
from robostage.core.writers import EpisodeData, LeRobotWriter
from robostage.sim.envs import make_env
from robostage.sim.envs.tabletop import TabletopEnv
from robostage.sim.errors import SimulatorError
from robostage.sim.expert import Expert
from robostage.sim.rendering import check_renderer
from robostage.sim.settings import RecordSettings, ScriptedTask
from robostage.sim.tasks import CONTROL_HZ

CAMERA_COLUMNS = {"agent": "observation.images.image", "wrist": "observation.images.wrist_image"}
_SCRIPT_VERSION = 1  # raise it whenever the same settings would give other episodes
_ATTEMPTS = 20
_EPISODES_PER_WORKER = 8  # a worker takes about as long to start as to record this many


def record(out: str | Path, settings: RecordSettings, *, workers: int | None = None) -> Path:
    """Write a LeRobot v2.1 dataset at `out`. Run it again to finish a stopped recording, or to add episodes."""
    out = Path(out)
    total = settings.episodes * len(settings.tasks)
    if workers is not None and workers < 0:
        raise SettingsError(f"--workers is {workers}.", "Choose 0 or more.")
    if settings.cameras:
        check_renderer()
    storage = {name: getattr(settings, name) for name in ("video", "crf", "keyframe_interval")}
    content = {name: value for name, value in settings.to_dict().items() if name not in ("episodes", *storage)}
    with claim_output(out):
        writer = LeRobotWriter(out, fps=CONTROL_HZ, settings={**content, "script": _SCRIPT_VERSION}, **storage)
        if writer.count > total:
            raise SettingsError(
                f"{out} already holds {writer.count} episodes, more than the {total} asked for.",
                "Ask for at least as many, or choose another output.",
            )
        missing = range(writer.count, total)
        if workers is None:
            workers = min(usable_cores(), len(missing) // _EPISODES_PER_WORKER)
        with (
            Progress("Recording", total, "episodes", done=writer.count) as progress,
            closing(_episodes(settings, missing, min(workers, len(missing)))) as episodes,
        ):
            for episode in episodes:
                writer.append(episode)
                progress.advance()
        writer.finish()
    return out


def _episodes(settings: RecordSettings, indices: range, workers: int) -> Generator[EpisodeData, None, None]:
    if workers <= 1:
        yield from (record_episode(settings, index) for index in indices)
        return
    # An OpenGL context does not survive a fork.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _exit_with_parent) as pool:
        try:
            yield from prefetch(
                lambda index: pool.submit(record_episode, settings, index).result(),
                indices,
                workers=workers,
                ahead=workers + 1,
            )
        except BrokenExecutor as error:
            raise SimulatorError(
                "A simulator process died, perhaps for lack of memory.",
                "Run the same command again, with fewer --workers: it goes on from the last whole episode.",
            ) from error


def _exit_with_parent() -> None:
    """Leave Ctrl-C to the parent, and exit if it is killed."""

    def wait() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


@functools.cache
def _env(task: str, controller: str) -> TabletopEnv:
    return cast(TabletopEnv, make_env(task, controller=controller))


def record_episode(settings: RecordSettings, index: int) -> EpisodeData:
    """The recording's episode of that index. One that does not end as it was scripted to is sampled again."""
    number, turn = divmod(index, len(settings.tasks))
    task, mistake = settings.tasks[turn], settings.mistake(number)
    for attempt in range(_ATTEMPTS):
        # Evaluation seeds its starts without a spawn key, so they differ from recorded starts whatever the seeds are.
        key = (get_args(ScriptedTask).index(task), number, attempt)
        rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=key))
        episode = _run_expert(_env(task, settings.controller), settings, rng, mistake)
        if episode.metadata["success"] == (mistake is None):
            return episode
    raise SimulatorError(
        f"Episode {index} ({task}) did not end as scripted in {_ATTEMPTS} attempts.",
        "Lower --noise, --twist or --off-centre, or raise --min-pace.",
    )


def _run_expert(
    env: TabletopEnv, settings: RecordSettings, rng: np.random.Generator, mistake: str | None
) -> EpisodeData:
    start = env.sample_start(rng)
    env.reset(start)
    pace = rng.uniform(settings.min_pace, 1)
    twist = math.radians(rng.uniform(-settings.twist, settings.twist)) if settings.twist else 0.0
    x, y = rng.uniform(-1, 1, 2) * settings.off_centre / 1000 if settings.off_centre else (0.0, 0.0)
    expert = Expert(
        rng,
        noise=settings.noise,
        pace=pace,
        twist=twist,
        off_centre=(x, y),
        mistake=mistake,
        inserts=env.task.name == "insert",
    )
    rows: list[dict[str, Any]] = []
    reward = env.reward()
    while not expert.done and len(rows) < env.task.max_steps:
        state, poses = env.state(), env.object_poses()
        row = {
            "observation.state": state,
            "observation.joint_state": env.joint_state(),
            "observation.object_poses": poses,
            "action": expert.act(state, poses, reward),
            **{CAMERA_COLUMNS[camera]: env.render(camera, settings.image_size) for camera in settings.cameras},
        }
        if settings.noise or settings.twist or settings.off_centre:
            row["intended_action"] = expert.intended_action
        success = env.step(row["action"])
        reward = env.reward()
        rows.append({**row, "next.reward": np.float32(reward), "next.success": success})

    columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    if settings.object_state:
        parts = [columns["observation.state"], columns["observation.object_poses"]]
        columns["observation.state_with_objects"] = np.concatenate(parts, axis=1)
    frames = {CAMERA_COLUMNS[camera]: columns.pop(CAMERA_COLUMNS[camera]) for camera in settings.cameras}
    metadata = {
        "task_name": env.task.name,
        "scene": env.scene,
        "seed": settings.seed,
        "controller": env.controller,
        "success": env.success(),
        "failure": mistake,
        "start": start.to_json(),
    }
    return EpisodeData(env.task.text, columns, frames, metadata)
