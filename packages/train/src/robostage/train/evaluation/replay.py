"""Retimed demonstrations played open loop in the simulator: which speeds are physically possible at all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from robostage.core import open_dataset
from robostage.core.errors import DatasetError
from robostage.core.files import append_json_line, read_json_lines, write_json
from robostage.core.fingerprints import bytes_fingerprint, fingerprint, to_jsonable
from robostage.core.outputs import claim_output, read_versioned
from robostage.core.progress import Progress, say
from robostage.core.roles import choose_column
from robostage.train.checkpoint import migrations
from robostage.train.evaluation.scores import Outcome, Score, score
from robostage.train.evaluation.settings import ReplaySettings, worker_count
from robostage.train.evaluation.simulator import ACTION_WIDTH, EnvSpec, sim_package, simulator_versions
from robostage.train.evaluation.workers import Crash, EnvCache, Infer, run_jobs
from robostage.train.retime import Retimer, RetimeSettings

if TYPE_CHECKING:
    from robostage.sim import Start

REPLAYS_FOLDER = "replays"
REPLAY_FILE = "replay.json"
_VERSION = 1
# The arm lags its commands, so a demonstration that stops as it succeeds needs a moment more. These steps count.
_STILL_STEPS_AT_END = 10


@dataclass(frozen=True)
class ReplayResult:
    """The demonstrations of one task, on one controller, under one way of retiming. A start is an episode's number."""

    task: str
    controller: str
    retiming: RetimeSettings
    scores: Sequence[Score]
    outcomes: Sequence[Outcome]

    @property
    def title(self) -> str:
        return f"{self.task}, {self.controller} controller, {self.retiming.describe()}"


class _Demonstration(NamedTuple):
    number: int
    start: "Start"
    actions: np.ndarray


@dataclass(frozen=True, eq=False)
class _Playback:
    """A demonstration at one speed. `actions` are as the controller clips them, and `clipped` marks where it does."""

    spec: EnvSpec
    demonstration: _Demonstration
    speed: float
    actions: np.ndarray
    clipped: np.ndarray

    @cached_property
    def key(self) -> str:
        """Equal for playbacks that must end alike. It omits the controller, since those differ only in clipping."""
        origin = fingerprint([self.spec.task, self.demonstration.start, simulator_versions()])
        return bytes_fingerprint(origin.encode(), self.actions.tobytes())

    def run(self, envs: EnvCache, infer: Infer) -> dict[str, Any]:
        env = envs.get(self.spec)
        env.reset(self.demonstration.start)
        for steps, action in enumerate(self.actions, 1):
            if env.step(action):
                return {"success": True, "steps": steps}
        return {"success": False, "steps": len(self.actions)}

    def outcome(self, played: Mapping[str, Any]) -> Outcome:
        episode = self.spec.task, self.demonstration.number, self.speed
        if "crash" in played:
            return Outcome(*episode, crash=played["crash"])
        return Outcome(*episode, played["success"], played["steps"], int(self.clipped[: played["steps"]].sum()))


def replay_dataset(
    dataset: str | Path, out: str | Path, settings: ReplaySettings | None = None, *, workers: int | None = None
) -> list[ReplayResult]:
    """Replay `dataset` at each speed, and write the results to `out`/replay.json.

    `out` remembers every sequence of actions that was played, so a rerun with any settings plays only new ones.
    """
    settings, out = settings or ReplaySettings(), Path(out)
    tables = {}
    for task, demonstrations in _read_demonstrations(dataset, settings).items():
        controllers = settings.controllers or (sim_package().get_task(task).default_controller,)
        for controller, scheme in product(controllers, settings.schemes):
            spec, retiming = EnvSpec(task, controller, settings.libero_assets), settings.retiming(controller, scheme)
            tables[spec, retiming] = [one for demo in demonstrations for one in _retime(demo, spec, retiming, settings)]
    with claim_output(out):
        played = _play(chain(*tables.values()), out / "played.jsonl", workers)
        results = []
        for (spec, retiming), playbacks in tables.items():
            outcomes = [one.outcome(played[one.key]) for one in playbacks]
            results.append(ReplayResult(spec.task, spec.controller, retiming, score(outcomes), outcomes))
        content = {"dataset": str(dataset), "seed": settings.seed, "simulator": simulator_versions()}
        write_json(out / REPLAY_FILE, {"format_version": _VERSION, **content, "results": to_jsonable(results)})
    return results


