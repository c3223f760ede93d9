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
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError, choices_hint
from robostage.core.files import exclusive
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress
from robostage.core.writers import EpisodeData, LeRobotWriter
from robostage.sim.errors import SimulatorError
from robostage.sim.tasks import CAMERAS, CONTROL_HZ, IMAGE_SIZES, MISTAKES, OWN_TASKS, action_limit

if TYPE_CHECKING:
    from robostage.sim.tabletop import TabletopEnv

CAMERA_COLUMNS = {"agent": "observation.images.image", "wrist": "observation.images.wrist_image"}
_SCRIPT_VERSION = 1  # raise it whenever the same settings would give other episodes
_ATTEMPTS = 20
_EPISODES_PER_WORKER = 8  # a worker takes about as long to start as to record this many


@dataclass(frozen=True)
class RecordSettings:
    """What to record. The tasks take turns, and an episode does not depend on how many there are."""

    tasks: tuple[str, ...] = tuple(OWN_TASKS)
    episodes: int = 50  # of each task
    seed: int = 0
    cameras: tuple[str, ...] = CAMERAS
    image_size: int = 256
    controller: str = "widened"
    noise: float = 0.0  # the hand's tremor at full speed, in action units
    twist: float = 0.0  # each episode's hand reaches the cube askew by up to about this many degrees
    off_centre: float = 0.0  # and up to this many millimetres from its centre, along x and along y
    min_pace: float = 1.0  # each episode's top speed is drawn between this share of the usual one and all of it
    failure_rate: float = 0.0  # the share of episodes with a scripted mistake
    mistakes: tuple[str, ...] = MISTAKES
    object_state: bool = False  # also store the state and the objects' poses as one column, for a policy to read
    video: bool = True
    crf: int = 23
    keyframe_interval: int = 10

    def __post_init__(self) -> None:
        for kind, known in (("tasks", OWN_TASKS), ("cameras", CAMERAS), ("mistakes", MISTAKES)):
            names = tuple(dict.fromkeys(getattr(self, kind)))
            object.__setattr__(self, kind, names)
            for name in names or ([] if kind == "cameras" else [""]):
                if name not in known:
                    raise SettingsError(f"{name!r} is not among the {kind} of a recording.", choices_hint(name, known))
        action_limit(self.controller)
        ranges = {
            "episodes": (1, 1_000_000),
            "seed": (0, 2**32 - 1),
            "image_size": (IMAGE_SIZES[0], IMAGE_SIZES[-1]),
            "noise": (0, 0.5),
            "twist": (0, 30),
            "off_centre": (0, 15),
            "min_pace": (0.4, 1),
            "failure_rate": (0, 1),
            "crf": (0, 51),
            "keyframe_interval": (1, 1000),
        }
        for name, (low, high) in ranges.items():
            if not low <= getattr(self, name) <= high:
                raise SettingsError(f"--{name.replace('_', '-')} is {getattr(self, name)}.", f"Choose {low} to {high}.")
        if self.video and self.cameras and self.image_size % 2:
            raise SettingsError(
                f"Video cannot be {self.image_size} pixels wide.", "Choose an even size, or --no-video."
            )

    @classmethod
    def rollouts(cls, **changes: Any) -> Self:
        """Episodes like a half-trained policy's: shaky, of uneven pace, and more often failed than not."""
        clumsy: dict[str, Any] = {"noise": 0.2, "min_pace": 0.6, "failure_rate": 0.75}
        return cls(**(clumsy | changes))

    def mistake(self, number: int) -> str | None:
        """The mistake in a task's episode of that number. Mistakes are evenly spaced and their kinds take turns."""
        before, after = (math.floor(count * self.failure_rate + 1e-9) for count in (number, number + 1))
        return self.mistakes[before % len(self.mistakes)] if after > before else None


def record(out: str | Path, settings: RecordSettings, *, workers: int | None = None) -> Path:
    """Write a LeRobot v2.1 dataset at `out`. Run it again to finish a stopped recording, or to add episodes."""
    out = Path(out)
    total = settings.episodes * len(settings.tasks)
    if workers is not None and workers < 0:
        raise SettingsError(f"--workers is {workers}.", "Choose 0 or more.")
    if settings.cameras:
        from robostage.sim.rendering import check_renderer

        check_renderer()
    storage = {name: getattr(settings, name) for name in ("video", "crf", "keyframe_interval")}
    content = {name: value for name, value in asdict(settings).items() if name not in ("episodes", *storage)}
    with exclusive(out / ".lock", str(out)):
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
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent) as pool:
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


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and exit if it is killed."""

    def wait() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


@functools.cache
def _env(task: str, controller: str) -> "TabletopEnv":
    from robostage.sim.tabletop import TABLETOP_ENVS

    return TABLETOP_ENVS[task](OWN_TASKS[task], controller, IMAGE_SIZES[0])


def record_episode(settings: RecordSettings, index: int) -> EpisodeData:
    """The recording's episode of that index. One that does not end as it was scripted to is drawn again."""
    number, turn = divmod(index, len(settings.tasks))
    task, mistake = settings.tasks[turn], settings.mistake(number)
    for attempt in range(_ATTEMPTS):
        # The spawn key keeps these starts apart from an evaluation's, whatever the two seeds are.
        key = (list(OWN_TASKS).index(task), number, attempt)
        rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=key))
        episode = _perform(_env(task, settings.controller), settings, rng, mistake)
        if episode.metadata["success"] == (mistake is None):
            return episode
    raise SimulatorError(
        f"Episode {index} ({task}) did not end as scripted in {_ATTEMPTS} attempts.",
        "Lower --noise, --twist or --off-centre, or raise --min-pace.",
    )


def _perform(
    env: "TabletopEnv", settings: RecordSettings, rng: np.random.Generator, mistake: str | None
) -> EpisodeData:
    from robostage.sim.expert import Expert

    start = env.draw_start(rng)
    env.reset(start)
    pace = rng.uniform(settings.min_pace, 1)
    twist = math.radians(rng.uniform(-settings.twist, settings.twist)) if settings.twist else 0.0
    x, y = rng.uniform(-1, 1, 2) * settings.off_centre / 1000 if settings.off_centre else (0.0, 0.0)
    expert = Expert(rng, noise=settings.noise, pace=pace, twist=twist, off_centre=(x, y), mistake=mistake)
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
