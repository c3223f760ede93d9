"""Datasets other than LIBERO's RLDS, and the ways to point at one."""

import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from robostage.core import DatasetError, EpisodeData, SettingsError, open_dataset, write_dataset
from robostage.preprocess import IncompleteError, PreprocessSettings, verify
from tests.preprocess.support import (
    SPATIAL,
    annotation,
    assert_same_dataset,
    convert,
    latents,
    libero_states,
    listed,
    make_episodes,
    pictures,
    write_shards,
)

RAW = libero_states(0, 6)


def write(path, columns, *, format="lerobot", cameras=("front",), task="stack", fps=20):
    frames = {name: pictures(seed, 6, (48, 64)) for seed, name in enumerate(cameras)}
    write_dataset(path, [EpisodeData(task, columns, frames)] * 2, format, fps=fps)
    return path


@pytest.mark.parametrize("below", [SPATIAL, f"{SPATIAL}/1.0.0"])
def test_the_path_may_be_a_suite_or_its_version(tmp_path, rlds_root, reference, below):
    convert(rlds_root / below, tmp_path / "out")
    assert_same_dataset(tmp_path / "out", reference)


def test_a_root_gives_liberos_suites_and_names_the_absent_ones(tmp_path, capsys):
    for suite in ("libero_goal_no_noops", "libero_90_no_noops"):
        write_shards(tmp_path / "rlds" / suite, make_episodes([1, 1]))
    convert(tmp_path / "rlds", tmp_path / "out")
    assert sorted(path.stem for path in tmp_path.glob("out/annotation/*/*")) == ["libero_goal_0000", "libero_goal_0001"]
    assert "lacks libero_spatial_no_noops" in capsys.readouterr().err


@pytest.mark.parametrize(("format", "name"), [("lerobot", "demos"), ("hdf5", "demos.hdf5")])
def test_other_formats_convert_by_their_usual_names(tmp_path, format, name):
    cameras = ("observation.images.image", "observation.images.wrist_image")
    columns = {"observation.state": RAW, "action": RAW[:, :7]}
    convert(write(tmp_path / name, columns, format=format, cameras=cameras), tmp_path / "out")
    saved = annotation(tmp_path / "out", "demos_0001")
    np.testing.assert_allclose(saved["states"], np.c_[RAW[:, :6], 2 * RAW[:, 6]])
    assert "joints" not in saved and np.array_equal(saved["observation.state.joint_position"], np.zeros((16, 7)))
    assert [bool(latents(tmp_path / "out", "demos_0001", view).any()) for view in range(3)] == [True, False, True]
    assert verify(tmp_path / "out").ok


def test_cameras_fill_views_0_2_and_1(tmp_path):
    source = write(tmp_path / "three", {"state": RAW[:, :7]}, cameras="abc")
    convert(source, tmp_path / "all", cameras=("c", "a", "b"))
    for camera, view in (("c", 0), ("a", 2), ("b", 1)):
        convert(source, tmp_path / camera, cameras=(camera,))
        difference = latents(tmp_path / "all", "three_0000", view) - latents(tmp_path / camera, "three_0000", 0)
        assert difference.abs().max() < 0.03  # the posterior's noise; another camera differs by ten times that
    np.testing.assert_array_equal(annotation(tmp_path / "all", "three_0000")["states"], RAW[:, :7])


def test_a_state_is_joined_from_columns_and_its_quaternion_converted(tmp_path):
    wxyz = Rotation.from_rotvec(RAW[:, 3:6]).as_quat(scalar_first=True).astype(np.float32)
    source = write(tmp_path / "arm", {"pos": RAW[:, :3], "quat": wxyz, "grip": RAW[:, 6]}, task="")
    flags = {"state_column": ("pos", "quat", "grip"), "instruction": "lift", "name": "mine"}
    with pytest.raises(SettingsError, match="seems to hold a quaternion"):
        convert(source, tmp_path / "out", **flags)
    convert(source, tmp_path / "out", rotation="quaternion", state_dims=(0, 1, 2, 4, 5, 6, 3, 7), **flags)
    saved = annotation(tmp_path / "out", "mine_0000")
    np.testing.assert_allclose(saved["states"], RAW[:, :7], atol=1e-5)
    assert saved["texts"] == ["lift"]


