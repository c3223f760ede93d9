"""Damaged input: each fault is named, the good episodes keep their numbers, and a repair completes the dataset."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from robostage.core import DatasetError, RobostageError
from robostage.core.files import exclusive
from robostage.core.main import main
from robostage.preprocess import IncompleteError, verify
from robostage.preprocess.encoding.vae import load_vae
from tests.preprocess.support import (
    IMAGE,
    JOINTS,
    SPATIAL,
    STATE,
    WRIST,
    assert_same_dataset,
    convert,
    listed,
    make_episode,
    make_episodes,
    write_shards,
)

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123\n"
WEIGHTS = "vae/diffusion_pytorch_model.safetensors"


def run(source, out, *words):
    flags = ["--rlds-dir", source, "--output-dir", out, "--svd-path", "stand-in", "--device", "cpu", *words]
    return CliRunner().invoke(main, ["preprocess", "run", *map(str, flags)])


def with_nan(values):
    values = values.copy()
    values[4, 2] = np.nan
    return values


def cut_end(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("key", "spoil", "cause"),
    [
        (WRIST, lambda jpegs: [*jpegs[:10], b"no picture", jpegs[11]], "Frame 10 of camera 'wrist_image'"),
        (IMAGE, lambda jpegs: [jpegs[0][:2000], *jpegs[1:]], "is a corrupt JPEG"),
        (STATE, with_nan, "'state' is NaN or infinite at step 4"),
        (JOINTS, with_nan, "'joint_state' is NaN or infinite at step 4"),
        (STATE, lambda states: states[:-1], "has 11 rows for 12 steps"),
        (WRIST, lambda jpegs: jpegs[:-2], "has 10 rows for 12 steps"),
    ],
)
def test_a_bad_episode_fails_alone(tmp_path, episodes, reference, key, spoil, cause):
    write_shards(tmp_path / SPATIAL, [episodes[0], episodes[1] | {key: spoil(episodes[1][key])}, *episodes[2:]])
    out = tmp_path / "out"
    result = run(tmp_path / SPATIAL, out)
    assert result.exit_code == 1 and "Traceback" not in result.output
    assert "libero_spatial_0001: " in result.stderr and cause in result.stderr and "00000-of-00003" in result.stderr
    assert listed(out) == {"train": [0, 2, 3, 4], "val": [5]}
    assert not list(out.rglob("*_0001*")) and verify(out).ok

    write_shards(tmp_path / SPATIAL, episodes)
    assert convert(tmp_path / SPATIAL, out).frames == 2 * 12
    assert_same_dataset(out, reference)


def test_a_failed_episode_leaves_no_video(tmp_path):
    broken = make_episode(0, 2)
    broken[WRIST][1] = b"no picture"
    write_shards(tmp_path / SPATIAL, [broken, make_episode(1, 1)])
    with pytest.raises(IncompleteError):
        convert(tmp_path / SPATIAL, tmp_path / "out", videos=True)
    assert [path.name for path in tmp_path.glob("out/videos/*/*")] == ["libero_spatial_0001"]


def test_a_short_column_in_the_first_episode_does_not_pass_for_a_narrower_one(tmp_path):
    first, *others = make_episodes([8, 2, 2])
    write_shards(tmp_path / SPATIAL, [first | {STATE: first[STATE][:7]}, *others])  # 56 numbers: 8 rows of 7
    with pytest.raises(IncompleteError, match="libero_spatial_0000: .* 7 rows for 8 steps"):
        convert(tmp_path / SPATIAL, tmp_path / "out")
    assert listed(tmp_path / "out") == {"train": [1], "val": [2]}


@pytest.mark.parametrize(
    ("spoil", "cause", "train"),
    [
        (lambda shard: shard.write_bytes(POINTER), "is a Git LFS pointer", [0, 1, 4]),
        (lambda shard: shard.unlink(), "Missing", [0, 1, 4]),
        (cut_end, "is truncated", [0, 1, 2, 4]),
        (flip_a_bit, "fails its checksum", [0, 1, 2, 4]),
    ],
)
def test_a_bad_shard_loses_only_its_own_episodes(tmp_path, episodes, reference, spoil, cause, train):
    shard = write_shards(tmp_path / SPATIAL, episodes, shard_lengths=True)[1]
    spoil(shard)
    result = run(tmp_path / SPATIAL, tmp_path / "out")
    assert result.exit_code == 1 and str(shard) in result.stderr and cause in result.stderr
    assert listed(tmp_path / "out") == {"train": train, "val": [5]}
    assert len(json.loads((tmp_path / "out" / "manifest.json").read_text())["failures"]) == 5 - len(train)

    write_shards(tmp_path / SPATIAL, episodes)
    assert convert(tmp_path / SPATIAL, tmp_path / "out").kept == len(train) + 1
    assert_same_dataset(tmp_path / "out", reference)


def test_a_suite_with_unknowable_numbers_is_refused_and_the_others_go_on(tmp_path, episodes):
    write_shards(tmp_path / "rlds" / SPATIAL, episodes)[1].unlink()
    write_shards(tmp_path / "rlds" / "libero_goal_no_noops", make_episodes([1, 1]))
    with pytest.raises(IncompleteError, match=f"suite {SPATIAL}: .*00001-of-00003 is missing.*have no numbers"):
        convert(tmp_path / "rlds", tmp_path / "out")
    assert sorted(path.stem for path in tmp_path.glob("out/annotation/*/*")) == ["libero_goal_0000", "libero_goal_0001"]


def test_a_lost_last_shard_puts_no_episode_in_the_wrong_split(tmp_path, episodes):
    write_shards(tmp_path / SPATIAL, episodes, a_shard=3)[-1].unlink()
    with pytest.raises(IncompleteError, match="libero_spatial_0002: Whether .* is held out"):
        convert(tmp_path / SPATIAL, tmp_path / "out", val_ratio=0.5)
    assert listed(tmp_path / "out") == {"train": [0, 1], "val": []}
    write_shards(tmp_path / SPATIAL, episodes, a_shard=3)
    convert(tmp_path / SPATIAL, tmp_path / "out", val_ratio=0.5)
    assert listed(tmp_path / "out") == {"train": [0, 1, 2], "val": [3, 4, 5]}


@pytest.mark.parametrize("shard_lengths", [False, True])
def test_a_clone_without_git_lfs_gets_one_message(tmp_path, episodes, shard_lengths):
    for shard in write_shards(tmp_path / SPATIAL, episodes, shard_lengths=shard_lengths):
        shard.write_bytes(POINTER)
    with pytest.raises(DatasetError, match="00000-of-00003 is a Git LFS pointer.*git lfs pull"):
        convert(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_misspelt_suite_a_missing_path_and_an_empty_folder_get_one_message_each(tmp_path, rlds_root):
    (tmp_path / "empty").mkdir()
    for source, words, message in [
        (rlds_root, ["--suites", SPATIAL, "libero_spacial_no_noops"], f"Did you mean '{SPATIAL}'?"),
        (tmp_path / "nowhere", [], "nowhere does not exist"),
        (tmp_path / "empty", [], "empty is empty"),
    ]:
        result = run(source, tmp_path / "out", *words)
        assert result.exit_code == 1 and message in result.stderr and len(result.output.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def drop_a_tensor(path):
    save_file({key: each for key, each in load_file(path).items() if key != "encoder.conv_in.bias"}, path)


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        (WEIGHTS, lambda path: path.unlink(), "vae has the VAE's config and no weights"),
        (WEIGHTS, lambda path: path.write_bytes(POINTER), "safetensors is a Git LFS pointer"),
        (WEIGHTS, cut_end, "safetensors is damaged"),
        (WEIGHTS, drop_a_tensor, "encoder.conv_in.bias"),
        ("vae/config.json", lambda path: path.unlink(), "no vae/config.json"),
        (
            "vae/config.json",
            lambda path: path.write_text('{"_class_name": "AutoencoderKL"}'),
            "describes AutoencoderKL,",
        ),
        ("", shutil.rmtree, "svd does not exist"),
    ],
)
def test_a_vae_that_cannot_be_used_is_named(tmp_path, rlds_root, svd_folder, file, spoil, message):
    spoil(shutil.copytree(svd_folder, tmp_path / "svd") / file)
    with pytest.raises(RobostageError, match=message):
        convert(rlds_root, tmp_path / "out", svd_path=str(tmp_path / "svd"))
    assert not (tmp_path / "out").exists()


def test_the_default_vae_is_the_local_folder_else_the_hubs_and_never_the_stand_in(tmp_path, svd_folder, monkeypatch):
    def refuse(repository, file):
        raise OSError("403 Forbidden")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(RobostageError, match="stabilityai/stable-video-diffusion-img2vid .* 403"):
        load_vae()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, file: svd_folder / file)
    downloaded = load_vae()
    shutil.copytree(svd_folder, tmp_path / "checkpoints" / "svd")
    local = load_vae()
    assert (downloaded.name, local.name) == (
        "stabilityai/stable-video-diffusion-img2vid",
        f"{tmp_path}/checkpoints/svd",
    )
    assert downloaded.fingerprint == local.fingerprint == load_vae(svd_folder / "vae").fingerprint


def test_weights_that_give_nan_write_no_episode(tmp_path, svd_folder):
    weights = shutil.copytree(svd_folder, tmp_path / "svd") / WEIGHTS
    save_file(load_file(weights) | {"quant_conv.bias": load_file(weights)["quant_conv.bias"] * np.nan}, weights)
    write_shards(tmp_path / SPATIAL, make_episodes([1]))
    with pytest.raises(IncompleteError, match="The VAE gave NaN"):
        convert(tmp_path / SPATIAL, tmp_path / "out", svd_path=str(tmp_path / "svd"), val_ratio=0)
    assert not list(tmp_path.glob("out/*/train/*"))


def test_two_runs_cannot_share_an_output(rlds_root, output):
    with exclusive(output / ".lock", "it"), pytest.raises(RobostageError, match="Another process"):
        convert(rlds_root, output)


def test_a_folder_with_only_half_precision_weights_loads_as_float32(tmp_path, svd_folder):
    load_vae(svd_folder).model.half().save_pretrained(tmp_path / "vae", variant="fp16")
    assert str(load_vae(tmp_path).model.dtype) == "torch.float32"
