"""Retimed demonstrations replayed in the simulator: `anchored` beside the published `blocks`, on both controllers.

The first table gives the action limit to `anchored` alone, so the second gives it to both schemes and to neither.
`--variants` adds the table from which the dwell and the catch-up were chosen, on other demonstrations. With `--out`,
a stopped run resumes.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import hardware, print_table
from robostage.core import Episode, open_dataset
from robostage.sim import Env, RecordSettings, make_env, record, recorded_start
from robostage.train.evaluation import Outcome, ReplaySettings, replay_dataset, score
from robostage.train.evaluation.tables import brief_cell
from robostage.train.retime import Retimer, RetimeSettings, retime_episode

_TASKS = ("lift", "pick_place")
_TABLE_SEED, _VARIANTS_SEED = 2001, 1002
_STILL_STEPS = 10  # after the last action, as in `train replay`
_VARIANT_SPEEDS = (2.0, 2.5, 3.0)
_VARIANTS = [(0, 0.0, None), (4, 0.15, None), (8, 0.0, None), (8, 0.15, None), (8, 0.25, None), (8, 0.15, 2.0)]


def _recorded(folder: Path, episodes: int, seed: int, noise: float, workers: int | None) -> Path:
    path = folder / f"demos-{episodes}-{seed}-{noise:g}"
    record(path, RecordSettings(tasks=_TASKS, episodes=episodes, cameras=(), seed=seed, noise=noise), workers=workers)
    return path


def _variant_rows(dataset: Path, folder: Path, workers: int | None) -> Iterator[list[object]]:
    for dwell, catch_up, limit in _VARIANTS:
        changes = {"gripper_dwell": dwell, "catch_up": catch_up, "action_limit": limit}
        results = replay_dataset(dataset, folder, ReplaySettings(_VARIANT_SPEEDS, changes=changes), workers=workers)
        yield [dwell, catch_up, limit or "none", *(brief_cell(cell) for one in results for cell in one.scores[1:])]


def _retimed(actions: np.ndarray, scheme: str, limit: float | None, rng: np.random.Generator) -> np.ndarray:
    """`actions` at 2x. `blocks` has no limit of its own, so its steps that exceed one are slowed afterwards."""
    settings = RetimeSettings.for_controller("stock", scheme=scheme, action_limit=limit)
    faster = Retimer(actions, settings).episode(2, rng).actions
    return retime_episode(faster, 1, action_limit=limit) if scheme == "blocks" and limit else faster


def _like_for_like(dataset: Path) -> Iterator[list[object]]:
    episodes = list(open_dataset(dataset))
    for task in _TASKS:
        own = [episode for episode in episodes if recorded_start(episode)[0] == task]
        with make_env(task, controller="stock") as env:

            def play(episode: Episode, speed: float, actions: np.ndarray, env: Env = env) -> Outcome:
                env.reset(recorded_start(episode)[1])
                pause = np.tile([0, 0, 0, 0, 0, 0, actions[-1, -1]], (_STILL_STEPS, 1))
                played = enumerate(np.concatenate([actions, pause]), 1)
                steps = next((step for step, action in played if env.step(action)), 0)
                return Outcome(env.task.name, episode.index, speed, steps > 0, steps)

            at_1x = [play(episode, 1, episode.column("action")) for episode in own]
            for limit in (1.0, None):
                cells = []
                for scheme in ("anchored", "blocks"):
                    at_2x = [
                        play(
                            one, 2, _retimed(one.column("action"), scheme, limit, np.random.default_rng([0, one.index]))
                        )
                        for one in own
                    ]
                    cells.append(brief_cell(score(at_1x + at_2x)[1]))
                yield [task, limit or "none", *cells]


def _microseconds_a_chunk(episodes: Sequence[np.ndarray], settings: RetimeSettings) -> float:
    retimers, rng = [Retimer(actions, settings) for actions in episodes], np.random.default_rng(0)
    began = time.process_time()
    for retimer in retimers:
        for start in range(retimer.length):
            retimer.chunk(start, 1.5, 10, rng)
    return (time.process_time() - began) / sum(map(len, episodes)) * 1e6


def _run(folder: Path, options: argparse.Namespace) -> None:
    dataset = _recorded(folder, options.episodes, _TABLE_SEED, options.noise, options.workers)
    episodes = [episode.column("action") for episode in open_dataset(dataset)]
    peaks, lengths = [np.abs(actions[:, :6]).max() for actions in episodes], list(map(len, episodes))
    print(f"{hardware()}; {min(lengths)} to {max(lengths)} steps; peak action {min(peaks):.2f} to {max(peaks):.2f}")

    settings = ReplaySettings(controllers=("widened", "stock"), schemes=("anchored", "blocks"))
    print_table(
        "Replayed demonstrations that succeed, and their realised speed",
        ["Task", "Controller", "Scheme", *(f"{speed:g}x" for speed in settings.speeds)],
        [
            [result.task, result.controller, result.retiming.scheme, *map(brief_cell, result.scores)]
            for result in replay_dataset(dataset, folder, settings, workers=options.workers)
        ],
    )
    print_table(
        "At 2x on the stock controller, with the same action limit on both sides",
        ["Task", "Action limit", "anchored", "blocks"],
        list(_like_for_like(dataset)),
    )
    print_table(
        "Retiming a chunk of 10 steps at 1.5x",
        ["Scheme", "Microseconds"],
        [
            [scheme, round(_microseconds_a_chunk(episodes, settings.retiming("stock", scheme)))]
            for scheme in settings.schemes
        ],
    )
    if options.variants:
        print_table(
            "Variants of anchored on the widened controller, on demonstrations with a tremor",
            ["Dwell", "Catch-up", "Limit", *(f"{task} {speed:g}x" for task in _TASKS for speed in _VARIANT_SPEEDS)],
            list(_variant_rows(_recorded(folder, 10, _VARIANTS_SEED, 0.15, options.workers), folder, options.workers)),
        )


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=40, help="demonstrations of each task")
    parser.add_argument("--noise", type=float, default=0.0, help="the operator's tremor, in action units")
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, help="keep the recordings and results here")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        _run(options.out or Path(scratch), options)


if __name__ == "__main__":
    import sys

    main(sys.argv[1:])