def read_replay(path: Path) -> list[ReplayResult]:
    """The results in a replay.json."""
    try:
        results = []
        for saved in read_versioned(path, _VERSION)["results"]:
            outcomes = [Outcome(**one) for one in saved["outcomes"]]
            retiming = migrations.retime_settings(saved["retiming"])
            results.append(ReplayResult(saved["task"], saved["controller"], retiming, score(outcomes), outcomes))
        return results
    except (KeyError, TypeError) as error:
        raise DatasetError(f"{path} is damaged ({error!r}).", "Replay again to write it anew.") from error


def _read_demonstrations(dataset: str | Path, settings: ReplaySettings) -> dict[str, list[_Demonstration]]:
    """The successful episodes, by task."""
    source = open_dataset(dataset, episodes=settings.episodes)
    found: dict[str, list[_Demonstration]] = {}
    failed = 0
    for episode in source:
        task, start = sim_package().recorded_start(episode)
        if not episode.metadata.get("success", True):
            failed += 1
            continue
        actions = episode.column(choose_column(source, "action", settings.action_column, "--action-column"))
        if actions.shape[1:] != (ACTION_WIDTH,) or not len(actions) or not np.isfinite(actions).all():
            raise DatasetError(
                f"The actions of {episode} have the shape {actions.shape}, or are not all finite.",
                f"The simulator takes {ACTION_WIDTH} numbers a step. Leave that episode out with --episodes.",
            )
        found.setdefault(task, []).append(_Demonstration(episode.index, start, actions))
    if not found:
        raise DatasetError(f"{dataset} has no successful episode to replay.", "Use a dataset of demonstrations.")
    if failed:
        say(f"Leaving out {failed} episodes that failed when they were recorded.")
    return found


def _retime(
    demonstration: _Demonstration, spec: EnvSpec, retiming: RetimeSettings, settings: ReplaySettings
) -> Iterator[_Playback]:
    retimer, limit = Retimer(demonstration.actions, retiming), sim_package().tasks.action_limit(spec.controller)
    for speed in settings.speeds:
        actions = retimer.episode(speed, np.random.default_rng([settings.seed, demonstration.number])).actions
        pause = np.zeros((_STILL_STEPS_AT_END, ACTION_WIDTH), actions.dtype)
        pause[:, -1] = actions[-1, -1]
        actions = np.concatenate([actions, pause])
        clipped = (np.abs(actions[:, :-1]) > limit).any(axis=1)
        actions[:, :-1] = actions[:, :-1].clip(-limit, limit)
        yield _Playback(spec, demonstration, speed, actions, clipped)


def _play(needed: Iterable[_Playback], path: Path, workers: int | None) -> dict[str, Mapping[str, Any]]:
    playbacks: dict[str, _Playback] = {}
    for playback in needed:
        playbacks.setdefault(playback.key, playback)
    played: dict[str, Mapping[str, Any]] = {record["key"]: record for record in read_json_lines(path, growing=True)}
    to_play = [playback for key, playback in playbacks.items() if key not in played]
    with Progress("Replaying", len(playbacks), "episodes", done=len(playbacks) - len(to_play)) as progress:
        for playback, result in run_jobs(to_play, worker_count(workers)):
            if isinstance(result, Crash):
                played[playback.key] = {"crash": result.cause}  # not kept, so that a rerun tries it again
            else:
                played[playback.key] = {"key": playback.key, **result}
                append_json_line(path, played[playback.key])
            progress.advance()
    return played
