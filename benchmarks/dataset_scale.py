"""Datasets at the size that real ones have: the first batch from 95,000 episodes, a huge row group, the picture index.

Each figure comes from a fresh process, and leaves out importing the libraries. Files that would be alike are hard links
to a few, so the page cache is warm and the disk is not measured; robostage reads each as a file of its own.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import hardware, print_table
from robostage.core import open_dataset
from robostage.core.cache import FOLDER_VARIABLE
from robostage.core.video import write_video
from robostage.core.writers import lerobot_v3 as v3

_EPISODES, _FPS, _A_FILE = 95_000, 15, 1000
_CAMERAS = ("observation.images.image", "observation.images.wrist_image")
_MOST_LINKS = 30_000  # to one file; ext4 allows 65,000


def _rows(first: int, episodes: int, steps: int, widths: tuple[int, int] = (8, 7)) -> pa.Table:
    rng, count = np.random.default_rng(first), episodes * steps
    numbers, frames = first + np.arange(count) // steps, np.arange(count) % steps
    state, action = (rng.random((count, width), np.float32) for width in widths)
    columns = {"observation.state": state, "action": action, "timestamp": (frames / _FPS).astype(np.float32)}
    columns |= {"frame_index": frames, "episode_index": numbers, "index": numbers * steps + frames}
    return pa.table({name: v3.column_array(values) for name, values in (columns | {"task_index": 0 * frames}).items()})


def _write_info(root: Path, version: str, rows: pa.Table, episodes: int, cameras: dict[str, Any]) -> None:
    features = {
        name: {"dtype": np.array(value).dtype.name, "shape": list(np.shape(value)) or [1]}
        for name, value in rows.slice(0, 1).to_pylist()[0].items()
    }
    (root / "meta").mkdir(parents=True, exist_ok=True)
    info = {"codebase_version": version, "fps": _FPS, "total_episodes": episodes, "features": features | cameras}
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "put the bowl on the plate"}\n')


def _link_all(original: Path, targets: list[str]) -> None:
    for folder in {os.path.dirname(target) for target in targets}:
        os.makedirs(folder, exist_ok=True)
    for number, target in enumerate(targets):
        if number % _MOST_LINKS == 0:
            Path(linked := target).write_bytes(original.read_bytes())
        else:
            os.link(linked, target)


def _video(path: Path, frames: int) -> Path:
    write_video(path, (np.full((16, 16, 3), step % 256, np.uint8) for step in range(frames)), _FPS, keyframe_interval=2)
    return path


_VIDEOS = dict.fromkeys(_CAMERAS, {"dtype": "video", "shape": [16, 16, 3]})  # noqa: RUF024


def _episode_table(root: Path, episodes: int, steps: int, a_file: int, cameras: tuple[str, ...]) -> None:
    numbers = np.arange(episodes)
    table = {"episode_index": numbers, "length": np.full(episodes, steps)}
    for prefix in ("data", *(f"videos/{camera}" for camera in cameras)):
        table |= {f"{prefix}/chunk_index": 0 * numbers, f"{prefix}/file_index": numbers // a_file}
    for camera in cameras:
        start = numbers % a_file * steps / _FPS
        table |= {f"videos/{camera}/from_timestamp": start, f"videos/{camera}/to_timestamp": start + steps / _FPS}
    v3.write_table(root / v3.EPISODES_PATH.format(**v3.shard_place(0)), pa.table(table))


def write_v30(root: Path, episodes: int, steps: int) -> Path:
    files = range(episodes // _A_FILE)
    for file in files:
        rows = _rows(file * _A_FILE, _A_FILE, steps)
        (path := root / v3.DATA_PATH.format(**v3.shard_place(file))).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, path, use_dictionary=False)
    videos = [root / v3.VIDEO_PATH.format(video_key=key, **v3.shard_place(n)) for key in _CAMERAS for n in files]
    _link_all(_video(root / "one.mp4", _A_FILE * steps), list(map(str, videos)))
    _episode_table(root, episodes, steps, _A_FILE, _CAMERAS)
    _write_info(root, "v3.0", rows, episodes, _VIDEOS)
    return root


def write_v21(root: Path, episodes: int, steps: int) -> Path:
    names = [(f"chunk-{number // 1000:03d}", f"episode_{number:06d}") for number in range(episodes)]
    _write_info(root, "v2.1", rows := _rows(0, 1, steps), episodes, _VIDEOS)
    pq.write_table(rows, root / "one.parquet")
    _link_all(root / "one.parquet", [f"{root}/data/{chunk}/{name}.parquet" for chunk, name in names])
    videos = [f"{root}/videos/{chunk}/{key}/{name}.mp4" for key in _CAMERAS for chunk, name in names]
    _link_all(_video(root / "one.mp4", steps), videos)
    entry = '{"episode_index": %d, "tasks": ["put the bowl on the plate"], "length": %d}\n'
    (root / "meta/episodes.jsonl").write_text("".join(entry % (number, steps) for number in range(episodes)))
    return root


def _timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds by the clock, and of CPU in this process and its children."""

    def now() -> np.ndarray:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime])

    started = now()
    work()
    clock, cpu = (now() - started).tolist()
    return clock, cpu


