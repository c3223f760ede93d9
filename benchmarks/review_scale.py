"""`python -m benchmarks.review_scale DATASET`: the review page and the checks at LIBERO's size, and ten times that.

DATASET is LeRobot v2 with one camera. Its episodes are cut to LIBERO's length and size, given a mirrored second camera,
and repeated as hard links, so the page cache is warm. Each figure comes from a fresh `robostage review`.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import pyarrow.parquet as pq
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.common import hardware, print_table
from robostage.core import open_dataset
from robostage.core.cache import FOLDER_VARIABLE
from robostage.core.video import iter_video, write_video

_EPISODES, _STEPS, _SIDE, _SMALL_SIDE, _PLAYED = 1700, 160, 256, 48, 10
_CAMERAS = ("observation.images.image", "observation.images.wrist_image")


def _write(source_path: Path, root: Path, episodes: int, side: int) -> Path:
    source = open_dataset(source_path)
    [camera], originals = source.cameras, []
    (root / "originals").mkdir(parents=True)
    for episode, table in zip(source, sorted(source_path.glob("data/*/*.parquet")), strict=True):
        frames = [cv2.resize(frame, (side, side)) for frame in episode.frames(camera)[-_STEPS:]]
        files = [root / "originals" / f"{episode.index}{end}" for end in (".parquet", "a.mp4", "b.mp4")]
        pq.write_table(pq.read_table(table, columns=["observation.state", "action"])[-_STEPS:], files[0])
        for file, own in zip(files[1:], (frames, [255 - frame[:, ::-1] for frame in frames]), strict=True):
            write_video(file, own, 30, keyframe_interval=2)  # as lerobot records
        originals.append(files)
    for number in range(episodes):
        chunk, name = f"chunk-{number // 1000:03d}", f"episode_{number:06d}"
        links = [f"data/{chunk}/{name}.parquet", *(f"videos/{chunk}/{key}/{name}.mp4" for key in _CAMERAS)]
        for original, link in zip(originals[number % len(originals)], links, strict=True):
            (root / link).parent.mkdir(parents=True, exist_ok=True)
            (root / link).hardlink_to(original)
    features = {key: {"dtype": "video", "shape": [side, side, 3]} for key in _CAMERAS}
    features |= {key: {"dtype": "float32", "shape": [source.width(key)]} for key in ("observation.state", "action")}
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "fps": 30, "features": features}))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": source[0].task}))
    entries = ({"episode_index": number, "tasks": [source[0].task], "length": _STEPS} for number in range(episodes))
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, entries)))
    return root


@contextlib.contextmanager
def _review(root: Path, page: Page) -> Iterator[tuple[float, int]]:
    """The seconds from the command to the list on the screen, and the server's process."""
    started, environment = time.perf_counter(), os.environ | {FOLDER_VARIABLE: str(root.with_suffix(".cache"))}
    command = [sys.executable, "-m", "robostage.core", "review", str(root), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            page.goto(server.stdout.readline().split()[1])
            page.locator("#list strong").first.wait_for()
            yield time.perf_counter() - started, server.pid
        finally:
            page.goto("about:blank")
            server.terminate()


def _until_checked(page: Page) -> float:
    started = time.perf_counter()
    expect(page.locator("#checks")).to_contain_text("Checks done", timeout=3_600_000)
    return time.perf_counter() - started


def _seconds_to_play(page: Page) -> float:
    before, started = page.locator("#name").inner_text(), time.perf_counter()
    page.keyboard.press("ArrowDown")
    page.wait_for_function(
        "name => document.querySelector('#name').innerText != name && document.querySelector('#cameras').dataset.frame",
        arg=before,
    )
    return time.perf_counter() - started


def _times(source: Path, folder: Path, page: Page) -> None:
    root = _write(source, folder / "libero", _EPISODES, _SIDE)
    videos, started = list(root.glob("originals/*.mp4")), time.perf_counter()
    frames = sum(1 for video in videos for _ in iter_video(video))
    decoding = (time.perf_counter() - started) / frames * _EPISODES * _STEPS * len(_CAMERAS)
    with _review(root, page) as (listed, _):
        plays = sorted(_seconds_to_play(page) for _ in range(_PLAYED))
    shutil.rmtree(root.with_suffix(".cache"))
    with _review(root, page):
        checking = _until_checked(page)
    with _review(root, page):
        again = _until_checked(page)
    rows = [
        ["From the command to the list", listed],
        [f"From a key to the episode's first frame, while the checks run: median of {_PLAYED}", plays[_PLAYED // 2]],
        ["The slowest of those", plays[-1]],
        ["All the checks", checking],
        ["The checks after a restart", again],
        [f"Decoding every frame, scaled from {len(videos)} videos", decoding],
    ]
    print_table(f"{_EPISODES} episodes; {hardware()}", ["", "Seconds"], rows)


def _memory(source: Path, folder: Path, page: Page) -> None:
    rows = []
    for episodes in (_EPISODES, 10 * _EPISODES):
        with _review(_write(source, folder / str(episodes), episodes, _SMALL_SIDE), page) as (_, process):
            _until_checked(page)
            peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
            rows.append([episodes, round(int(peak[0]) / 1024)])
    print_table(f"The server's peak memory, with pictures of {_SMALL_SIDE} pixels", ["Episodes", "MB"], rows)


if __name__ == "__main__":
    parts = {"times": _times, "memory": _memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for part in given.only:
            parts[part](given.dataset, Path(scratch), browser.new_page(bypass_csp=True))
