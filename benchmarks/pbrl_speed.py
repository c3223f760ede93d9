"""The cost of `orca` beside its bare matrix product, and of building pairs beside copying each one's segments."""

import random
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.common import hardware, print_table
from robostage.pbrl import PbrlLowdimDataset, ReplayBuffer
from robostage.pbrl.scorers import SCORERS, Features, curves_on_threads
from robostage.pbrl.settings import MOST_FRAMES

LENGTH = 100


def seconds(work: Callable[[], object], repeats: int = 2) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(repeats))


def peak_megabytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def orca_speed(rng: np.random.Generator) -> None:
    def videos(count: int, shortest: int, longest: int) -> list[Features]:
        return [Features(rng.random((frames, 512), np.float32)) for frames in rng.integers(shortest, longest, count)]

    episodes, references = videos(500, 100, 200), videos(40, 80, 120)
    all_episodes, all_references = (np.concatenate([video.pooled for video in part]) for part in (episodes, references))
    # In large blocks and into one buffer, which is the product at its fastest.
    out = np.empty((2048, len(all_references)), np.float32)

    def product() -> None:
        for start in range(0, len(all_episodes), len(out)):
            block = all_episodes[start : start + len(out)]
            np.matmul(block, all_references.T, out=out[: len(block)])

    def orca() -> list[np.ndarray]:
        return list(curves_on_threads(SCORERS["orca"](references), ((episode, None) for episode in episodes)))

    bare, ours = seconds(product), seconds(orca)
    print_table(
        "orca on 500 episodes of 100-200 frames and 40 references of 80-120, with 512 features",
        ["bare product, s", "orca, s", "ratio"],
        [[bare, ours, ours / bare]],
    )


def copy_each_pair(buffer: ReplayBuffer, count: int) -> list[np.ndarray]:
    """The plain way: slice and sum each segment in turn, and keep all the slices."""
    generator, kept = random.Random(42), {"obs": [], "action": [], "votes": []}
    for _ in range(2 * count):
        episode = buffer.get_episode(generator.randrange(len(buffer)))
        start = generator.randint(0, len(episode["obs"]) - LENGTH)
        for key in ("obs", "action"):
            kept[key].append(episode[key][start : start + LENGTH])
        kept["votes"].append(sum(0.999**step * value for step, value in enumerate(episode["reward"][start:][:LENGTH])))
    return [np.stack(parts) for parts in kept.values()]


def pair_speed(rng: np.random.Generator) -> None:
    widths = {"obs": (23,), "action": (10,), "reward": ()}  # robomimic's Can
    buffer = ReplayBuffer(
        {key: rng.random((steps, *width), np.float32) for key, width in widths.items()}
        for steps in rng.integers(LENGTH, 400, 200)
    )
    ours = partial(PbrlLowdimDataset, buffer, buffer, sequence_length=LENGTH)
    cases = [
        ("copying each pair", 20_000, partial(copy_each_pair, buffer, 20_000)),
        ("PbrlLowdimDataset", 20_000, partial(ours, num_queries=20_000)),
        ("PbrlLowdimDataset", 200_000, partial(ours, num_queries=200_000)),
    ]
    print_table(
        f"Pairs with L = {LENGTH}",
        ["", "pairs", "seconds", "peak MB beyond the episodes"],
        [[name, f"{count:,}", seconds(work), peak_megabytes(work)] for name, count, work in cases],
    )


def longest_episodes(rng: np.random.Generator) -> None:
    episode, reference = (Features(rng.random((MOST_FRAMES, 512), np.float32)) for _ in range(2))
    peak = peak_megabytes(lambda: SCORERS["dtw"]([reference]).curves(episode))
    print_table(
        f"dtw on an episode and a reference of {MOST_FRAMES:,} frames each",
        ["peak MB beyond their features", "MB of all their distances"],
        [[peak, 4 * MOST_FRAMES**2 / 1e6]],
    )


def main() -> None:
    print(hardware())
    orca_speed(np.random.default_rng(0))
    pair_speed(np.random.default_rng(0))
    longest_episodes(np.random.default_rng(0))


if __name__ == "__main__":
    main()
