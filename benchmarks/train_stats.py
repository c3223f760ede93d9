"""Exact statistics for a dataset of LIBERO's size, beside a plain read of the same two columns.

The pictures in this dataset cannot be decoded, so a run that tried to would fail.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import hardware, print_table
from robostage.core.files import read_json_lines, write_json, write_text
from robostage.train.data import DataConfig, Demonstrations, ensure_statistics, statistics_path
from robostage.train.experiments import select_experiments

EPISODES, FRAMES = 1693, 273_465
CAMERAS = ("observation.images.image", "observation.images.image2")
WIDTHS = {"observation.state": 8, "action": 7}
_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"


def start_dataset(root: Path, lengths: Sequence[int]) -> list[Path]:
    """Write the metadata of a LeRobot v2.1 dataset in LIBERO's shapes, and give the paths of its episode files."""
    features = {name: {"dtype": "image", "shape": [256, 256, 3]} for name in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": [width]} for name, width in WIDTHS.items()}
    info = {"codebase_version": "v2.1", "fps": 20, "chunks_size": 1000, "data_path": _DATA_PATH, "features": features}
    write_json(root / "meta" / "info.json", info | {"total_episodes": len(lengths)})
    entries = [{"episode_index": n, "tasks": [f"task {n % 40}"], "length": size} for n, size in enumerate(lengths)]
    write_text(root / "meta" / "episodes.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries))
    files = [root / _DATA_PATH.format(episode_chunk=n // 1000, episode_index=n) for n in range(len(lengths))]
    for folder in {file.parent for file in files}:
        folder.mkdir(parents=True)
    return files


def random_columns(length: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    columns = {name: rng.normal(0, 0.3, (length, width)).clip(-0.9, 0.9) for name, width in WIDTHS.items()}
    columns["action"][:, -1] = np.where(np.arange(length) < length // 2, -1, 1)
    return {name: values.astype(np.float32) for name, values in columns.items()}


def _lengths() -> list[int]:
    """LIBERO's own episode lengths if the test data is at hand, else even ones with the same sum."""
    listing = Path(os.environ.get("ROBOSTAGE_TEST_DATA", "")) / "libero_meta" / "episodes.jsonl"
    if listing.is_file():
        return [entry["length"] for entry in read_json_lines(listing)]
    return np.diff(np.linspace(0, FRAMES, EPISODES + 1).astype(int)).tolist()


def _write_dataset(root: Path) -> list[Path]:
    lengths, rng = _lengths(), np.random.default_rng(0)
    files = start_dataset(root, lengths)
    pictures = pa.array([{"bytes": b"no picture", "path": "frame.png"}] * max(lengths))
    for file, length in zip(files, lengths, strict=True):
        columns = random_columns(length, rng)
        table = {name: pa.FixedSizeListArray.from_arrays(columns[name].ravel(), size) for name, size in WIDTHS.items()}
        pq.write_table(pa.table(dict.fromkeys(CAMERAS, pictures[:length]) | table), file)
    return files


def _plain_quantiles(files: list[Path]) -> np.ndarray:
    table = pa.concat_tables(pq.ParquetFile(file).read(list(WIDTHS), use_threads=False) for file in files)
    values = [table[name].combine_chunks().flatten().to_numpy().reshape(-1, width) for name, width in WIDTHS.items()]
    return np.quantile(np.hstack(values, dtype=np.float64), [0.01, 0.99], axis=0)


def _all_experiments(root: Path, project: Path, norm_source: str) -> np.ndarray:
    demos = Demonstrations.open(DataConfig.from_dict({"repo_id": root, "norm_source": norm_source}))
    for experiment in select_experiments():
        config = dataclasses.replace(
            demos.config, asset_id=experiment.asset_id, online_sliding_speeds=experiment.speeds
        )
        found = ensure_statistics(demos.with_config(config), statistics_path(project, "pi05_libero", config))
    return np.hstack([[part.q01, part.q99] for part in (found.state, found.actions)])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch) / "libero"
        files = _write_dataset(root)
        command = [sys.executable, "-m", "robostage.core", "train", "norm-stats", "--config-name=pi05_libero"]
        command += [f"--repo-id={root}", f"--project-root={scratch}"]
        jobs = {
            "pyarrow and numpy alone, with no checks": lambda: _plain_quantiles(files),
            "all six experiments, in one process": lambda: _all_experiments(root, Path(scratch) / "1x", "1x"),
            "`train norm-stats`, start to finish": lambda: subprocess.run(command, check=True, capture_output=True),
            "all six with `--norm-source retimed`": lambda: _all_experiments(root, Path(scratch) / "re", "retimed"),
        }
        results, clock, core = [], [], []
        for job in jobs.values():
            started, used = time.perf_counter(), sum(os.times()[:4])
            results.append(job())
            clock.append(time.perf_counter() - started)
            core.append(sum(os.times()[:4]) - used)
    print_table(
        f"Statistics of {FRAMES:,} frames in {EPISODES:,} files ({hardware()})",
        ("Work", "Seconds", "Core-seconds", "Core-seconds over the baseline's"),
        zip(jobs, clock, core, [used / core[0] for used in core], strict=True),
    )
    print(f"\nLargest difference from the baseline's quantiles: {np.abs(np.subtract(*results[:2])).max():.1g}")


if __name__ == "__main__":
    main()
