"""Each stage in its real image. Run with `make test-containers`; with Podman, Compose needs DOCKER_HOST."""

import os
import shutil
import stat
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from robostage.train.checkpoint import saved_steps

pytestmark = pytest.mark.containers

ROOT = Path(__file__).resolve().parents[2]
USER = os.getuid() or 4321  # under root, someone with no account in the image
ARGUMENTS = {
    "preprocess": "--episodes 0-3 --device cpu",
    "train": "--num-train-steps 20 --batch-size 8 --device cpu",
    "pbrl": "--episodes-1 0 2 4 6 --episodes-2 0 2 --n-demos-for-preference 3 --num-queries 200 --device cpu",
}


def environment(out, arguments):
    out.mkdir(exist_ok=True)
    os.chown(out, USER, -1)
    chosen = {"OUT": str(out), "ARGS": arguments, "HOST_UID": str(USER), "HOST_GID": str(os.getgid() or USER)}
    return {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))} | chosen


def run(command, out, arguments="", *, succeeds=True, **variables):
    variables = environment(out, arguments) | variables
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def engine():
    return subprocess.check_output([ROOT / "tools/engine.sh"], text=True).strip()


@pytest.fixture
def compose_run(engine):
    """Gives the command for a service. It has no --rm, with which Podman 4 reports every exit as 0."""
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    # A machine's own needs, such as a proxy's certificates, go in Compose's usual override file.
    files = ["compose.yaml", "compose.cpu.yaml", *(file.name for file in ROOT.glob("compose.override.yaml"))]
    names = []

    def command(service):
        names.append(f"robostage-test-{uuid.uuid4().hex[:8]}")
        return [*program, *(f"--file={file}" for file in files), "run", "-T", "--name", names[-1], service]

    yield command
    subprocess.run([engine, "rm", "--force", *names], capture_output=True)


@pytest.mark.parametrize("stage", ARGUMENTS)
def test_make_and_compose_give_what_a_local_run_gives(stage, compose_run, tmp_path, assert_same_results):
    run(["make", stage, "RUNTIME=local"], tmp_path / "local", ARGUMENTS[stage])
    assert "Running in the container" in run(["make", stage], tmp_path / "by make, é", ARGUMENTS[stage])
    run(compose_run(stage), tmp_path / "by compose", ARGUMENTS[stage])
    for out in (tmp_path / "by make, é", tmp_path / "by compose"):
        assert_same_results(out, tmp_path / "local")
        assert {file.lstat().st_uid for file in out.rglob("*")} == {USER}


@pytest.mark.parametrize(
    ("stage", "present", "absent"),
    [
        ("preprocess", "tensorflow diffusers", "mujoco timm lerobot robostage.train"),
        ("train", "mujoco libero", "tensorflow diffusers timm lerobot robostage.pbrl"),
        ("pbrl", "timm", "tensorflow mujoco diffusers lerobot robostage.train"),
    ],
)
def test_an_image_holds_its_own_stage_and_is_not_root(engine, tmp_path, stage, present, absent):
    names = f"{present} {absent}".split()
    code = f"import os, importlib.util as u; print(os.getuid(), *filter(u.find_spec, {names}))"
    printed = run([engine, "run", "--rm", f"robostage-{stage}", "python", "-c", code], tmp_path)
    assert f"1000 {present}" in printed.splitlines()


def test_the_train_image_draws_and_compiles_for_a_uid_with_no_account(engine, tmp_path):
    code = (
        "import os, pwd; assert os.getuid() not in [account.pw_uid for account in pwd.getpwall()];"
        "import torch; from robostage.sim import check_renderer;"
        "print(check_renderer(), torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist())"
    )
    # Podman makes up an account, and Docker does not.
    flags = os.environ.get("RUN_ARGS", "") + " --passwd=false" * (engine == "podman")
    command = ["tools/run.sh", "train", "python", "-c", code]
    assert "[3.0, 3.0]" in run(command, tmp_path, RUN_ARGS=flags, HOST_UID=str(USER + (USER == 1000)))


