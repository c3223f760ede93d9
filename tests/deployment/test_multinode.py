"""What run_train_multinode.sh tells its launchers, and how it reads a site's settings."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/run_train_multinode.sh"
ALIAS = "127.0.2"  # another way to write 127.0.0.2, which torch does not take for this machine


@pytest.fixture
def dry_run(tmp_path):
    (tmp_path / "site.env").touch()

    def run(**variables):
        environment = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "DRY_RUN": "1", "DATA_ROOT": "/data"}
        environment |= {"ENV_FILE": str(tmp_path / "site.env")} | variables
        return subprocess.run([SCRIPT, "job", "pi05_tiny", "run"], env=environment, capture_output=True, text=True)

    return run


def test_the_node_behind_an_alias_hosts_the_rendezvous(dry_run):
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import RendezvousParameters
    from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend
    from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname

    with socket.create_server(("127.0.0.1", 0)) as probe:
        site = {"WORKER_NUM": "2", "NGPU": "1", "MASTER_ADDR": ALIAS, "PORT": str(probe.getsockname()[1])}
    config = run.config_from_args(run.parse_args(shlex.split(dry_run(**site).stdout)[3:]))[0]
    assert not _matches_machine_hostname(ALIAS)
    options = config.rdzv_configs | {"read_timeout": "10"}
    _, store = create_backend(RendezvousParameters("c10d", config.rdzv_endpoint, "job", 2, 2, **options))
    assert store.add("nodes", 1) == 1

    second = dry_run(**site)  # which cannot listen there
    assert "is_host" not in second.stdout and "IS_HOST=1" in second.stderr
    assert "is_host=1" in dry_run(**site, IS_HOST="1").stdout
    assert "is_host=1" in dry_run(**site, NODE_RANK="0").stdout


def test_dlrover_needs_its_own_master(dry_run):
    assert "DLROVER_MASTER_ADDR is ''" in dry_run(LAUNCHER="dlrover").stderr
    site = {"LAUNCHER": "dlrover", "WORKER_NUM": "2"}
    assert "DLROVER_MASTER_ADDR is ''" in dry_run(**site, MASTER_ADDR="127.0.0.1").stderr
    site["DLROVER_MASTER_ADDR"] = "127.0.0.1:1107"
    assert "NODE_RANK is not set" in dry_run(**site).stderr
    assert dry_run(**site, NODE_RANK="1").stdout.startswith("dlrover-run --network-check --nnodes=2")


@pytest.mark.parametrize("line", ["NCCL_DEBUG = WARN", 'NCCL_DEBUG="WARN', "NCCL_IB_HCA=$UNSET_NAME"])
def test_an_error_in_the_env_file_names_the_file_and_the_line(dry_run, tmp_path, line):
    (tmp_path / "site.env").write_text(f"PORT=2207\r\n{line}\r\n")
    result = dry_run()
    assert result.returncode == 2 and not result.stdout
    assert f"{tmp_path}/site.env: line 2: " in result.stderr and "/dev/fd" not in result.stderr
