"""Peak memory of preprocessing when episodes are ten times longer. The encoder is stubbed out."""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from benchmarks.common import hardware, print_table
from benchmarks.preprocess_speed import LIBERO_STEPS, ours, stubbed_vae, write_suite

_EPISODES = 2


def _write_hdf5(folder: Path, steps: int) -> Path:
    """In LIBERO's layout, with two cameras of 256x256. The second episode is a link to the first."""
    folder.mkdir()
    with h5py.File(folder / "demos.hdf5", "w") as file:
        demo = file.create_group("data/demo_0")
        demo["actions"], demo["obs/state"] = np.zeros((steps, 7)), np.zeros((steps, 7))
        camera = demo.create_dataset("obs/agentview_rgb", (steps, 256, 256, 3), np.uint8)
        camera[-1] = 128  # which gives the whole array its place in the file
        demo["obs/eye_in_hand_rgb"], file["data/demo_1"] = camera, demo
    return folder / "demos.hdf5"


def _peak_megabytes(source: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        ours(source, Path(out), stubbed_vae())
    # Not getrusage: its peak starts from the parent's.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    writers = {"HDF5": _write_hdf5, "RLDS": lambda folder, steps: write_suite(folder, _EPISODES, steps, 1)}
    rows, lengths = [], (LIBERO_STEPS, 10 * LIBERO_STEPS)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process,
    ):
        for name in sys.argv[1:] or writers:
            sources = [writers[name](Path(scratch, f"{name}_{steps}"), steps) for steps in lengths]
            short, long = fresh_process.map(_peak_megabytes, sources)
            rows.append((name, short, long, long / short))
    print_table(
        f"Peak resident memory in MB, {_EPISODES} episodes with two cameras of 256x256 ({hardware()})",
        ("Source", *(f"{steps} steps" for steps in lengths), "Ratio"),
        rows,
    )


if __name__ == "__main__":
    main()