def test_variables_arrive_through_make_and_compose(compose_run, tmp_path):
    names = ["MUJOCO_EGL_DEVICE_ID", "ROBOSTAGE_SAVE_SECONDS", "TORCH_NCCL_BLOCKING_WAIT", "NCCL_IB_GID_INDEX"]
    for command in (["tools/run.sh", "train"], compose_run("train")):
        printed = run([*command, "env"], tmp_path, **dict.fromkeys(names, "3"))
        assert {f"{name}=3" for name in names} <= set(printed.splitlines())


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make a device")
def test_the_train_image_gets_what_nccl_needs_for_infiniband(tmp_path):
    (tmp_path / "infiniband").mkdir()
    os.mknod(tmp_path / "infiniband/uverbs0", stat.S_IFCHR, os.stat(os.devnull).st_rdev)
    (tmp_path / "infiniband/uverbs0").chmod(0o666)
    code = (
        "import ctypes, resource; open('/dev/infiniband/uverbs0', 'wb');"
        "ctypes.CDLL('libibverbs.so.1').ibv_get_device_list; ctypes.CDLL('libmlx5.so.1');"
        "print('memlock', resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])"
    )
    printed = run(
        ["tools/run.sh", "train", "python", "-c", code], tmp_path, INFINIBAND_DEVICES=f"{tmp_path}/infiniband"
    )
    highest = subprocess.check_output(["bash", "-c", "ulimit -l unlimited 2>/dev/null; ulimit -Hl"], text=True).strip()
    assert {"memlock -1", f"memlock {-1 if highest == 'unlimited' else int(highest) * 1024}"} & set(
        printed.splitlines()
    )


def test_a_containers_memory_limit_is_seen_from_a_nested_cgroup(engine, tmp_path):
    code = "from robostage.core.devices import host_memory; print(host_memory())"
    command = [engine, "run", "--rm", "--memory=1g", "--cgroupns=host", "robostage-train", "python", "-c", code]
    assert str(2**30) in run(command, tmp_path).splitlines()


@pytest.mark.skipif(bool(shutil.which("nvidia-ctk")), reason="this machine has the NVIDIA Container Toolkit")
def test_the_doctor_explains_gpus_that_the_engine_cannot_pass(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    printed = run(["make", "doctor"], tmp_path, "--no-models", PATH=path)
    assert "cannot give them to a container" in printed and "it has not reached this container" in printed
    assert "Container Toolkit" in run(["make", "train"], tmp_path, succeeds=False, PATH=path)


def test_a_real_docker_client_without_buildx_is_told_what_to_install(tmp_path):
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        pytest.skip("no engine answers Docker's client")
    if not subprocess.run(["docker", "buildx", "version"], capture_output=True).returncode:
        pytest.skip("this Docker has buildx")
    assert "docker-buildx" in run(["tools/image.sh", "unbuilt"], tmp_path, succeeds=False, RUNTIME="docker")


def test_a_stopped_train_container_saves_and_then_resumes(engine, compose_run, tmp_path, assert_same_results):
    arguments = "--num-train-steps 300 --batch-size 4 --save-interval 1000 --log-interval 5 --device cpu"
    out, command = tmp_path / "stopped", compose_run("train")
    folder = out / "sample/checkpoints/pi05_tiny/pi05_online_sliding_range_wide_text"
    metrics = folder / "metrics.jsonl"
    with subprocess.Popen(command, cwd=ROOT, env=environment(out, arguments)) as first:
        while first.poll() is None and not (metrics.exists() and '"loss"' in metrics.read_text()):
            time.sleep(0.1)
        subprocess.run([engine, "stop", "--time", "120", command[command.index("--name") + 1]], check=True)
    (stopped_at,) = saved_steps(folder)
    assert first.returncode != 0 and 0 < stopped_at < 300
    assert f"step {stopped_at}" in run(compose_run("train"), out, arguments)
    run(["make", "train"], tmp_path / "whole", arguments)
    shutil.rmtree(folder / str(stopped_at), ignore_errors=True)
    assert_same_results(out, tmp_path / "whole")