def _first_batch(root: Path) -> tuple[float, float]:
    from robostage.train.data import DataConfig, Demonstrations, Loader, Transforms, ensure_statistics
    from robostage.train.model import Pi05Config
    from robostage.train.tokenizer import load_tokenizer

    model = Pi05Config.tiny(speed_integration="text")
    tokenizer = load_tokenizer(model)
    config = DataConfig(str(root), online_sliding_speeds=(1, 2), action_space="delta", gripper_columns=(6,))

    def start() -> None:
        demos = Demonstrations.open(config)
        statistics = ensure_statistics(demos, root / "assets/norm_stats.json")
        Loader(demos, Transforms(demos.config, model, statistics, tokenizer), batch_size=32, seed=0).batch(0)

    return _timed(start)


def _every_column(root: Path) -> tuple[float, float]:
    names = ("observation.state", "action")
    return _timed(lambda: [episode.column(name) for episode in open_dataset(root) for name in names])


def _a_picture_an_episode(root: Path) -> tuple[float, float]:
    """Milliseconds of CPU an episode, and the megabytes that pyarrow took at most."""
    source = open_dataset(root)
    _, cpu = _timed(lambda: [episode.frames(_CAMERAS[0], [7]) for episode in source])
    return 1000 * cpu / len(source), pa.default_memory_pool().max_memory() / 1e6


def _fresh(measure: Callable[[Path], tuple[float, float]], root: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(measure, root).result()


def _many_episodes(scratch: Path, layout: str, steps: int) -> None:
    root = {"v3.0": write_v30, "v2.1": write_v21}[layout](scratch, _EPISODES, steps)
    print_table(
        f"To the first batch of 32 from {_EPISODES:,} episodes of {steps} steps, LeRobot {layout} ({hardware()})",
        ("Start", "Seconds", "CPU seconds"),
        [(start, *_fresh(_first_batch, root)) for start in ("First, with statistics", "Second")],
    )


def _row_groups(scratch: Path) -> None:
    rows, seconds = _rows(0, 700, 1000, (14, 14)), {}
    for size in (1000, len(rows)):
        root = scratch / str(size)
        _episode_table(root, 700, 1000, 700, ())
        _write_info(root, "v3.0", rows, 700, {})
        (path := root / v3.DATA_PATH.format(**v3.shard_place(0))).parent.mkdir(parents=True)
        pq.write_table(rows, path, row_group_size=size)
        seconds[size] = min(_fresh(_every_column, root)[1] for _ in range(3))
    print_table(
        "Reading the states and actions of 700 episodes of 1,000 steps, each 14 numbers wide, from one file",
        ("Rows in a row group", "CPU seconds", "Ratio"),
        [(size, cpu, cpu / seconds[1000]) for size, cpu in seconds.items()],
    )


def _picture_index(root: Path) -> None:
    import cv2

    rng, episodes = np.random.default_rng(0), 40
    pngs = [cv2.imencode(".png", rng.integers(256, size=(150, 150, 3), dtype=np.uint8))[1] for _ in range(160)]
    _write_info(
        root, "v2.1", rows := _rows(0, 1, 160), episodes, {_CAMERAS[0]: {"dtype": "image", "shape": [150, 150, 3]}}
    )
    pictures = pa.array([{"bytes": png.tobytes()} for png in pngs], v3.PICTURE_TYPE)
    pq.write_table(rows.drop_columns("episode_index").append_column(_CAMERAS[0], pictures), root / "one.parquet")
    _link_all(root / "one.parquet", [f"{root}/data/chunk-000/episode_{n:06d}.parquet" for n in range(episodes)])
    (root / "meta/episodes.jsonl").write_text(
        "".join(f'{{"episode_index": {n}, "length": 160}}\n' for n in range(episodes))
    )
    print_table(
        "The first picture from each row group of 160 PNGs, 11 MB",
        ("Process", "CPU milliseconds a row group", "pyarrow's peak, MB"),
        [(process, *_fresh(_a_picture_an_episode, root)) for process in ("The first, which indexes", "Any later one")],
    )


def main() -> None:
    """With arguments, only those parts. `v3.0:290` gives the episodes 290 steps, as DROID's have."""
    multiprocessing.set_forkserver_preload(
        ["robostage.core.readers.lerobot", "robostage.train.data.loader", "av", "cv2"]
    )
    with tempfile.TemporaryDirectory() as cache:
        os.environ[FOLDER_VARIABLE] = cache
        for part in sys.argv[1:] or ("v3.0:30", "v2.1:30", "groups", "index"):
            layout, _, steps = part.partition(":")
            with tempfile.TemporaryDirectory() as scratch:
                if steps:
                    _many_episodes(Path(scratch), layout, int(steps))
                else:
                    {"groups": _row_groups, "index": _picture_index}[part](Path(scratch))


if __name__ == "__main__":
    main()
