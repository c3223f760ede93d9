"""The Makefile and its scripts, against a stand-in engine that records how it was called."""

import csv
import os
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
        '#!/bin/sh\n[ "$1" = run ] || exit 0\n[ -e "$CALL" ] || printf "%s\\0" "$@" >"$CALL"\nexit "${STATUS:-0}"\n'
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
    assert after(words, "--train-config") == ["pi05_libero_various_speed_all"]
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