@pytest.mark.parametrize(
    ("width", "flags", "message"),
    [
        (12, {"rotation": "euler"}, "has 12 numbers.*Drop --rotation.*--state-dims"),
        (12, {"preset": "droid"}, "has 12 numbers.*needs one hand's pose.*Drop --preset"),
        (6, {"preset": "droid"}, "has 6 numbers.*needs one hand's pose"),
        (7, {"state_dims": (0, 7)}, "arm has 7 numbers.*in 0-6"),
        (7, {"state_column": ("stat",)}, "Did you mean 'state'"),
        (7, {"cameras": ("frnt",)}, "Did you mean 'front'"),
        (7, {"joints_column": "timestamp"}, "has 7 joints"),
        (7, {"preset": "droid"}, "--gripper-range OPEN CLOSED"),
        (8, {"preset": "droid", "fps": 12}, "--frame-stride 2 to accept 6 Hz"),
        (7, {"episodes": (2,)}, "has no episode 2"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_any_output(tmp_path, width, flags, message):
    source = write(tmp_path / "arm", {"state": np.zeros((6, width), np.float32)})
    with pytest.raises((SettingsError, DatasetError), match=message):
        convert(source, tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flags",
    [
        {"val_ratio": 1},
        {"val_ratio": float("nan")},
        {"frame_stride": 0},
        {"vae_batch_size": 0},
        {"cameras": tuple("abcd")},
        {"cameras": ("a", "a")},
        {"gripper_range": (1, 0)},
        {"gripper_range": (1, 1), "preset": "droid"},
        {"fit": "stretch"},
        {"state_dims": (0.5,)},
        {"whole_state": True, "preset": "droid"},
        {"name": "../up"},
        {"output_dir": "a+b"},
    ],
)
def test_bad_settings_name_their_flag(flags):
    with pytest.raises(SettingsError, match="--" + next(iter(flags)).replace("_", "-")):
        PreprocessSettings(**flags)


def test_a_lone_episode_is_not_silently_held_out(tmp_path):
    write_shards(tmp_path / SPATIAL, make_episodes([2]))
    with pytest.raises(SettingsError, match="--val-ratio 0"):
        convert(tmp_path / SPATIAL, tmp_path / "out")


def test_bridge_with_three_cameras_keeps_its_own_split(tmp_path, real_data):
    flags = {"cameras": ("image_0", "image_1", "image_2"), "episodes": (0, 24, 25, 49)}
    convert(real_data / "bridge_rlds", tmp_path / "out", **flags)
    assert listed(tmp_path / "out") == {"train": [0, 24], "val": [25, 49]}
    states = open_dataset(real_data / "bridge_rlds")[24].column("state")
    np.testing.assert_array_equal(annotation(tmp_path / "out", "bridge_dataset_0024")["states"], states)
    assert all(latents(tmp_path / "out", "bridge_dataset_0000", view).any() for view in range(3))
    assert verify(tmp_path / "out").ok


def test_a_split_that_lost_its_only_shard_renumbers_nothing(tmp_path, real_data):
    root = shutil.copytree(real_data / "bridge_rlds", tmp_path / "rlds", ignore=shutil.ignore_patterns("*-train.*"))
    with pytest.raises(IncompleteError, match=r"bridge_dataset-train\.tfrecord-00000-of-00001"):
        convert(root, tmp_path / "out", cameras=("image_0",), episodes=(0, 25))
    assert listed(tmp_path / "out") == {"train": [], "val": [25]}


def test_push_t_has_its_narrow_state_filled_with_zeros(tmp_path, real_data, capsys):
    convert(real_data / "pusht.zarr", tmp_path / "out", episodes=(3,), frame_stride=10)
    assert "5 numbers, filled to 7 with zeros" in capsys.readouterr().err
    expected = open_dataset(real_data / "pusht.zarr")[3].column("state")[::10]
    np.testing.assert_array_equal(
        annotation(tmp_path / "out", "pusht_0003")["states"], np.pad(expected, ((0, 0), (0, 2)))
    )
    assert torch.isfinite(latents(tmp_path / "out", "pusht_0003", 0)).all() and verify(tmp_path / "out").ok
