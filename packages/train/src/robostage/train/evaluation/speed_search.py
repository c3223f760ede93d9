"""Finding a task's speed profile by replay: each phase is sped up until the demonstrations begin to fail.

A plain replay drifts, and would fail a precise task at any other speed. So this one behaves as a policy does. Every few
steps it finds its place on the recorded path and steers back to that, and each such plan is a little off.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial.transform import Rotation

from robostage.core.episodes import evenly_spread
from robostage.core.errors import DatasetError, RobostageError
from robostage.core.labels.trimming import TrimmedEpisode
from robostage.core.progress import say, track
from robostage.core.retime.profile_file import SearchedProfile
from robostage.core.retime.profiles import Profiler, Span
from robostage.core.retime.retimer import Retimer
from robostage.core.retime.settings import RetimeSettings
from robostage.core.retime.warping import matching_steps
from robostage.core.roles import choose_column
from robostage.train.data.demonstrations import Demonstration, Demonstrations
from robostage.train.data.profiles import profiler_of
from robostage.train.evaluation.settings import SearchSettings, worker_count
from robostage.train.evaluation.simulator import ACTION_WIDTH, EnvSpec, sim_package
from robostage.train.evaluation.workers import Crash, EnvCache, Infer, is_physics_failure, run_jobs

if TYPE_CHECKING:
    from robostage.sim import Env, Start

_LEVELS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
_AROUND_A_SWITCH = (-40, -26, -16, -9, -4, 0, 3, 6, 12)  # the steps at which a phase begins
_LONGEST_PHASE, _SHORTEST_PHASE = 30, 3
_MAY_FAIL = 0.07  # beyond those that fail at 1x
# An action of 1 moves the hand about a quarter of the way to its goal within a step.
_REALISED = 0.25 * np.array([0.05] * 3 + [0.5] * 3)
_METRES_FOR_A_FRAME = 5e-4  # how much nearer another frame must be than the planned one
_STEPS_PAST_THE_END = 10


@dataclass(frozen=True, eq=False)
class _Path:
    """A demonstration as it was executed, and the phase of each of its steps."""

    number: int
    start: "Start"
    actions: np.ndarray
    phases: np.ndarray


@dataclass(frozen=True, eq=False)
class _Search:
    spec: EnvSpec
    paths: Sequence[_Path]
    retiming: RetimeSettings
    ceiling: float
    settings: SearchSettings

    def run(self, envs: EnvCache, infer: Infer) -> tuple[list[float], int, int]:
        """Each phase's speed, and how many replays succeed at 1x and at those speeds."""
        env, speeds = envs.get(self.spec), np.ones(1 + max(path.phases.max() for path in self.paths))
        replays = [_Replay(env, path, self.retiming, self.settings) for path in self.paths]
        sound = [replay for replay in replays if replay.succeeds(speeds)]
        allowed = int(_MAY_FAIL * len(sound))
        if len(sound) < len(replays) / 2:
            return speeds.tolist(), len(sound), len(sound)

        def holds(trial: np.ndarray) -> bool:
            failures = (replay for replay in sound if not replay.succeeds(trial))
            return len(list(itertools.islice(failures, allowed + 1))) <= allowed

        # Long phases go first, since the few failures that are allowed buy the most time there.
        rising = np.argsort(-np.bincount(np.concatenate([path.phases for path in self.paths]))).tolist()
        for level in dict.fromkeys(min(level, self.ceiling) for level in _LEVELS[1:]):
            for phase in list(rising):
                trial = np.where(np.arange(len(speeds)) == phase, level, speeds)
                if holds(trial):
                    speeds = trial
                else:
                    rising.remove(phase)
        return speeds.tolist(), len(sound), sum(replay.succeeds(speeds) for replay in sound)


class _Replay:
    def __init__(self, env: "Env", path: _Path, retiming: RetimeSettings, settings: SearchSettings) -> None:
        self._env, self._path, self._settings = env, path, settings
        self._retimer = Retimer(path.actions, retiming)
        self._grips = np.cumsum(np.diff(path.actions[:, -1], prepend=path.actions[0, -1]) != 0)
        env.reset(path.start)
        poses = []
        for action in path.actions:
            poses.append(env.state()[:6])
            env.step(action)
        self._poses = np.array(poses)
        self._outcome = functools.cache(self._play)

    def succeeds(self, speeds: np.ndarray) -> bool:
        return self._outcome(tuple(speeds.tolist()))

    def _play(self, speeds: tuple[float, ...]) -> bool:
        try:
            return self._follow(np.array(speeds)[self._path.phases])
        except RobostageError as error:
            if not is_physics_failure(error):
                raise
            return False

    def _follow(self, speeds: np.ndarray) -> bool:
        env, steps, frame = self._env, self._settings.replan_steps, 0
        rng = np.random.default_rng(self._path.number)
        env.reset(self._path.start)
        while frame < len(speeds):
            chunk, pose = self._retimer.chunk(frame, speeds, steps), env.state()[:6]
            turn = Rotation.from_rotvec(self._poses[frame, 3:]) * Rotation.from_rotvec(pose[3:]).inv()
            actions = chunk.actions.astype(np.float64)
            actions[:, :6] += np.append(self._poses[frame, :3] - pose[:3], turn.as_rotvec()) / _REALISED / steps
            size = np.linalg.norm(actions[:, :3], axis=1, keepdims=True)
            actions[:, :3] += self._settings.aim_error * size * rng.standard_normal(3)
            if any(env.step(action) for action in actions):
                return True
            frame = self._place(frame, max(round(chunk.times[-1]), frame + 1))
        still = np.append(np.zeros(ACTION_WIDTH - 1), self._path.actions[-1, -1])
        return any(env.step(still) for _ in range(_STEPS_PAST_THE_END))

    def _place(self, before: int, planned: int) -> int:
        """The frame that the hand is nearest to, among those with the gripper as it was last told."""
        if planned >= len(self._poses):
            return planned
        frames = np.arange(before + 1, planned + 1)
        frames = frames[self._grips[frames - 1] == self._grips[planned - 1]]
        distances = np.linalg.norm(self._poses[frames, :3] - self._env.state()[:3], axis=1)
        return int(frames[(distances + _METRES_FOR_A_FRAME * (planned - frames)).argmin()])


