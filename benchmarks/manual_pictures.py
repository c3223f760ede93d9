"""Draws the manual's pictures from the bundled sample, one function for each.

    python -m benchmarks.manual_pictures [NAME ...]

A picture is saved as docs/images/<its function's name, with dashes>.png. `report` first trains and evaluates the tiny
model, which takes about three core-minutes and is kept in outputs/manual-pictures.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from matplotlib.figure import Figure
from PIL import Image

from robostage.core import open_dataset, sample_path

IMAGES = Path(__file__).parents[1] / "docs/images"
PROJECT = Path(__file__).parents[1] / "outputs/manual-pictures"
BLUE, ORANGE = "#1f6fb5", "#d9730d"


def stages() -> Figure:
    """What each stage makes, and the loop in which a policy learns from its own rollouts."""
    figure = Figure(figsize=(10, 3.9))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 10), ylim=(0, 3.9))
    axes.axis("off")
    places = {
        "Demonstrations": (1.05, 2.1),
        "World-model dataset": (4.6, 3.45),
        "Policy with\na speed input": (4.6, 2.1),
        "Preference pairs": (4.6, 0.5),
        "Scores and a report": (8.7, 3.45),
        "A robot arm": (8.7, 2.1),
        "Rollouts": (8.7, 0.5),
    }
    look = {"boxstyle": "round,pad=0.6", "facecolor": "#eaf2fa", "edgecolor": BLUE}
    demos, world, policy, pairs, scores, arm, rollouts = (
        axes.text(x, y, name, ha="center", va="center", size=12, bbox=look) for name, (x, y) in places.items()
    )
    figure.draw_without_rendering()  # an arrow stops at a box only once the box has its size
    for start, end, command, colour in (
        (demos, world, "preprocess", BLUE),
        (demos, policy, "train", BLUE),
        (demos, pairs, "pbrl", BLUE),
        (policy, scores, "eval", BLUE),
        (policy, arm, "serve", BLUE),
        (policy, rollouts, "record", ORANGE),
        (rollouts, pairs, "pbrl", ORANGE),
        (pairs, policy, "train", ORANGE),
    ):
        ends = {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch(), "shrinkA": 4, "shrinkB": 4}
        arrow = {"arrowstyle": "-|>", "color": colour, "linewidth": 1.6, "mutation_scale": 16, **ends}
        axes.annotate("", end.get_position(), start.get_position(), arrowprops=arrow)
        middle = np.mean([start.get_position(), end.get_position()], axis=0)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
        axes.text(*middle, command, ha="center", va="center", size=11, family="monospace", color=colour, bbox=backing)
    axes.text(5.95, 0.95, "make improve", ha="center", size=11, family="monospace", weight="bold", color=ORANGE)
    return figure


def retiming() -> Figure:
    """One demonstration at three speeds: the motion that its actions add up to, and when the gripper closes."""
    from robostage.train.retime import Retimer, RetimeSettings

    actions, settings = open_dataset(sample_path())[0].column("action"), RetimeSettings.for_controller("widened")
    retimer, closes = Retimer(actions, settings), np.flatnonzero(np.diff(actions[:, -1]))[0] + 1
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    rows = figure.subplots(3, sharex=True, sharey=True)
    for axes, speed in zip(rows, (0.5, 1, 2), strict=True):
        retimed = retimer.episode(speed)
        height = np.concatenate([[0], retimed.actions[:, 2].cumsum()])
        dwell = np.interp([closes, closes + settings.gripper_dwell], retimed.times, range(len(height)))
        axes.plot(height, ".", color=BLUE, markersize=3.5, label="vertical actions, summed; one dot for each step")
        axes.axvspan(*dwell, color=ORANGE, alpha=0.25, lw=0, label="the gripper closes, never faster than 1x")
        axes.text(len(height) + 1, height[-1], f"{len(retimed.actions)} steps", va="center", size=9)
        axes.set_ylabel(f"{speed:g}x", rotation=0, ha="right", va="center", size=12, weight="bold")
        axes.set(yticks=[], xlim=(-1, 2.15 * len(actions)))
        axes.margins(y=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("control step")
    axes.legend(frameon=False, loc="center right")
    return figure


def tracks() -> Figure:
    """The labeller's own preview."""
    from robostage.train.tracks import label_tracks

    with tempfile.TemporaryDirectory() as folder:
        labelled = label_tracks(sample_path(), Path(folder, "labelled"), workers=0)
        preview = np.asarray(Image.open(labelled / "tracks_preview.png"))
    figure = Figure(figsize=(10, 10 * preview.shape[0] / preview.shape[1]))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(preview)
    axes.axis("off")
    return figure


