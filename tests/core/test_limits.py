"""Files of a few kilobytes that declare absurd sizes are refused before anything is allocated by those sizes."""

import json
import struct
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from tests.core.odd_datasets import CAMERA, write_lerobot, write_rlds, write_table

# Once the libraries are loaded, the process may grow by 256 MB and compute for 20 s.
CAPPED = """
import resource, sys
import av, cv2, h5py, psutil, pyarrow.parquet, zarr
from robostage.core import DatasetError, open_dataset
from robostage.core.summary import summarise

def outcome(path):
    try:
        return summarise(open_dataset(path), read_everything=True).faults
    except DatasetError as error:
        return error

assert not any(map(outcome, sys.argv[1:3]))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 20,) * 2)
for path in sys.argv[3:]:
    print(outcome(path))
"""


def hdf5(path, steps=4, width=7, side=16):
    with h5py.File(path, "w") as file:
        file.create_dataset("data/demo_0/actions", (steps, width), "f4", chunks=(1, 1))
        file.create_dataset("data/demo_0/obs/image", (steps, side, side, 3), "f4", chunks=(1, 8, 8, 3))
    return path


def replay_buffer(path, episodes=1, steps=4, chunk=4):
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", shape=(episodes,), chunks=(1,), dtype="i8")[0] = steps
    root.create_array("data/action", shape=(steps, 7), chunks=(chunk, 7), dtype="f4")
    return path


def huge_png(root):
    file = sorted(write_lerobot(root, "v2.1", pngs=True).glob("data/*/*"))[1]
    rows = pq.read_table(file).to_pylist()
    png = rows[3][CAMERA]["bytes"]
    rows[3][CAMERA]["bytes"] = png[:16] + struct.pack(">II", 30_000, 30_000) + png[24:]
    write_table(file, pa.Table.from_pylist(rows))
    return root


def long_episode(root):
    file = sorted(write_lerobot(root, "v2.1", pngs=True).glob("data/*/*"))[1]
    write_table(file, pa.table({"episode_index": np.ones(1_000_001, np.int8)}))
    return root


def many_records(root):
    splits = [{"name": "train", "shardLengths": [str(10**12)]}]
    (write_rlds(root) / "1.0.0/dataset_info.json").write_text(json.dumps({"splits": splits}))
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_absurd_sizes_are_refused_under_a_cap_on_memory(tmp_path):
    cases = {
        hdf5(tmp_path / "steps.hdf5", steps=10**11): "100,000,000,000 steps",
        hdf5(tmp_path / "width.hdf5", width=10**8): "100,000,000 numbers a step",
        hdf5(tmp_path / "both.hdf5", steps=10**6, width=10**6): "1,000,000,000,000 numbers",
        hdf5(tmp_path / "side.hdf5", side=10**5): "100,000 pixels",
        replay_buffer(tmp_path / "episodes.zarr", episodes=10**11): "100,000,000,000 episodes",
        replay_buffer(tmp_path / "steps.zarr", steps=10**11): "100,000,000,000 steps",
        huge_png(tmp_path / "png"): "30,000 pixels",
        long_episode(tmp_path / "rows"): "1,000,001 steps",
        many_records(tmp_path / "rlds"): "1,000,000,000,000 episodes",
    }
    sound = [write_lerobot(tmp_path / "sound", "v2.1", pngs=True), replay_buffer(tmp_path / "sound.zarr")]
    done = subprocess.run([sys.executable, "-c", CAPPED, *sound, *cases], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for line, (path, size) in zip(done.stdout.splitlines(), cases.items(), strict=True):
        assert str(path) in line and size in line and "robostage reads up to" in line
