"""The training loader on LIBERO-shaped data with PNGs in parquet, beside LeRobotDataset and bare PNG decoding.

lerobot writes the dataset, from the bundled sample's frames enlarged to 256x256 with fine noise for texture. Rates are
samples (two views each) in a second of one core's time, and the contenders take turns, so load on the machine
favours none. Our rows include retiming, resizing to 224, augmentation, normalising and tokenising, with no frame cache;
lerobot's only decode the pictures and turn them into floats.
"""

import io
import itertools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

from benchmarks.common import hardware, print_table
from benchmarks.train_stats import CAMERAS, WIDTHS, random_columns, start_dataset
from robostage.core import open_dataset
from robostage.core.devices import usable_cores
from robostage.core.sample import sample_path
from robostage.train.data import DataConfig, Demonstrations, Loader, Transforms
from robostage.train.data.assets import compute_statistics
from robostage.train.model import Pi05Config, VisionConfig
from robostage.train.tokenizer import load_tokenizer

_EPISODES, _LENGTH, _FPS, _BATCH = 6, 160, 20, 16
_WIDE = (0.5, 0.75, 1, 1.25, 1.5, 1.75, 2)
_ROUNDS = 9
# The tiny tokenizer stands in for PaliGemma's, which is gated.
_FULL_SIZE_INPUTS = Pi05Config.tiny(vision=VisionConfig(), state_input=False, speed_integration="text")


def _write_with_lerobot(root: Path) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    picture = {"dtype": "image", "shape": (256, 256, 3), "names": ["height", "width", "channel"]}
    features: dict[str, Any] = dict.fromkeys(CAMERAS, picture)
    features |= {name: {"dtype": "float32", "shape": (width,), "names": None} for name, width in WIDTHS.items()}
    dataset = LeRobotDataset.create(
        "local/libero", _FPS, root=root, features=features, use_videos=False, video_backend="pyav"
    )
    sample, rng = open_dataset(sample_path()), np.random.default_rng(0)
    for episode in itertools.islice(sample, _EPISODES):
        views = [episode.frames(camera, np.arange(_LENGTH) % episode.length) for camera in sample.cameras]
        columns = random_columns(_LENGTH, rng)
        for step in range(_LENGTH):
            frame = {name: values[step] for name, values in columns.items()}
            for camera, frames in zip(CAMERAS, views, strict=True):
                noise = rng.integers(2, size=(256, 256, 1), dtype=np.uint8).repeat(3, axis=2)
                frame[camera] = cv2.add(cv2.resize(frames[step], (256, 256), interpolation=cv2.INTER_CUBIC), noise)
            dataset.add_frame(frame | {"task": episode.task})
        dataset.save_episode()
    dataset.finalize()


def _loader(root: Path | None, model: Pi05Config, speeds: tuple[float, ...], **settings: Any) -> Loader:
    config = DataConfig(root and str(root), online_sliding_speeds=speeds, held_out_share=0, **settings)
    demos = Demonstrations.open(config)
    transforms = Transforms(demos.config, model, compute_statistics(demos), load_tokenizer(model))
    return Loader(demos, transforms, batch_size=_BATCH, seed=0)


def _batches(loader: Loader, count: int) -> Callable[[], int]:
    """A job that makes the loader's next `count` batches."""
    steps = itertools.count()
    return lambda: sum(len(loader.batch(next(steps)).samples) for _ in range(count))


def _rate(job: Callable[[], int]) -> float:
    started = time.process_time()
    return job() / (time.process_time() - started)


def _contenders(root: Path, pngs: list[bytes]) -> dict[str, Callable[[], int]]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    window = {"action": [step / _FPS for step in range(10)]}
    theirs = LeRobotDataset("local/libero", root=root, delta_timestamps=window, video_backend="pyav")
    rng = np.random.default_rng(0)
    # Most of lerobot's time goes into fetching the window of actions, which a user can slice from an array instead.
    frames = LeRobotDataset("local/libero", root=root, video_backend="pyav")
    actions = np.concatenate([episode.column("action") for episode in open_dataset(root)])

    def with_sliced_actions(row: int) -> dict[str, Any]:
        return frames[row] | {"action": actions[np.minimum(row + np.arange(10), row - row % _LENGTH + _LENGTH - 1)]}

    def decoding(decode: Callable[[bytes], object]) -> Callable[[], int]:
        return lambda: sum(decode(pngs[number]) is not None for number in rng.integers(len(pngs), size=64)) // 2

    return {
        "LeRobotDataset": lambda: len([theirs[int(row)] for row in rng.integers(len(theirs), size=4)]),
        "sliced": lambda: len([with_sliced_actions(int(row)) for row in rng.integers(len(frames), size=48)]),
        "Pillow": decoding(lambda png: np.asarray(Image.open(io.BytesIO(png)))),
        "OpenCV": decoding(lambda png: cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)),
        "one speed": _batches(_loader(root, _FULL_SIZE_INPUTS, (1,), action_limit=1.0, cache_mb=0), 3),
        "seven speeds": _batches(_loader(root, _FULL_SIZE_INPUTS, _WIDE, action_limit=1.0, cache_mb=0), 3),
    }


