"""Whether a scorer puts real policies' successes above their failures, and notices another task's references.

It needs videos as <task>/{success,failure}/*.mp4. The successes are the references, but never for themselves.
`learned` is also measured with three successes and three failures marked, on the other episodes.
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
from robostage.pbrl.scorers import SCORERS, Features, Scorer, curves_on_threads, segment_scores
from robostage.pbrl.settings import COMMAND_ENCODER

GAMMA, MARKED, DRAWS = 0.999, 3, 2
FRAMES = 8  # a rollout's score is its best level over this many frames


def read(folder: Path, scorer: str, stride: int) -> list[Features]:
    """DINOv2 is given the whole frame, and the other scorers one of 128 pixels."""
    size = None if SCORERS[scorer].reads_objects else 128
    settings = VideoSettings(scorer, feature_extractor=COMMAND_ENCODER, frame_stride=stride, frame_size=size)
    pool, cache = EpisodePool(ReplayBuffer.open(folder)), FeatureCache(settings)
    videos = [pool.video(place) for place in range(len(pool))]
    cache.fill(videos, quiet=True)
    return list(map(cache.load, videos))


def peaks(scorer: Scorer, successes: Sequence[Features], failures: Sequence[Features], stride: int) -> list[np.ndarray]:
    """The best `level` of any few steps, for each success and for each failure."""
    episodes = [*zip(successes, range(len(successes)), strict=True), *((failure, None) for failure in failures)]
    scores = [
        segment_scores(each, "level", -(-FRAMES // stride), GAMMA) for each in curves_on_threads(scorer, episodes)
    ]
    return np.split(np.array([each.max() for each in scores]), [len(successes)])


def with_marks(scorer: Scorer, successes: Sequence[Features], failures: Sequence[Features], stride: int) -> float:
    """The mean over a few choices of the marked episodes. The marked successes are references already."""
    chances = []
    for rng in map(np.random.default_rng, range(DRAWS if len(failures) > MARKED else 0)):
        good, bad = (rng.permutation(len(videos)) for videos in (successes, failures))
        scorer.learn((), [failures[place] for place in bad[:MARKED]])
        above, below = peaks(scorer, successes, [failures[place] for place in bad[MARKED:]], stride)
        chances.append(chance_above(above[good[MARKED:]], below))
    return float(np.mean(chances)) if chances else np.nan


def chance_above(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.mean(np.sign(first[:, None] - second)) + 1) / 2


def main() -> None:
    data = os.environ.get("ROBOSTAGE_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=Path, default=data and Path(data) / "libero_rollouts")
    parser.add_argument("--scorers", nargs="*", choices=SCORERS, default=list(SCORERS))
    parser.add_argument("--stride", type=int, default=4, help="Read one frame in this many.")
    arguments = parser.parse_args()
    if not arguments.videos:
        print("Left out: give --videos, or set ROBOSTAGE_TEST_DATA to the folder that holds libero_rollouts.")
        return
    print(f"{hardware()}. {COMMAND_ENCODER}, one frame in {arguments.stride}.")
    folders = sorted(folder.parent for folder in arguments.videos.glob("*/success"))

    rows = []
    for name in arguments.scorers:
        tasks = {
            folder.name: [read(folder / kind, name, arguments.stride) for kind in ("success", "failure")]
            for folder in folders
        }
        cases = [
            (SCORERS[name](successes), successes, failures, arguments.stride) for successes, failures in tasks.values()
        ]
        found = [peaks(*case) for case in cases]
        chances = [chance_above(*pair) for pair in found]
        medians = " / ".join(f"{np.median(np.concatenate(kind)):.2g}" for kind in zip(*found, strict=True))
        rows.append([name, *(f"{chance:.3f}" for chance in (*chances, np.mean(chances))), medians])
        if SCORERS[name].learns:
            chances = [with_marks(*case) for case in cases]
            rows.append([f"{name}, with marks", *(f"{chance:.3f}" for chance in (*chances, np.nanmean(chances))), ""])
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
