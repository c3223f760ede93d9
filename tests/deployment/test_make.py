"""The Makefile and its scripts, against a stand-in engine that records how it was called."""

import csv
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
AWKWARD = 'my data, it\'s "é" $HOME; [1]'


@pytest.fixture
def make(tmp_path):
    """Runs make, and gives its result and the words of its first `docker run`."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "docker").write_text(
        """#!/bin/sh
case "$*" in
  "build --help") echo "${BUILD_HELP---secret}" ;;
  *--gpus*) [ -z "$NO_TOOLKIT" ] || { echo "could not select device driver" >&2; exit 125; } ;;
esac
case "$*" in run*" true") exit 0 ;; run*) ;; *) exit 0 ;; esac
[ -e "$CALL" ] || printf "%s\\0" "$@" >"$CALL"
exit "${STATUS:-0}"
"""
    )
    (folder / "docker").chmod(0o755)

    def run(*words, **variables):
        call = tmp_path / "call"
        call.unlink(missing_ok=True)
        environment = {"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(tmp_path), "CALL": str(call)} | variables
        command = ["make", f"OUT={tmp_path}/out put", *words]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return result, call.read_text().split("\0")[:-1] if call.exists() else []

    return run


def after(words, flag):
    return [words[place + 1] for place, word in enumerate(words) if word == flag]


def mounts(words):
    """Each mount's target, and whether it is read-only."""
    records = csv.reader(after(words, "--mount"))
    return {Path(fields[2].removeprefix("target=")): "readonly" in fields for fields in records}


def test_an_awkward_path_arrives_whole_and_read_only(make, tmp_path):
    data = tmp_path / AWKWARD
    data.mkdir()
    result, words = make("preprocess", f"RLDS_DIR={data}")
    output = tmp_path / "out put/ctrl_world" / AWKWARD
    assert "Running in the container robostage-preprocess, with docker" in result.stderr
    assert (after(words, "--rlds-dir"), after(words, "--output-dir")) == ([str(data)], [str(output)])
    assert mounts(words) == {output: False, ROOT: True, data: True}
    assert after(words, "--user") == [f"{os.getuid()}:{os.getgid()}"]


def test_only_the_sample_gets_stand_ins_unasked(make, tmp_path):
    assert after(make("preprocess")[1], "--svd-path") == ["stand-in"]
    assert after(make("train")[1], "--train-config") == ["pi05_tiny"]
    assert after(make("preprocess", "RLDS_DIR=mine")[1], "--svd-path") == []
    words = make("train", "DATA_ROOT=~/mine", "EXP=range_base,range_wide")[1]
    assert after(words, "--train-config") == ["auto"]
    assert (after(words, "--data-root"), after(words, "--only")) == ([f"{tmp_path}/mine"], ["range_base,range_wide"])


def test_the_demo_ignores_a_users_datasets(make):
    printed = make("--dry-run", "demo", "RLDS_DIR=mine", DATA_ROOT="mine", DATASET_1="mine")[0].stdout
    assert printed.count("sample_data/demos") == 3 and "mine" not in printed


