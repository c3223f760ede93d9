"""Whether a scorer puts real policies' successes above their failures, and notices another task's references.

It needs videos as <task>/{success,failure}/*.mp4. The successes are the references, but never for themselves.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import hardware, print_table
from robostage.pbrl import ReplayBuffer, VideoSettings
from robostage.pbrl.encoding.cache import FeatureCache
from robostage.pbrl.episodes.pools import EpisodePool
from robostage.pbrl.labelling.familiarity import UNFAMILIAR, unfamiliarity
from robostage.pbrl.scorers import SCORERS, Features, curves_on_threads, segment_scores
from robostage.pbrl.settings import COMMAND_ENCODER

STEPS, GAMMA = 4, 0.999
SETTINGS = VideoSettings(feature_extractor=COMMAND_ENCODER, frame_stride=2, frame_size=128)


def read(folder: Path) -> list[Features]:
    pool, cache = EpisodePool(ReplayBuffer.open(folder)), FeatureCache(SETTINGS)
    videos = [pool.video(place) for place in range(len(pool))]
    cache.fill(videos, quiet=True)
    # A stride also keeps the last frame. It is dropped where it is not one of every second.
    return [cache.load(video)[: (video.steps + 1) // 2] for video in videos]


def peaks(name: str, successes: Sequence[Features], failures: Sequence[Features]) -> list[np.ndarray]:
    """The best `level` of any few steps, for each success and for each failure."""
    episodes = [*zip(successes, range(len(successes)), strict=True), *((failure, None) for failure in failures)]
    curves = curves_on_threads(SCORERS[name](successes), episodes)
    return np.split(np.array([segment_scores(each, "level", STEPS, GAMMA).max() for each in curves]), [len(successes)])


def chance_above(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.mean(np.sign(first[:, None] - second)) + 1) / 2


def main() -> None:
    data = os.environ.get("ROBOSTAGE_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=Path, default=data and Path(data) / "libero_rollouts")
    parser.add_argument("--scorers", nargs="*", choices=SCORERS, default=list(SCORERS))
    arguments = parser.parse_args()
    if not arguments.videos:
        print("Left out: give --videos, or set ROBOSTAGE_TEST_DATA to the folder that holds libero_rollouts.")
        return
    print(f"{hardware()}. {COMMAND_ENCODER}, every second frame at 128 pixels.")
    folders = sorted(folder.parent for folder in arguments.videos.glob("*/success"))
    tasks = {folder.name: (read(folder / "success"), read(folder / "failure")) for folder in folders}

    rows = []
    for name in arguments.scorers:
        found = [peaks(name, *videos) for videos in tasks.values()]
        chances = [chance_above(*pair) for pair in found]
        medians = " / ".join(f"{np.median(np.concatenate(kind)):.2g}" for kind in zip(*found, strict=True))
        rows.append([name, *(f"{chance:.3f}" for chance in (*chances, np.mean(chances))), medians])
    header = ["scorer", *tasks, "mean", "median peak, success / failure"]
    print_table("The chance that a success scores above a failure", header, rows)

    rows = []
    for task, (successes, failures) in tasks.items():
        half = len(successes) // 2
        own = [(failures, successes), (successes[half:], successes[:half]), (successes[:half], successes[half:])]
        others = [unfamiliarity([*successes, *failures], tasks[other][0]) for other in tasks if other != task]
        rows.append([task, f"{max(unfamiliarity(*pair) for pair in own):.2f}", f"{min(others, default=np.nan):.2f}"])
    header = ["episodes of", "own references, highest", "another task's, lowest"]
    print_table(f"Unfamiliarity, which gets a warning above {UNFAMILIAR}", header, rows)


if __name__ == "__main__":
    main()
