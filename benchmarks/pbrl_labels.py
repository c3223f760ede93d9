"""How often each scorer's labels agree with the rewards, on Push-T and on robosuite, beside a guess with no pixels.

Recordings and features are kept in the feature cache's folder, so only the first run pays for them.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.common import hardware, print_table
from robostage.core.cache import cache_folder
from robostage.core.errors import RobostageError
from robostage.pbrl import ReplayBuffer, VideoSettings, build_pairs
from robostage.pbrl.encoding.cache import FeatureCache
from robostage.pbrl.episodes.pools import EpisodePool
from robostage.pbrl.episodes.videos import Video
from robostage.pbrl.labelling.references import shortest
from robostage.pbrl.scorers import SCORERS, Features, Scorer, curves_on_threads, segment_scores
from robostage.pbrl.segments import sampling, selection

LENGTH, REFERENCES, PAIRS, KEEP, GAMMA, CUTS = 32, 10, 5000, 0.5, 0.999, 3
ENCODER, SHIFT, ABORTED = "timm:resnet18.a1_in1k", 0.05, 2


@dataclass(frozen=True)
class Clip:
    task: str
    features: Features
    reward: np.ndarray

    def cut(self, rng: np.random.Generator) -> "Clip":
        """A part of any length from one segment to the whole, from anywhere, so that time gives nothing away."""
        length = int(rng.integers(min(LENGTH, len(self.reward)), len(self.reward) + 1))
        start = int(rng.integers(len(self.reward) - length + 1))
        return Clip(self.task, self.features[start : start + length], self.reward[start : start + length])


class ShiftedVideo(Video):
    """As if the camera had been nudged: the picture moves down and right, and its edge is repeated."""

    _has_extra_frame = False

    def __init__(self, video: Video) -> None:
        super().__init__(video.name, video.steps)
        self._video = video

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        for frame in self._video.frames(numbers):
            down, right = (round(SHIFT * side) for side in frame.shape[:2])
            yield np.pad(frame, ((down, 0), (right, 0), (0, 0)), mode="edge")[:-down, :-right]

    def _content(self) -> str:
        self._video.check()
        return f"{self._video.content}_shifted_{SHIFT}"


def read_clips(path: Path, episodes: Sequence[int] | None = None, *, shifted: bool = False) -> list[Clip]:
    pool = EpisodePool(ReplayBuffer.open(path, episodes=episodes))
    cache = FeatureCache(VideoSettings(feature_extractor=ENCODER))
    videos = [ShiftedVideo(pool.video(place)) if shifted else pool.video(place) for place in range(len(pool))]
    cache.fill(videos)
    parts = zip(pool.buffer.tasks, videos, pool.buffer.episodes, strict=True)
    return [Clip(task, cache.load(video), episode["reward"]) for task, video, episode in parts]


def split_references(clips: Sequence[Clip]) -> tuple[dict[str, list[Features]], list[Clip]]:
    """Each task's shortest clips, and all the others."""
    references, others = {}, []
    for task in dict.fromkeys(clip.task for clip in clips):
        own = [clip for clip in clips if clip.task == task]
        chosen = shortest(np.array([len(clip.reward) for clip in own]), REFERENCES).tolist()
        references[task] = [own[place].features for place in chosen]
        others += [clip for place, clip in enumerate(own) if place not in chosen]
    return references, others


class ElapsedShare(Scorer):
    def __init__(self, references: Sequence[Features], context: int = 3) -> None:
        pass

    def curves(self, episode: Features, without: int | None = None) -> np.ndarray:
        return sampling.with_initial_value(np.linspace(0, 1, len(episode))[None])


# A scorer that needs DINOv2 would take many times as long as all of these. `pbrl build` gives its agreement.
KINDS = {name: kind for name, kind in SCORERS.items() if not kind.reads_objects} | {"elapsed_share": ElapsedShare}


def agreements(scorers: dict[str, Scorer], pools: Sequence[Sequence[Clip]], seed: int) -> list[float]:
    """Percent agreement of `level` with discounted return, then of `gain` with reward gained.

    Each is given for the clearer half of the pairs, and then for all of them, where a scorer's tie is half right.
    """
    partners = {
        first: [second for second, other in enumerate(pools[1]) if other.task == clip.task]
        for first, clip in enumerate(pools[0])
    }
    lengths = [[len(clip.reward) for clip in pool] for pool in pools]
    rows = sampling.draw_pairs(partners, *lengths, count=PAIRS, length=LENGTH, seed=seed)
    clips = {id(clip): clip for pool in pools for clip in pool}
    judged: dict[int, np.ndarray] = {}
    for task, scorer in scorers.items():
        own = {key: (clip.features, None) for key, clip in clips.items() if clip.task == task}
        judged |= zip(own, curves_on_threads(scorer, own.values()), strict=True)
    rewards = {key: sampling.with_initial_value(clip.reward[None]) for key, clip in clips.items()}

    def scores(curves: dict[int, np.ndarray], target: str) -> np.ndarray:
        tables = [[segment_scores(curves[id(clip)], target, LENGTH, GAMMA) for clip in pool] for pool in pools]
        return sampling.look_up(lambda side, clip: tables[side][clip], rows)

    percents = []
    for target in ("level", "gain"):
        ours, truth = scores(judged, target), scores(rewards, target)
        kept = selection.select(ours, keep=KEEP)
        # Agreement with the opposite votes is the share that is wrong, and the scorer's ties are in neither.
        right, wrong = (selection.agreement(votes, truth).percent for votes in (ours, -ours))
        percents += [selection.agreement(ours[kept], truth[kept]).percent, (right + 100 - wrong) / 2]
    return percents