def test_what_an_input_leads_to_is_mounted_too(make, tmp_path):
    for folder in ("blobs", "snapshot", "pool/videos"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("blobs/0a", "pool/demos.hdf5"):
        (tmp_path / file).touch()
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blobs/0a")
    words = make("train", f"DATA_ROOT={tmp_path}/pool/demos.hdf5", f"ARGS=--tokenizer={tmp_path}/snapshot")[1]
    inputs = {tmp_path / name for name in ("blobs", "snapshot", "pool/videos", "pool/demos.hdf5")}
    assert {path for path, read_only in mounts(words).items() if read_only} == {ROOT, *inputs}


def test_tokens_pass_by_name_alone(make):
    result, words = make("train", HF_TOKEN="made-up-value", WANDB_API_KEY="made-up-value")
    assert {"HF_TOKEN", "WANDB_API_KEY"} <= set(after(words, "--env"))
    assert "made-up-value" not in " ".join([*words, result.stdout, result.stderr])


def test_the_review_page_is_published_on_loopback_and_only_it_can_write_the_labels(make, tmp_path):
    (dataset := tmp_path / "data/arm").mkdir(parents=True)
    (labels := tmp_path / "data/arm.labels.json").write_text("{}")
    words = make("review", f"DATA_ROOT={dataset}", "PORT=8123")[1]
    assert after(words, "--publish") == ["127.0.0.1:8123:8123"]
    assert (mounts(words)[dataset], mounts(words)[dataset.parent]) == (True, False)
    words = make("train", f"DATA_ROOT={dataset}")[1]
    assert mounts(words)[labels] and dataset.parent not in mounts(words) and "--publish" not in words


def test_tuning_variables_reach_the_container_and_the_hosts_paths_do_not(make):
    passed = ["MUJOCO_EGL_DEVICE_ID", "ROBOSTAGE_SAVE_SECONDS", "TORCH_LOGS", "TORCH_NCCL_BLOCKING_WAIT", "NCCL_IB_HCA"]
    kept = ["TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "WANDB_CACHE_DIR"]
    words = make("train", **dict.fromkeys(passed + kept, "1"))[1]
    assert set(after(words, "--env")) == {*passed, "ROBOSTAGE_LABELS"}


def test_a_docker_without_buildkit_is_told_what_to_install(make):
    result, words = make("train", BUILD_HELP="")
    assert result.returncode and "docker-buildx" in result.stderr and not words


def test_without_the_toolkit_the_doctor_explains_and_a_stage_refuses(make, tmp_path):
    (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\n")
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    assert after(make("train")[1], "--gpus") == ["all"]
    result, words = make("doctor", NO_TOOLKIT="1")
    assert not result.returncode and "Container Toolkit" in result.stderr and "doctor" in words
    result, words = make("train", NO_TOOLKIT="1")
    assert result.returncode and "Container Toolkit" in result.stderr and not words
    assert "train" in make("train", NO_TOOLKIT="1", CUDA_VISIBLE_DEVICES="")[1]


def test_infiniband_devices_come_with_no_limit_on_locked_memory(make, tmp_path):
    (tmp_path / "infiniband").mkdir()
    assert "--ulimit" not in make("train", INFINIBAND_DEVICES=f"{tmp_path}/infiniband")[1]
    (tmp_path / "infiniband/uverbs0").touch()
    words = make("train", INFINIBAND_DEVICES=f"{tmp_path}/infiniband")[1]
    assert after(words, "--device") == [f"{tmp_path}/infiniband:/dev/infiniband"]
    assert after(words, "--ulimit") == ["memlock=-1:-1"]


@pytest.mark.parametrize("target", ["eval", "report"])
def test_an_out_under_the_home_folder_finds_its_real_runs(make, tmp_path, target):
    (tmp_path / "my ~runs/checkpoints").mkdir(parents=True)
    assert after(make(target, "OUT=~/my ~runs")[1], "--project-root") == [f"{tmp_path}/my ~runs"]


@pytest.mark.parametrize("empty", ["OUT=", "OUT= "])
def test_an_empty_out_is_refused(make, empty):
    result, words = make("train", empty)
    assert result.returncode and "OUT is empty" in result.stderr and not words


@pytest.mark.parametrize(("target", "variable"), [("preprocess", "RLDS_DIR"), ("pbrl", "DATASET_1")])
def test_datasets_of_one_name_get_folders_of_their_own(make, tmp_path, target, variable):
    def run(dataset):
        """Leaves a manifest as the stage would, and gives the name of its folder."""
        words = shlex.split(make("--dry-run", target, f"{variable}={dataset}/")[0].stdout)
        (folder,) = set(map(Path, after(words, "--output-dir")))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "manifest.json").write_text(json.dumps({"sources": [{"path": str(dataset), "n": 1}]}, indent=2))
        return folder.name

    datasets = [tmp_path / parent / "demos" for parent in (AWKWARD, "b", "c")]
    for dataset in datasets:
        dataset.mkdir(parents=True)
    assert [run(dataset) for dataset in datasets * 2] == ["demos", "demos-2", "demos-3"] * 2
    (tmp_path / "b").rename(tmp_path / "moved")
    assert run(tmp_path / "moved/demos") == "demos-2"


def test_failures_pass_through(make):
    result, _ = make("pbrl", STATUS="7")
    assert result.returncode and "Error 7" in result.stderr
    result, words = make("pbrl", "RUNTIME=dokcer")
    assert result.returncode and "RUNTIME=dokcer is not known" in result.stderr and not words


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_under_sudo_the_outputs_are_the_callers(make, tmp_path):
    _, words = make("preprocess", SUDO_UID="4321", SUDO_GID="8765")
    assert after(words, "--user") == ["4321:8765"]
    made = [tmp_path / "out put", *(tmp_path / "out put").rglob("*")]
    assert [(folder.stat().st_uid, folder.stat().st_gid) for folder in made] == [(4321, 8765)] * 3
    assert tmp_path.stat().st_uid == 0


def test_the_loop_is_planned_in_the_train_container_with_every_rounds_rollouts(make, tmp_path):
    policy, first, second = inputs = [tmp_path / name for name in (AWKWARD, "monday", "tuesday too")]
    for folder in inputs:
        folder.mkdir()
    result, words = make("improve", f"POLICY={policy}", f"ROLLOUTS={first},{second}", STATUS="3")
    assert result.returncode and "robostage-train" in words and after(words, "--policy") == [str(policy)]
    assert mounts(words) == {tmp_path / "out put/improve": False, ROOT: True, **dict.fromkeys(inputs, True)}
