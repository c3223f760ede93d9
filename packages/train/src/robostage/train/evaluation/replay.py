"""Retimed demonstrations played open loop in the simulator: which speeds are physically possible at all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robostage.core import open_dataset
from robostage.core.errors import DatasetError
from robostage.core.files import exclusive, write_json
from robostage.core.fingerprints import bytes_fingerprint, fingerprint, to_jsonable
from robostage.core.progress import Progress, say
from robostage.core.roles import choose_column
from robostage.train.evaluation.journal import FORMAT_VERSION, Journal, read_journal, read_versioned
from robostage.train.evaluation.pool import Ask, Crash, run_jobs
from robostage.train.evaluation.scores import Outcome, Score, score
from robostage.train.evaluation.settings import ReplaySettings, worker_count
from robostage.train.evaluation.simulator import ACTION_WIDTH, Scene, Simulator, sim_package, simulator_versions
from robostage.train.retime import Retimer, RetimeSettings

if TYPE_CHECKING:
    from robostage.sim import Start

REPLAYS_FOLDER = "replays"
REPLAY_FILE = "replay.json"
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


@dataclass(frozen=True)
class _Demonstration:
    number: int
    task: str
    start: "Start"
    actions: np.ndarray


@dataclass(frozen=True, eq=False)
class _Playback:
    key: str
    scene: Scene
    start: "Start"
    actions: np.ndarray

    def run(self, simulator: Simulator, ask: Ask) -> dict[str, Any]:
        env = simulator.env(self.scene)
        env.reset(self.start)
        for steps, action in enumerate(self.actions, 1):
            if env.step(action):
                return {"success": True, "steps": steps}
        return {"success": False, "steps": len(self.actions)}


@dataclass
class _Trial:
    """One row of the table, as the playbacks that it needs: (episode, speed, playback's key, the clipped steps)."""

    task: str
    controller: str
    retiming: RetimeSettings
    plays: list[tuple[int, float, str, np.ndarray]] = field(default_factory=list)

    def result(self, played: Mapping[str, Mapping[str, Any]]) -> ReplayResult:
        outcomes = []
        for number, speed, key, clipped in self.plays:
            record = played[key]
            if "crash" in record:
                outcomes.append(Outcome(self.task, number, speed, crash=record["crash"]))
            else:
                steps = record["steps"]
                outcomes.append(Outcome(self.task, number, speed, record["success"], steps, int(clipped[:steps].sum())))
        return ReplayResult(self.task, self.controller, self.retiming, score(outcomes), outcomes)


def replay_dataset(
    dataset: str | Path, out: str | Path, settings: ReplaySettings | None = None, *, workers: int | None = None
) -> list[ReplayResult]:
    """Replay `dataset` at each speed, and write the results to `out`/replay.json.

    `out` remembers every sequence of actions that was played, so a rerun with any settings plays only new ones.
    """
    settings, out = settings or ReplaySettings(), Path(out)
    demonstrations = _read_demonstrations(dataset, settings)
    playbacks: dict[str, _Playback] = {}
    trials = list(_plan(demonstrations, settings, playbacks))
    with exclusive(out / ".lock", f"the replay in {out}"):
        played = _play(playbacks, out / "played.jsonl", workers)
        results = [trial.result(played) for trial in trials]
        content = {"dataset": str(dataset), "seed": settings.seed, "simulator": simulator_versions()}
        write_json(out / REPLAY_FILE, {"format_version": FORMAT_VERSION, **content, "results": to_jsonable(results)})
    return results


def read_replay(path: Path) -> list[ReplayResult]:
    """The results in a replay.json."""
    try:
        results = []
        for saved in read_versioned(path)["results"]:
            outcomes, retiming = [Outcome(**one) for one in saved["outcomes"]], RetimeSettings(**saved["retiming"])
            results.append(ReplayResult(saved["task"], saved["controller"], retiming, score(outcomes), outcomes))
        return results
    except (KeyError, TypeError) as error:
        raise DatasetError(f"{path} is damaged ({error!r}).", "Replay again to write it anew.") from error


def _read_demonstrations(dataset: str | Path, settings: ReplaySettings) -> list[_Demonstration]:
    source = open_dataset(dataset, episodes=settings.episodes)
    found, failed = [], 0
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
        found.append(_Demonstration(episode.index, task, start, actions))
    if not found:
        raise DatasetError(f"{dataset} has no successful episode to replay.", "Use a dataset of demonstrations.")
    if failed:
        say(f"Leaving out {failed} episodes that failed when they were recorded.")
    return found


def _plan(
    demonstrations: Sequence[_Demonstration], settings: ReplaySettings, playbacks: dict[str, _Playback]
) -> Iterator[_Trial]:
    """The table's rows. Each distinct playback that they need is added to `playbacks`."""
    sim = sim_package()
    for task in dict.fromkeys(demonstration.task for demonstration in demonstrations):
        controllers = settings.controllers or (sim.get_task(task).default_controller,)
        for controller, scheme in product(dict.fromkeys(controllers), dict.fromkeys(settings.schemes)):
            trial = _Trial(task, controller, settings.retiming(controller, scheme))
            scene, limit = Scene(task, controller, settings.libero_assets), sim.tasks.action_limit(controller)
            for demonstration in (one for one in demonstrations if one.task == task):
                retimer = Retimer(demonstration.actions, trial.retiming)
                origin = fingerprint([task, demonstration.start, simulator_versions()]).encode()
                for speed in settings.speeds:
                    rng = np.random.default_rng([settings.seed, demonstration.number])
                    actions, clipped = _as_played(retimer.episode(speed, rng).actions, limit)
                    # The controllers differ only in where they clip, so clipped actions alone decide the episode.
                    key = bytes_fingerprint(origin, actions.tobytes())
                    playbacks.setdefault(key, _Playback(key, scene, demonstration.start, actions))
                    trial.plays.append((demonstration.number, speed, key, clipped))
            yield trial


def _as_played(actions: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """What the controller makes of `actions` and a pause after them, and which steps it clipped."""
    pause = np.zeros((_STILL_STEPS_AT_END, ACTION_WIDTH), actions.dtype)
    pause[:, -1] = actions[-1, -1]
    played = np.concatenate([actions, pause])
    clipped = (np.abs(played[:, :-1]) > limit).any(axis=1)
    played[:, :-1] = played[:, :-1].clip(-limit, limit)
    return played, clipped


def _play(playbacks: Mapping[str, _Playback], path: Path, workers: int | None) -> dict[str, Mapping[str, Any]]:
    journal = Journal(path)
    played: dict[str, Mapping[str, Any]] = {record["key"]: record for record in read_journal(path)}
    to_play = [playback for key, playback in playbacks.items() if key not in played]
    with Progress("Replaying", len(playbacks), "episodes", done=len(playbacks) - len(to_play)) as progress:
        for playback, result in run_jobs(to_play, worker_count(workers)):
            if isinstance(result, Crash):
                played[playback.key] = {"crash": result.cause}  # not kept, so that a rerun tries it again
            else:
                played[playback.key] = {"key": playback.key, **result}
                journal.append(played[playback.key])
            progress.advance()
    return played
