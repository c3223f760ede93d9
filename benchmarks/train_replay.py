"""Retimed demonstrations replayed in the simulator: `anchored` beside the published `blocks`, on both controllers.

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
from robostage.core import open_dataset
from robostage.sim import RecordSettings, record
from robostage.train.evaluation import ReplaySettings, replay_dataset
from robostage.train.evaluation.tables import brief_cell
from robostage.train.retime import Retimer, RetimeSettings

_TASKS = ("lift", "pick_place")
_TABLE_SEED, _VARIANTS_SEED = 2001, 1002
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
        yield [dwell, catch_up, limit or "none", *(brief_cell(score) for one in results for score in one.scores[1:])]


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
