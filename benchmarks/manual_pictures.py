"""Draws the manual's pictures from the bundled sample, one function for each.

    python -m benchmarks.manual_pictures [NAME ...]

A picture is saved as docs/images/<its function's name, with dashes>.png.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from matplotlib.figure import Figure

from robostage.core import open_dataset, sample_path

IMAGES = Path(__file__).parents[1] / "docs/images"
BLUE, ORANGE = "#1f6fb5", "#d9730d"


def progress_curve() -> Figure:
    """A rollout that succeeds and one that drops the cube: their frames, and the progress that is read from video."""
    from robostage.pbrl import ReplayBuffer, VideoSettings, build_pairs

    rollouts = open_dataset(sample_path("rollouts"))
    with tempfile.TemporaryDirectory() as folder:
        pools = (ReplayBuffer.open(sample_path(part)) for part in ("demos", "rollouts"))
        build_pairs(folder, *pools, video=VideoSettings(feature_extractor="timm:resnet18.a1_in1k"))
        table = pq.read_table(Path(folder, "progress_2.parquet"))
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    rows = (("Succeeds", None, BLUE), ("Drops the cube", "drop", ORANGE))
    for row, (title, failure, colour) in zip(figure.subfigures(2), rows, strict=True):
        episode = next(
            one for one in rollouts if (one.metadata["task_name"], one.metadata["failure"]) == ("pick_place", failure)
        )
        progress = table["progress_sparse"].to_numpy()[table["episode_index"].to_numpy() == episode.index]
        steps = np.linspace(0, episode.length - 1, 5).round().astype(int)
        *pictures, chart = row.subplots(1, len(steps) + 1, width_ratios=[1] * len(steps) + [2.4])
        for axes, step, frame in zip(pictures, steps, episode.frames("observation.images.image", steps), strict=True):
            axes.imshow(frame)
            axes.set(xticks=[], yticks=[], xlabel=f"step {step}")
        pictures[0].set_ylabel(title, color=colour, weight="bold")
        chart.fill_between(range(episode.length), episode.column("next.reward"), color="0.87", label="true reward")
        chart.plot(progress, "o-", color=colour, markevery=steps.tolist(), markersize=4, label="progress from video")
        chart.set(xlabel="step", ylim=(0, 1.05), yticks=[0, 0.5, 1])
        chart.spines[["top", "right"]].set_visible(False)
        chart.legend(frameon=False, fontsize=8, loc="upper left")
    return figure


PICTURES: tuple[Callable[[], Figure], ...] = (progress_curve,)


def draw(names: list[str]) -> None:
    known = {picture.__name__: picture for picture in PICTURES}
    if unknown := set(names) - known.keys():
        sys.exit(f"There is no picture {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    for name in names or known:
        path = IMAGES / f"{name.replace('_', '-')}.png"
        known[name]().savefig(path, dpi=90)
        print(path)


if __name__ == "__main__":
    draw(sys.argv[1:])
