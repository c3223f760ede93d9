"""Finding a task's speed profile by replay: the fastest phases at which few demonstrations fail.

A plain replay drifts, and would fail a precise task at any other speed. So this one behaves as a policy does. Every few
steps it finds its place on the recorded path and steers back to that, and each such plan is a little off.
"""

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
from robostage.train.evaluation.hazards import Hazards
from robostage.train.evaluation.settings import SearchSettings, worker_count
from robostage.train.evaluation.simulator import ACTION_WIDTH, EnvSpec, sim_package
from robostage.train.evaluation.workers import Crash, EnvCache, Infer, is_physics_failure, run_jobs

if TYPE_CHECKING:
    from robostage.sim import Env, Start

_ROUNDS, _CHECKS = 30, 3  # replays of each demonstration, to fit and then to check each answer
_BACK_OFF = 1.5 ** np.arange(3, -10, -1)
_MOST_RISK = 0.6
_SPREAD = 0.35  # of the logarithm of the speeds that are tried, around the best so far
_AROUND_A_SWITCH = (-40, -26, -16, -9, -4, 0, 3, 6, 12)  # the steps at which a phase begins
_LONGEST_PHASE, _SHORTEST_PHASE = 30, 3
# An action of 1 moves the hand about a quarter of the way to its goal within a step.
_REALISED = 0.25 * np.array([0.05] * 3 + [0.5] * 3)
_METRES_FOR_A_FRAME = 5e-4  # how much nearer another frame must be than the planned one
_STEPS_PAST_THE_END = 10


@dataclass(frozen=True, eq=False)
class _Path:
    """A demonstration as it was executed, and the phase of each of its steps."""

    start: "Start"
    actions: np.ndarray
    phases: np.ndarray


@dataclass(frozen=True, eq=False)
class _Search:
    spec: EnvSpec
    paths: Sequence[_Path]
    phases: int
    retiming: RetimeSettings
    ceiling: float
    settings: SearchSettings

    def run(self, envs: EnvCache, infer: Infer) -> tuple[list[float], int, int]:
        """Each phase's speed, and how many replays succeed at 1x and at those speeds."""
        env, rng = envs.get(self.spec), np.random.default_rng(0)
        replays = [_Replay(env, path, self.retiming, self.settings) for path in self.paths]
        until_success = np.concatenate([replay.phases_until_success for replay in replays])
        lengths = np.bincount(until_success, minlength=self.phases) / len(replays)
        speeds = np.ones(self.phases)
        if (at_1x := sum(replay.succeeds(speeds, rng) for replay in replays)) < len(replays) / 2:
            return speeds.tolist(), at_1x, at_1x

        tried, succeeded, centre = [], [], np.full(self.phases, self.ceiling**0.5)
        for _ in range(_ROUNDS):
            for replay in replays:
                tried.append((centre * np.exp(_SPREAD * rng.standard_normal(self.phases))).clip(1, self.ceiling))
                succeeded.append(replay.succeeds(tried[-1], rng))
            hazards = Hazards.fitted(np.array(tried), np.array(succeeded), 1 - at_1x / len(replays))
            centre = hazards.fastest(lengths, self.ceiling, self.settings.risk)
        # The fit is better at sharing risk out than at its total, so that is lowered until fresh replays bear it out.
        for risk in np.minimum(self.settings.risk * _BACK_OFF, _MOST_RISK):
            centre = hazards.fastest(lengths, self.ceiling, risk)
            at_last = sum(replay.succeeds(centre, rng) for replay in replays * _CHECKS) / _CHECKS
            if at_1x - at_last <= self.settings.risk * len(replays):
                break
        # A phase that comes after the success is never tested, and takes the speed of the last that was.
        last = np.flatnonzero(lengths >= 1)[-1]
        centre[last:] = centre[last]
        return centre.round(2).tolist(), at_1x, round(at_last)


class _Replay:
    def __init__(self, env: "Env", path: _Path, retiming: RetimeSettings, settings: SearchSettings) -> None:
        self._env, self._path, self._settings = env, path, settings
        self._retimer = Retimer(path.actions, retiming)
        self._grips = np.cumsum(np.diff(path.actions[:, -1], prepend=path.actions[0, -1]) != 0)
        env.reset(path.start)
        poses, successes = [], []
        for action in path.actions:
            poses.append(env.state()[:6])
            successes.append(env.step(action))
        self.phases_until_success = path.phases[: 1 + np.argmax([*successes, True])]
        self._poses = np.array(poses)

    def succeeds(self, speeds: np.ndarray, rng: np.random.Generator) -> bool:
        try:
            return self._follow(speeds[self._path.phases], rng)
        except RobostageError as error:
            if not is_physics_failure(error):
                raise
            return False

    def _follow(self, speeds: np.ndarray, rng: np.random.Generator) -> bool:
        env, steps, frame = self._env, self._settings.replan_steps, 0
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
        if at_1x < (replays := len(search.paths)) / 2:
            raise DatasetError(
                f"Only {at_1x} of {replays} demonstrations of {search.spec.task} succeed when replayed at 1x.",
                "Lower --aim-error, or leave out --search and mark the precise spans in `robostage review`.",
            )
        say(f"{search.spec.task}: of {replays} replays, {at_1x} succeed at 1x, and {at_last} with the profile.")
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
        paths.append(_Path(start, executed, np.searchsorted(edges, steps, side="right") - 1))
    controller = "stock" if profiler.retiming.action_limit else "widened"
    spec = EnvSpec(task, controller, settings.libero_assets)
    return _Search(spec, paths, len(edges) - 1, profiler.retiming, demos.config.max_speed or 1, settings), (
        example,
        edges,
    )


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