def report() -> Figure:
    """Three of a report's charts and the end of its clip, for the tiny model."""
    from robostage.core.video import iter_video

    for command in (
        "run pi05_tiny --exp-name seven_speeds --num-train-steps 1500 --no-wandb-enabled --num-workers 0 "
        "--data.no-augment --data.online-sliding-speeds 0.5 0.75 1 1.25 1.5 1.75 2",
        "eval --tasks lift --speeds 0.5 1 2 --starts 10 --workers 0",
        "report",
    ):
        words = ["robostage.core", "train", *command.split(), f"--project-root={PROJECT}"]
        subprocess.run([sys.executable, "-m", *words], check=True)
    figure = Figure(figsize=(11, 4.9), layout="constrained")
    charts, clip = figure.subfigures(2, height_ratios=[3, 2])
    for axes, name in zip(charts.subplots(1, 3), ("success_*", "realised_*", "held_out_loss"), strict=True):
        axes.imshow(Image.open(next(PROJECT.glob(f"report/figures/{name}.png"))))
    *_, last_frame = iter_video(next(PROJECT.glob("report/clips/**/*.mp4")))
    clip.subplots().imshow(last_frame)
    for axes in figure.axes:
        axes.axis("off")
    return figure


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


def _shown(image: Path | io.BytesIO, inches: float) -> Figure:
    width, height = (picture := Image.open(image)).size
    figure = Figure(figsize=(inches, inches * height / width))
    figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[]).imshow(picture)
    return figure


def review() -> Figure:
    """The review page, on the sample with some faults planted in it. It needs Chromium."""
    from playwright.sync_api import sync_playwright

    from benchmarks.planting import plant
    from robostage.core.review.server import ReviewServer
    from robostage.core.review.session import Session
    from robostage.core.review.settings import ReviewSettings

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        dataset = plant(sample_path(), Path(folder) / "demos", {2: "frozen", 5: "swapped", 7: "idle start"})
        with ReviewServer(Session([dataset], ReviewSettings(labels=Path(folder) / "labels.json")), port=0) as server:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_viewport_size({"width": 1170, "height": 760})
            page.goto(server.url)
            page.get_by_text("Checks done").wait_for()
            page.locator("#list strong").first.click()
            page.wait_for_timeout(1500)
            return _shown(io.BytesIO(page.screenshot()), 13)


def profile() -> Figure:
    """Where the speed auto slows down in the sample, from the data alone."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["robostage.core", "train", "profile", f"--project-root={folder}", "--data.tasks=tray"]
        subprocess.run([sys.executable, "-m", *words], check=True)
        return _shown(Path(folder) / "profiles/sample/profile.png", 11)


PICTURES: tuple[Callable[[], Figure], ...] = (stages, retiming, tracks, report, progress_curve, review, profile)


def draw(names: list[str]) -> None:
    known = {picture.__name__: picture for picture in PICTURES}
    if unknown := set(names) - known.keys():
        sys.exit(f"There is no picture {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    for name in names or known:
        path = IMAGES / f"{name.replace('_', '-')}.png"
        known[name]().savefig(drawn := io.BytesIO(), dpi=90)
        Image.open(drawn).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE, kmeans=2).save(path, optimize=True)
        print(path)


if __name__ == "__main__":
    draw(sys.argv[1:])
