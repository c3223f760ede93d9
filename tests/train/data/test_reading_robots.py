"""Datasets whose numbers are easy to misread: each is read rightly, or the user is asked."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

from robostage.core.errors import SettingsError
from robostage.core.main import main
from robostage.train.configs.suited import suited_preset
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.retime import Retimer
from tests.train.synthetic import ARM_NAMES, episodes_of, gripper_paths, joint_paths, libero_actions, name_columns

SPEEDS = {"online_sliding_speeds": (0.5, 1, 2)}
ARM = np.dstack([joint_paths(), gripper_paths()])


@pytest.fixture
def opened(tmp_path):
    return lambda path, **data: Demonstrations.open(DataConfig(repo_id=path, **SPEEDS | data), tmp_path)


def retimed(demos, speed):
    return Retimer(demos.episodes[0].actions, demos.config.retime_settings()).episode(speed).actions


def proposed_file(opened, path):
    with pytest.raises(SettingsError, match="only their values tell") as question:
        opened(path)
    file, plot = map(Path, re.search(r"Compare (\S+) with the plot (\S+),", str(question.value)).groups())
    assert min(Image.open(plot).size) > 100
    return file


@pytest.mark.parametrize(
    ("names", "grippers"),
    [
        ([f"{side}_{name}" for side in ("left", "right") for name in ARM_NAMES], (5, 11)),
        ([f"k{side}{name}" for side in ("Left", "Right") for name in ("Waist", "Elbow", "Wrist", "Gripper")], (3, 7)),
        (["joint1", "joint2", "joint3", "joint4", "joint5", "joint6", "jointGripper"], (6,)),
    ],
)
def test_named_grippers_are_found_even_if_they_move_like_joints(opened, make_dataset, names, grippers):
    path = name_columns(make_dataset(episodes_of(joint_paths(len(names)))), names)
    assert opened(path).config.gripper_columns == grippers


def test_a_known_type_of_robot_names_its_grippers(opened, make_dataset):
    info = make_dataset(episodes_of(joint_paths(12))) / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"robot_type": "bi_so101_follower"}))
    assert opened(info.parents[1]).config.gripper_columns == (5, 11)


def test_the_roll_of_a_hand_that_points_down_is_a_rotation(opened, make_dataset):
    poses = np.dstack([joint_paths(6) / 200, gripper_paths(0, 1)])
    poses[..., 3] = 0.02 * np.sin(np.arange(60) / 5) % (2 * np.pi) - np.pi
    demos = opened(name_columns(make_dataset(episodes_of(poses)), ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]))
    assert np.ptp(poses[0, :, 3]) > 6 and demos.config.gripper_columns == (6,)
    assert np.abs(retimed(demos, 0.3)[:, 3]).min() > 3.1


@pytest.mark.parametrize(
    ("actions", "grippers"),
    [
        (ARM, (5,)),
        (np.dstack([joint_paths(12), gripper_paths(), gripper_paths(at=40)]), (12, 13)),
    ],
)
def test_unnamed_grippers_are_proposed_in_a_file_that_then_settles_it(opened, make_dataset, actions, grippers):
    path = make_dataset(episodes_of(actions))
    file = proposed_file(opened, path)
    assert opened(path, robot_file=file).config.gripper_columns == grippers
    file.rename(path / "robot.toml")
    assert opened(path).config.gripper_columns == grippers


def test_an_arm_is_never_taken_to_have_no_gripper_in_silence(opened, make_dataset):
    path = make_dataset(episodes_of(joint_paths(7)))
    with pytest.raises(SettingsError, match="Nothing names a gripper.*--data.gripper-columns"):
        opened(path)
    assert opened(path, gripper_columns=()).config.action_space == "absolute"
    assert "parts unknown" in opened(path, online_sliding_speeds=()).describe()


def test_a_gripper_beside_a_mode_switch_keeps_its_two_values(opened, make_dataset):
    hands = np.stack([libero_actions(60, np.random.default_rng(seed)) for seed in range(3)])
    actions = np.dstack([hands, joint_paths(4) / 80, gripper_paths(-1, 1, ramp=1, at=45)])
    path = make_dataset(episodes_of(actions, 0.01 * actions[..., :6].cumsum(axis=1)))
    demos = opened(path, robot_file=proposed_file(opened, path))
    for speed in (0.5, 2):
        assert set(retimed(demos, speed)[:, (6, 11)].ravel()) == {-1, 1}


def test_a_joint_that_wraps_in_its_own_units_goes_the_short_way(opened, make_dataset):
    actions = ARM.copy()
    actions[..., 4] = (70 + 1.3 * np.arange(60) + 100) % 200 - 100
    demos = opened(name_columns(make_dataset(episodes_of(actions)), ARM_NAMES))
    assert np.abs(retimed(demos, 0.3)[:, 4]).min() > 50


def test_a_file_that_the_numbers_contradict_is_refused(opened, make_dataset, tmp_path):
    (tmp_path / "robot.toml").write_text('[parts.arm]\nkind = "target"\ncolumns = "0-4"\nunit = "radians"')
    with pytest.raises(SettingsError, match="in radians, and its numbers reach"):
        opened(name_columns(make_dataset(episodes_of(ARM)), ARM_NAMES), robot_file=tmp_path / "robot.toml")


def test_commands_that_are_left_out_are_named(opened, make_dataset):
    episodes = episodes_of(ARM)
    for episode, base in zip(episodes, joint_paths(2, seed=1), strict=True):
        episode.columns["base_action"] = base.astype(np.float32)
    assert "left out: base_action" in opened(name_columns(make_dataset(episodes), ARM_NAMES)).describe()


def test_actions_that_copy_the_state_are_shifted_so_that_a_chunk_moves_at_once(make_dataset, make_loader):
    loader = make_loader(name_columns(make_dataset(episodes_of(ARM, ARM)), ARM_NAMES), batch_size=32)
    assert "shifted by one step" in loader.demos.describe()
    for sample in loader.batch(0).samples:
        np.testing.assert_allclose(
            sample.chunks[0].actions[0], ARM[sample.episode.number, min(sample.frame + 1, 59)], atol=1e-4
        )


def test_joint_targets_are_relative_and_several_episodes_are_held_out(make_dataset, make_loader):
    actions = np.dstack([joint_paths(count=40, length=20), gripper_paths(count=40, length=20, at=8)])
    loader = make_loader(name_columns(make_dataset(episodes_of(actions)), ARM_NAMES))
    assert loader.transforms.relative and len(loader.split.held_out) == 4


@pytest.mark.parametrize("tremor", [0, 1])
def test_one_count_of_a_still_joint_hardly_changes_its_bin(make_dataset, make_loader, tremor):
    actions, count = ARM.copy(), 0.088
    actions[..., 4] = 12 + tremor * count * np.random.default_rng(0).integers(0, 2, actions.shape[:2])
    state = make_loader(name_columns(make_dataset(episodes_of(actions)), ARM_NAMES)).transforms.statistics.state
    moved = state.normalize(actions[0, 0] + count * np.eye(6)[4]) - state.normalize(actions[0, 0])
    assert np.abs(moved).max() * 128 < 1


def test_no_chunk_spans_a_gap_in_the_timestamps(make_dataset, make_loader, capsys):
    whole = np.dstack([joint_paths(length=80), gripper_paths(length=80)])
    actions, states = (np.delete(each, range(30, 50), axis=1) for each in (whole, whole[:, [0, *range(79)]]))
    path = name_columns(make_dataset(episodes_of(actions, states)), ARM_NAMES)
    for file in path.glob("data/*/*.parquet"):
        table = pq.read_table(file)
        times = pa.array(np.delete(np.arange(80), range(30, 50)) / 20, pa.float32())
        pq.write_table(table.set_column(table.column_names.index("timestamp"), "timestamp", times), file)
    loader = make_loader(path, batch_size=200, **SPEEDS)
    assert "have gaps" in capsys.readouterr().err
    assert "gap" in CliRunner().invoke(main, ["info", str(path), "--check"]).output
    assert loader.demos.config.robot.largest_steps(1)[:5].max() <= np.abs(np.diff(whole[..., :5], axis=1)).max() + 1e-3
    for sample in loader.batch(0).samples:
        steps = np.diff(np.vstack([sample.state, sample.chunks[0].actions])[:, :5], axis=0)
        assert np.abs(steps).max() <= 40 * 0.08 * sample.speeds[0] * 1.6


def test_alohas_files_name_no_rate_and_are_read_at_50_hz(opened, tmp_path):
    for number, arms in enumerate(joint_paths(14)):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = arms[1:] / 40, arms[:-1] / 40
            file["observations/images/cam_high"] = np.zeros((59, 16, 16, 3), np.uint8)
    robot = opened(tmp_path).config.robot
    assert (robot.fps, robot.gripper_columns) == (50, (6, 13))


def test_the_config_follows_the_data(libero_dataset, make_dataset, tmp_path):
    arm = name_columns(make_dataset(episodes_of(ARM)), ARM_NAMES)
    chosen = [suited_preset({"repo_id": str(path)}, tmp_path) for path in (arm, libero_dataset)]
    assert chosen == ["pi05", "pi05_libero_various_speed_all"]