def with_some_aborted(references: Sequence[Features]) -> list[Features]:
    rng = np.random.default_rng(0)
    aborted = rng.permutation(len(references))[:ABORTED]
    return [
        video[: max(round(len(video) * rng.uniform(0.3, 0.7)), 2)] if number in aborted else video
        for number, video in enumerate(references)
    ]


def compare(
    title: str,
    names: Sequence[str],
    demonstrations: Sequence[Clip],
    rollouts: Sequence[Clip] | None = None,
    shifted: Sequence[Clip] | None = None,
) -> None:
    references, others = split_references(demonstrations)
    aborted = {task: with_some_aborted(videos) for task, videos in references.items()}
    cases = [(name, name, references, rollouts) for name in names]
    if "progress" in names:
        cases.append((f"progress, {ABORTED} references aborted", "progress", aborted, rollouts))
        cases += [(f"progress, rollouts shifted by {SHIFT:.0%}", "progress", references, shifted)] if shifted else []
    rows = []
    for label, name, videos, second in cases:
        whole, cuts = (others, second or others), []
        for rng in map(np.random.default_rng, range(CUTS)):
            first = [clip.cut(rng) for clip in others]
            cuts.append((first, [clip.cut(rng) for clip in second] if second else first))
        scorers = {task: KINDS[name](features) for task, features in videos.items()}
        on_cuts = np.array([agreements(scorers, pools, seed) for seed, pools in enumerate(cuts)])
        cut_cells = [f"{column.mean():.1f} ({column.min():.1f} to {column.max():.1f})" for column in on_cuts.T]
        rows.append([label, *cut_cells, *(f"{percent:.1f}" for percent in agreements(scorers, whole, 42))])
    columns = product(("cut", "whole"), ("level", "gain"), ("clearer half", "all"))
    print_table(title, ["scorer", *map(", ".join, columns)], rows)


def compare_cameras(demonstrations: Path, rollouts: Path) -> None:
    pools, rows = [ReplayBuffer.open(path) for path in (demonstrations, rollouts)], []
    agent, wrist = "observation.images.image", "observation.images.wrist_image"
    for name, camera in {"agent": agent, "wrist": wrist, "both": f"{agent},{wrist}"}.items():
        with tempfile.TemporaryDirectory() as folder:
            manifest = build_pairs(folder, *pools, video=VideoSettings(feature_extractor=ENCODER, camera=camera))
        rows.append([name, f"{manifest['training']['agreement']['gain']['percent']:.1f}"])
    print_table("robosuite, as `pbrl build` labels it", ["cameras", "whole, gain, clearer half"], rows)


def robosuite_recordings(seed: int) -> tuple[Path, Path]:
    from robostage.sim import RecordSettings, record

    look = {"image_size": 128}
    folder = cache_folder("benchmarks") / f"pbrl_two_cameras_seed_{seed}"
    demonstrations = record(folder / "demos", RecordSettings(episodes=REFERENCES + 8, seed=seed, **look))
    rollouts = record(folder / "rollouts", RecordSettings.rollouts(episodes=20, seed=seed + 1, **look))
    return demonstrations, rollouts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--develop", action="store_true", help="Push-T's episodes 0-39 and other robosuite seeds.")
    parser.add_argument("--demos", type=Path, help="Your own demonstrations, with rewards, in place of both.")
    parser.add_argument("--rollouts", type=Path, help="Their second pool. Without it, both pools are --demos.")
    parser.add_argument("--scorers", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    print(f"{hardware()}. {ENCODER}, L = {LENGTH}, {REFERENCES} references, {PAIRS} pairs.")
    print(f"Percent agreement, true ties left out. For cut episodes, the mean and range of {CUTS} random cuts.")
    if arguments.demos:
        compare(
            str(arguments.demos),
            arguments.scorers,
            read_clips(arguments.demos),
            arguments.rollouts and read_clips(arguments.rollouts),
        )
        return
    if data := os.environ.get("ROBOSTAGE_TEST_DATA"):
        episodes = range(40) if arguments.develop else range(40, 80)
        title = f"Push-T, episodes {episodes[0]}-{episodes[-1]}"
        compare(title, arguments.scorers, read_clips(Path(data) / "pusht.zarr", episodes))
    else:
        print("Leaving out Push-T: set ROBOSTAGE_TEST_DATA to the folder that holds pusht.zarr.")
    try:
        demonstrations, rollouts = robosuite_recordings(100 if arguments.develop else 2000)
    except (ImportError, RobostageError) as error:
        print(f"Leaving out robosuite: {error}")
    else:
        clips = read_clips(demonstrations), read_clips(rollouts), read_clips(rollouts, shifted=True)
        compare("robosuite, demonstrations against rollouts", arguments.scorers, *clips)
        compare_cameras(demonstrations, rollouts)


if __name__ == "__main__":
    main()
