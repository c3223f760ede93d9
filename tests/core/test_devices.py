import getpass
import os
import pwd

import pytest
from click.testing import CliRunner

from robostage.core import cli, devices

GIB = 2**30
JOB_V2 = "system.slice/slurmstepd.scope/job_7"
JOB_V1 = "slurm/uid_1000/job_7"


@pytest.mark.parametrize(
    ("own", "files"),
    [
        # Slurm, under cgroup version 2 and version 1. The limit is the job's, and the task has none.
        (
            f"0::/{JOB_V2}/step_0/user/task_0",
            {
                f"{JOB_V2}/memory.max": GIB,
                f"{JOB_V2}/cpu.max": "50000 100000",
                f"{JOB_V2}/step_0/user/task_0/memory.max": "max",
                f"{JOB_V2}/step_0/user/task_0/cpu.max": "max 100000",
            },
        ),
        (
            f"4:memory:/{JOB_V1}/step_0\n2:cpu,cpuacct:/{JOB_V1}/step_0\n1:name=systemd:/\n0::/",
            {
                f"memory/{JOB_V1}/memory.limit_in_bytes": GIB,
                f"memory/{JOB_V1}/step_0/memory.limit_in_bytes": 2**63 - 4096,
                f"cpu/{JOB_V1}/cpu.cfs_quota_us": 100000,
                f"cpu/{JOB_V1}/cpu.cfs_period_us": 100000,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
        # A container, which sees its own cgroup as the root, whatever its path is said to be.
        ("0::/docker/0a1b", {"memory.max": GIB, "cpu.max": "100000 100000"}),
    ],
)
def test_the_tightest_limit_above_a_process_counts(tmp_path, monkeypatch, own, files):
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert devices.host_memory() > GIB and devices.usable_cores() == 64
    for name, value in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert (devices.host_memory(), devices.usable_cores()) == (GIB, 1)


def test_torch_finds_its_cache_for_a_uid_with_no_account(monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    uid = max(account.pw_uid for account in pwd.getpwall()) + 1
    monkeypatch.setattr(os, "getuid", lambda: uid)
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.setenv(name, "")
    with pytest.raises((KeyError, OSError)):
        getpass.getuser()
    result = CliRunner().invoke(cli.command("cache")(lambda: print(default_cache_dir())))
    assert result.output.strip().endswith(f"torchinductor_uid{uid}")