def search_profiles(
    demos: Demonstrations, settings: SearchSettings, workers: int | None = None
) -> list[SearchedProfile]:
    """One profile for each task of `demos`, which must hold the simulator's starting states."""
    profiler, by_task = profiler_of(demos), dict[str, list[Demonstration]]()
    for episode in demos.episodes:
        handle = demos.handle(episode.number)
        if handle.metadata.get("success", True) and not isinstance(handle, TrimmedEpisode):
            by_task.setdefault(episode.prompt, []).append(episode)
    if not by_task:
        raise DatasetError(f"{demos.source.path} has no whole, successful episode to replay.", "Use demonstrations.")
    searches = dict(_plan(demos, profiler, episodes, settings) for episodes in by_task.values())
    found = []
    results = run_jobs(list(searches), min(worker_count(workers), len(searches)) if len(searches) > 1 else 0)
    for search, result in track(results, "Searching", len(searches), "tasks"):
        if isinstance(result, Crash):
            raise RobostageError(f"The simulator crashed in {search.spec.task}. {result.cause}", "Try fewer --workers.")
        (speeds, at_1x, at_last), (example, edges) = result, searches[search]
        if at_1x < len(search.paths) / 2:
            raise DatasetError(
                f"Only {at_1x} of {len(search.paths)} demonstrations of {search.spec.task} succeed when replayed at 1x.",
                "Lower --aim-error, or leave out --search and mark the precise spans in `robostage review`.",
            )
        say(
            f"{search.spec.task}: of {len(search.paths)} replays, {at_1x} succeed at 1x, and {at_last} with the profile."
        )
        spans = [Span(*edge, speed) for edge, speed in zip(itertools.pairwise(edges), speeds, strict=True)]
        found.append(SearchedProfile(example.number, len(example.actions), spans))
    return sorted(found, key=lambda profile: profile.episode)


def _plan(
    demos: Demonstrations, profiler: Profiler, episodes: Sequence[Demonstration], settings: SearchSettings
) -> tuple[_Search, tuple[Demonstration, list[int]]]:
    chosen = [episodes[place] for place in evenly_spread(len(episodes), settings.replays)]
    example = sorted(chosen, key=lambda episode: len(episode.actions))[len(chosen) // 2]
    edges = _phase_edges(len(example.actions), profiler.switches(example.actions))
    features, paths = profiler.features(example.states, example.actions), []
    for episode in chosen:
        handle = demos.handle(episode.number)
        task, start = sim_package().recorded_start(handle)
        executed = handle.column(choose_column(handle.source, "action", None, "--data.action-column"))
        steps, _ = matching_steps(profiler.features(episode.states, episode.actions), features)
        paths.append(_Path(episode.number, start, executed, np.searchsorted(edges, steps, side="right") - 1))
    controller = "stock" if profiler.retiming.action_limit else "widened"
    spec = EnvSpec(task, controller, settings.libero_assets)
    return _Search(spec, paths, profiler.retiming, demos.config.max_speed or 1, settings), (example, edges)


def _phase_edges(length: int, switches: Sequence[int]) -> list[int]:
    """Phases are short near a gripper's switch, where a task is most likely to need care."""
    edges = {0, length, *switches}
    for offset in sorted(_AROUND_A_SWITCH, key=abs):
        for before, switch, after in zip([0, *switches], switches, [*switches[1:], length], strict=False):
            if (
                before < (edge := switch + offset) < after
                and min(abs(edge - each) for each in edges) >= _SHORTEST_PHASE
            ):
                edges.add(edge)
    parts = (
        np.linspace(start, end, 2 + (end - start - 1) // _LONGEST_PHASE)
        for start, end in itertools.pairwise(sorted(edges))
    )
    return sorted({round(edge) for part in parts for edge in part})
