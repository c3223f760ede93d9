"""The sbatch template under a real Slurm, and the real DLRover. Run with `make test-cluster`, as root.

The daemons live in a network namespace that has only loopback, and keep all their files in a temporary folder.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from robostage.core.sample import sample_path

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(os.getuid() != 0, reason="a namespace needs root")]

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 900
TINY = "--batch-size 2 --log-interval 1 --eval-samples 2 --num-workers 0 --no-wandb-enabled --device cpu"
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=30
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
MpiDefault=none
KillWait=300
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=1 Gres=gpu:1
NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=1 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(1)


@contextlib.contextmanager
def started(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def inside():
    """The words that run a command on a machine called localhost, which has only loopback."""
    # glibc resolves no name for Slurm while 127.0.0.1 is the only address.
    script = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
    script += " && hostname localhost && echo ready && exec sleep infinity"
    with started(["unshare", "--net", "--uts", "sh", "-c", script], stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield ["nsenter", f"--target={holder.pid}", "--net", "--uts"]


@pytest.fixture(scope="module")
def slurm(inside, tmp_path_factory):
    """Runs one of Slurm's commands against two nodes, each of which has a made-up GPU."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("Slurm and munge are not installed")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]

    def run(*command, cwd=None, **variables):
        return subprocess.check_output([*inside, *map(str, command)], cwd=cwd, env=environment | variables, text=True)

    with contextlib.ExitStack() as daemons:
        daemons.enter_context(started([*inside, "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files]))
        wait_until((folder / "munge.socket").exists)
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "a"], ["slurmd", "-D", "-N", "b"]):
            daemons.enter_context(started([*inside, *command], env=environment))
        try:
            yield run
        finally:
            run("scancel", "--user=root")
            wait_until(lambda: not run("squeue", "--noheader"))


@pytest.mark.parametrize(("nodes", "contained"), [(2, False), (1, True)], ids=["venv", "apptainer"])
def test_a_job_saves_before_its_time_limit_requeues_and_resumes(slurm, tmp_path, nodes, contained):
    if contained and not (shutil.which("apptainer") and os.environ.get("TRAIN_SIF")):
        pytest.skip("this needs apptainer, and TRAIN_SIF to name an image of robostage-train")
    site = {"DATA_ROOT": str(sample_path()), "PROJECT_ROOT": "my runs", "MASTER_ADDR": "127.0.0.1"}
    # A cluster's users have no capabilities, so root asks Apptainer for none.
    site |= {"IMAGE": os.environ["TRAIN_SIF"], "APPTAINER_NO_PRIVS": "1"} if contained else {"ROBOSTAGE": str(ROOT)}
    submit = ["sbatch", "--parsable", f"--nodes={nodes}", "--gpus-per-node=1", ROOT / "scripts/train.sbatch"]
    flags = [*TINY.split(), "--num-train-steps=1000000", "--save-interval=1000000", "--overwrite"]
    job = slurm(*submit, "pi05_tiny", "run", *flags, cwd=tmp_path, **site).strip()
    run_dir, log = tmp_path / "my runs/checkpoints/pi05_tiny/run", tmp_path / f"slurm-{job}.out"

    def field(name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]

    def await_job(condition):
        wait_until(lambda: condition() or field("JobState") in ("FAILED", "COMPLETED"), log.read_text)
        assert condition(), log.read_text()

    def logged_steps():
        return (run_dir / "metrics.jsonl").read_text().count('"loss"') if (run_dir / "metrics.jsonl").exists() else 0

    def saves():
        return sorted(int(path.name) for path in run_dir.glob("[0-9]*"))

    await_job(logged_steps)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=15")  # so the warning is due now
    await_job(lambda: field("Restarts") == "1" and field("JobState") == "PENDING")
    (saved,) = saves()
    assert saved == logged_steps()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    await_job(lambda: logged_steps() > saved)
    assert f"Resuming from step {saved}" in log.read_text()

    slurm("scancel", job)
    await_job(lambda: field("JobState") == "CANCELLED")
    assert saves()[-1] == logged_steps() > saved and field("Restarts") == "1"


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="DLRover imports telnetlib, which Python 3.13 lacks")
def test_dlrover_trains_through_its_master(inside, tmp_path):
    packages = tmp_path / "dlrover"
    install = ["uv", "pip", "install", "--python", sys.executable, "--target", packages, "dlrover[k8s]==0.6.1"]
    subprocess.run(install, cwd=tmp_path, check=True)
    variables = os.environ | {"PATH": f"{packages}/bin:{os.environ['PATH']}", "PYTHONPATH": str(packages)}
    variables |= {"LAUNCHER": "dlrover", "DLROVER_MASTER_ADDR": "127.0.0.1:7100", "NGPU": "1", "MAX_RESTARTS": "0"}
    variables |= {"DATA_ROOT": str(sample_path()), "PROJECT_ROOT": str(tmp_path)}
    master = [sys.executable, "-m", "dlrover.python.master.main", "--platform=local", "--port=7100", "--job_name=job"]
    script = [ROOT / "scripts/run_train_multinode.sh", "job", "pi05_tiny", "run", "--num-train-steps=2", *TINY.split()]
    with started([*inside, *master], cwd=tmp_path, env=variables):
        subprocess.run([*inside, *script], cwd=tmp_path, env=variables, check=True, timeout=PATIENCE)
    assert (tmp_path / "checkpoints/pi05_tiny/run/2/model.safetensors").exists()