def _speed(root: Path, pngs: list[bytes]) -> None:
    first_pass = _rate(_batches(_loader(root, _FULL_SIZE_INPUTS, _WIDE, cache_mb=0), _EPISODES * _LENGTH // _BATCH))
    jobs = _contenders(root, pngs)
    rounds = [{name: _rate(job) for name, job in jobs.items()} for _ in range(_ROUNDS)]
    rates = {name: statistics.median(found[name] for found in rounds) for name in jobs}
    bare = max(rates["Pillow"], rates["OpenCV"])
    rows = {
        "LeRobotDataset, 10 actions sliced from memory": rates["sliced"],
        "LeRobotDataset, 10 actions by delta_timestamps": rates["LeRobotDataset"],
        "Bare PNG decoding, Pillow": rates["Pillow"],
        "Bare PNG decoding, OpenCV": rates["OpenCV"],
        "Ours, one speed": rates["one speed"],
        "Ours, seven speeds": rates["seven speeds"],
        "Ours, seven speeds, first pass (indexes the files)": first_pass,
    }
    print_table(
        f"Loading 256x256 PNGs of {np.mean([len(png) for png in pngs]) / 1000:.0f} kB from parquet ({hardware()})",
        ("Loader", "Samples a core-second", "Over the first row", "Of the quicker decoder"),
        [(name, rate, rate / rates["sliced"], f"{rate / bare:.0%}") for name, rate in rows.items()],
    )
    extra = statistics.median(found["one speed"] / found["seven speeds"] for found in rounds) - 1
    print(f"\nSeven speeds cost {extra:+.1%} over one.")

    loader, wall_rates = _loader(root, _FULL_SIZE_INPUTS, _WIDE, cache_mb=0), []
    for workers in (0, usable_cores()):
        started = time.perf_counter()
        with loader.batches(0, 8 * usable_cores(), workers=workers) as stream:
            wall_rates.append(sum(len(batch.samples) for batch in stream) / (time.perf_counter() - started))
    print(f"By the clock: {wall_rates[0]:.0f} samples a second with no workers, {wall_rates[1]:.0f} with {workers}.")


def _peak_megabytes(root: Path) -> float:
    """Runs in a process of its own. Every episode is met, and each dataset gives as many samples."""
    loader = _loader(root, _FULL_SIZE_INPUTS, _WIDE, cache_mb=0)
    _batches(loader, 16)()
    # Not getrusage, whose peak starts at the parent's.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak[0]) / 1024


def _memory(scratch: Path, episode: Path) -> None:
    rows = []
    for count in (4, 64):
        root = scratch / f"{count} copies"
        for file in start_dataset(root, [_LENGTH] * count):
            os.link(episode, file)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(
                (count, round(count * episode.stat().st_size / 2**20), pool.submit(_peak_megabytes, root).result())
            )
    print_table("Memory as the images grow", ("Episodes", "Dataset, MB", "Peak memory, MB"), rows)


def _small_video() -> None:
    loader = _loader(None, Pi05Config.tiny(speed_integration="text"), _WIDE)
    one_pass = _batches(loader, loader.demos.frame_count // _BATCH)
    rows = [("First pass, which decodes the videos", _rate(one_pass)), ("Later passes", _rate(one_pass))]
    print_table("The bundled sample into pi05_tiny, augmented, at seven speeds", ("", "Samples a core-second"), rows)


def main() -> None:
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["HF_DATASETS_CACHE"] = str(scratch / "cache")  # lerobot copies the whole dataset there
        _write_with_lerobot(scratch / "libero")
        episode = pq.ParquetFile(min((scratch / "libero").glob("data/*/*.parquet"))).read_row_group(0)[:_LENGTH]
        _speed(scratch / "libero", [cell["bytes"] for camera in CAMERAS for cell in episode[camera].to_pylist()])
        if Path("/proc/self/status").exists():
            pq.write_table(episode, scratch / "episode.parquet")
            _memory(scratch, scratch / "episode.parquet")
    _small_video()


if __name__ == "__main__":
    main()
