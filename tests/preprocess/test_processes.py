import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from robostage.core.distributed import DistributedContext
from robostage.core.readers.tfrecord import Record
from robostage.preprocess import IncompleteError, PreprocessSettings
from robostage.preprocess.reading.suites import find_suites, open_suites, plan_jobs, share_jobs
from tests.preprocess.support import SPATIAL, STATE, WRIST, assert_same_dataset, convert, listed, write_shards

SCRIPT = Path(__file__).parents[2] / "scripts" / "preprocess_libero.py"


def jobs_of(source):
    settings = PreprocessSettings(rlds_dir=source)
    (suite,), _ = open_suites(find_suites(source, None), settings)
    return plan_jobs(suite, settings)


def test_two_processes_under_accelerate_equal_one_and_report_both_their_failures(tmp_path, episodes):
    spoilt = list(episodes)
    spoilt[1] = episodes[1] | {STATE: episodes[1][STATE] * np.nan}
    spoilt[3] = episodes[3] | {WRIST: [*episodes[3][WRIST][:-1], b"no picture"]}
    write_shards(tmp_path / SPATIAL, spoilt)
    shares = [{job.position for job in share_jobs(jobs_of(tmp_path), set(), rank, 2)} for rank in (0, 1)]
    assert 1 in shares[0] and 3 in shares[1]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Without --multi_gpu, accelerate starts one process on a machine with no GPU.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port), SCRIPT]
    flags = ["--rlds_dir", tmp_path / SPATIAL, "--output_dir", tmp_path / "two", "--svd_path", "stand-in"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(tmp_path / "no-config")}
    result = subprocess.run([*launch, *flags, "--device", "cpu"], capture_output=True, text=True, env=environment)

    assert result.returncode != 0 and "Rank 0 of 2" in result.stderr, result.stderr
    assert result.stderr.count("libero_spatial_0001: ") == result.stderr.count("libero_spatial_0003: ") == 1
    assert result.stdout.count("Wrote 4 episodes") == 1
    assert listed(tmp_path / "two") == {"train": [0, 2, 4], "val": [5]}
    with pytest.raises(IncompleteError):
        convert(tmp_path / SPATIAL, tmp_path / "one")
    assert_same_dataset(tmp_path / "two", tmp_path / "one")


def test_a_process_reads_only_its_own_records(tmp_path, rlds_root, monkeypatch):
    jobs, reads, read = jobs_of(rlds_root), [], Record.read
    records = [entry.record for entry in jobs[0].suite.source.entries]
    monkeypatch.setattr(Record, "read", lambda record: reads.append(records.index(record)) or read(record))
    monkeypatch.setattr(DistributedContext, "_join", lambda context, timeout: setattr(context, "world_size", 3))
    monkeypatch.setattr(DistributedContext, "gather", lambda context, value: [value])
    monkeypatch.setenv("WORLD_SIZE", "3")
    convert(rlds_root, tmp_path / "out")
    own = [job.position for job in share_jobs(jobs, set(), 0, 3)]
    # With no features.json, two records give the schema, and three tell whether the state ends in two fingers. The
    # first process also checks the first episode's state.
    assert len(own) == 2 and sorted(reads) == sorted([0, 1, 0, 1, 2, 0, *own])


def test_what_is_left_after_a_crash_is_shared_out_afresh(rlds_root):
    jobs = jobs_of(rlds_root)
    finished = {job.entry.id for job in share_jobs(jobs, set(), 0, 2)}
    shares = [share_jobs(jobs, finished, rank, 2) for rank in (0, 1)]
    assert sorted(job.position for share in shares for job in share) == list(range(6))
    assert all(any(job.entry.id not in finished for job in share) for share in shares)
