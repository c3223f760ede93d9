import json

import h5py
import numpy as np
import pytest

from robostage.core import DatasetError, open_dataset
from robostage.core.roles import choose_cameras
from robostage.core.video import write_video

RANDOM = np.random.default_rng(0)


def write(path, groups, **attributes):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(attributes)
        for group, arrays in groups.items():
            for key, values in arrays.items():
                file[f"data/{group}/{key}"] = values
            file[f"data/{group}"].attrs["num_samples"] = 999
    return path


def test_robomimic_is_in_numeric_order_with_its_default_observation(tmp_path):
    widths = {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
    groups = {
        f"demo_{number}": {"actions": np.zeros((number + 2, 7))}
        | {f"obs/{key}": RANDOM.random((number + 2, width)) for key, width in widths.items()}
        for number in range(12)
    }
    source = open_dataset(write(tmp_path / "low_dim.hdf5", groups))
    assert [episode.length for episode in source] == list(range(2, 14))
    expected = np.hstack([groups["demo_10"][f"obs/{key}"] for key in widths])
    np.testing.assert_array_equal(source[10].column("obs"), expected)


def test_a_libero_suite_has_the_conventions_of_its_other_copies(tmp_path):
    demo = {
        "actions": np.zeros((4, 7)),
        "states": RANDOM.random((4, 20)),
        "obs/ee_states": RANDOM.random((4, 6)),
        "obs/gripper_states": RANDOM.random((4, 2)),
        "obs/eye_in_hand_rgb": np.zeros((4, 16, 16, 3), np.uint8),
        "obs/agentview_rgb": RANDOM.integers(256, size=(4, 16, 16, 3), dtype=np.uint8),
    }
    for task in ("open the drawer", "close it"):
        write(tmp_path / f"{task}.hdf5", {"demo_0": demo}, problem_info=json.dumps({"language_instruction": task}))
    source = open_dataset(tmp_path)
    assert [(episode.index, episode.task) for episode in source] == [(0, "close it"), (1, "open the drawer")]
    assert choose_cameras(source, None, "") == ("agentview_rgb", "eye_in_hand_rgb")
    np.testing.assert_array_equal(source[1].frames("agentview_rgb"), np.rot90(demo["obs/agentview_rgb"], 2, (1, 2)))
    np.testing.assert_array_equal(source[1].column("state")[:, 6:], demo["obs/gripper_states"])
    np.testing.assert_array_equal(source[1].column("states"), demo["states"])


def test_rollout_videos_may_have_one_more_frame_and_no_other_difference(tmp_path):
    rollout = {"obs": np.zeros((6, 5)), "actions": np.zeros((6, 2)), "rewards": np.zeros(6)}
    path = write(tmp_path / "rollouts.hdf5", {f"episode_{number}": rollout for number in range(4)})
    for number, count in enumerate([7, 6, 9]):
        frames = [np.full((16, 16, 3), 25 * step, np.uint8) for step in range(count)]
        write_video(tmp_path / f"videos/episode_{number}.mp4", frames, 10)
    source = open_dataset(path)
    np.testing.assert_allclose(source[0].frames("video").mean((1, 2, 3)), 25 * np.arange(6), atol=4)
    assert source[0].extra_frame("video").mean() == pytest.approx(150, abs=4)
    assert source[1].extra_frame("video") is None
    with pytest.raises(DatasetError, match="has 9 frames, but .* has 6 steps"):
        source[2].frames("video")
    with pytest.raises(DatasetError, match="episode_3.mp4"):
        source.require_files()


def test_damage_is_named(tmp_path):
    path = write(tmp_path / "demos.hdf5", {"demo_0": {"actions": np.zeros((6, 2)), "rewards": np.zeros(5)}})
    with pytest.raises(DatasetError, match="demo_0/rewards .* 5 rows for 6 actions"):
        open_dataset(path)[0].column("rewards")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DatasetError, match="demos.hdf5 is truncated"):
        open_dataset(path)
    with pytest.raises(DatasetError, match="no episodes"):
        open_dataset(write(path, {}))
