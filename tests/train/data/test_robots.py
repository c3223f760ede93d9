"""What an action is made of, relative actions, and choosing among its numbers."""

import dataclasses
import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.train_robot_speeds import chunk_speeds
from robostage.core.errors import SettingsError
from robostage.core.robot.names import read_name
from robostage.train import TrainConfig, get_config
from robostage.train.checkpoint import Checkpoint
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.retime import Retimer
from tests.train.synthetic import ARM_NAMES, arm_episodes, libero_episodes, name_columns
from tests.train.training.support import run, small_config

SPEEDS = {"online_sliding_speeds": (0.5, 1, 2)}


@pytest.fixture(scope="module")
def arm(make_dataset):
    return name_columns(make_dataset(arm_episodes()), ARM_NAMES)


def opened(path, **settings):
    return Demonstrations.open(DataConfig(repo_id=path, **SPEEDS | settings))


def kinds(demos):
    return [(part.kind, part.columns) for part in demos.config.robot.parts]


def with_columns(episodes, action=None, state=None):
    """The episodes with more numbers, each a function of the number of steps, after those of the action and state."""
    for episode in episodes:
        for name, make in (("action", action), ("observation.state", state)):
            if make is not None:
                own = episode.columns[name]
                episode.columns[name] = np.column_stack([own, make(len(own))]).astype(np.float32)
    return episodes


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("kRightHandThumbRotation", ("right", "gripper")),
        ("kLeftWristRoll", ("left", "motion")),
        ("left_forearm_roll", ("left", "motion")),
        ("gripper.pos", ("", "gripper")),
        ("right_hand_x", ("right", "motion")),
        ("ee.yaw", ("", "euler")),
        ("axis_angle1", ("", "axis_angle")),
        ("theta.vel", ("", "delta")),
        ("motor_7", ("", "motion")),
    ],
)
def test_names_are_read_as_robots_spell_them(name, meaning):
    assert read_name(name) == meaning


def test_an_arm_with_names_needs_no_flags(arm):
    demos = opened(arm)
    assert kinds(demos) == [("target", (0, 1, 2, 3, 4)), ("gripper", (5,))]
    assert "arm 0-4 (targets), gripper 5 (continuous gripper)" in demos.describe()
    config = dataclasses.replace(get_config("pi05_tiny"), data=demos.config)
    assert config.controller is None and TrainConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_a_bases_velocity_is_summed_if_named_and_asked_about_if_not(make_dataset, tmp_path):
    rng = np.random.default_rng(0)
    path = make_dataset(with_columns(arm_episodes(count=3), action=lambda steps: rng.normal(0, 20, steps)))
    with pytest.raises(SettingsError, match="follows 6, which may be velocities.*--data.robot-file"):
        opened(path)
    (tmp_path / "robot.toml").write_text(
        '[parts.base]\nkind = "delta"\ncolumns = 6\n[parts.jaw]\nkind = "gripper"\ncolumns = "5"'
    )
    expected = [("target", (0, 1, 2, 3, 4)), ("gripper", (5,)), ("delta", (6,))]
    assert kinds(opened(path, robot_file=tmp_path / "robot.toml")) == expected
    assert kinds(opened(name_columns(path, [*ARM_NAMES, "x.vel"], ARM_NAMES))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[parts.a]\nkind = "targets"\ncolumns = "0-4"', "robot.toml, part 'a'.*Did you mean 'target'"),
        ('[parts.a]\nkind = "euler"\ncolumns = "0-4"', "3 for a euler"),
        ('[parts.a]\nkind = "target"\ncolumns = ["elbow"]', "'elbow', which names none.*elbow_flex.pos"),
        ('[parts.a]\nkind = "target"\ncolumns = "0-6"', "in 0-5"),
        ('[parts.a]\nkind = "flag"\ncolumns = 0\n[parts.b]\nkind = "flag"\ncolumns = 0', "earlier part has 0"),
        ("kind = target", "not TOML"),
        ("", "not a description"),
    ],
)
def test_a_faulty_description_names_its_place(arm, tmp_path, text, message):
    (tmp_path / "robot.toml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        opened(arm, robot_file=tmp_path / "robot.toml")


def test_a_flag_that_the_data_contradicts_is_refused(arm, make_loader):
    with pytest.raises(SettingsError, match="said to be deltas, but they stay close to the state"):
        opened(arm, action_space="delta")
    assert "named like a gripper" in " ".join(make_loader(arm, gripper_columns=(), **SPEEDS).warnings)


def test_liberos_limit_is_dropped_for_targets_and_a_chosen_one_is_kept_with_a_warning(arm, make_loader):
    libero = dataclasses.replace(get_config("pi05_libero").data, repo_id=arm, action_space="absolute", **SPEEDS)
    assert Demonstrations.open(libero).config.action_limit is None
    loader = make_loader(arm, action_space="absolute", action_limit=1, **SPEEDS)
    assert loader.data_speeds.realised[2] < 0.6 and "for 2x" in loader.warnings[0]
    assert not make_loader(arm, **SPEEDS).warnings


@pytest.mark.parametrize("lag", [0, 1, 4])
def test_the_lag_of_the_state_behind_its_targets_is_measured_and_used(make_dataset, make_loader, lag):
    episodes = arm_episodes()
    for episode in episodes:
        targets = episode.columns["action"]
        episode.columns["observation.state"] = targets[np.maximum(np.arange(len(targets)) - lag, 0)]
    loader = make_loader(name_columns(make_dataset(episodes), ARM_NAMES), **SPEEDS)
    assert loader.demos.config.tracking_lag == pytest.approx(lag, abs=0.11) and not loader.warnings


def test_a_rotation_that_flips_its_sign_stays_near_half_a_turn(make_dataset):
    episodes, half_turn = libero_episodes(count=2), np.array([2.22, 2.22, 0])
    for episode in episodes:
        signs = np.where(np.arange(len(episode.columns["action"])) // 5 % 2, -1, 1)
        episode.columns["action"][:, 3:6] = signs[:, None] * half_turn
        episode.columns["observation.state"][:, :3] = np.random.default_rng(0).normal(size=(len(signs), 3))
    demos = opened(make_dataset(episodes))
    slow = Retimer(demos.episodes[0].actions, demos.config.retime_settings()).episode(0.3).actions[:, 3:6]
    assert (Rotation.from_rotvec(slow).inv() * Rotation.from_rotvec(half_turn)).magnitude().max() < 0.01


def test_a_column_that_is_nearly_always_still_is_normalised_by_its_extremes(make_dataset, make_loader):
    episodes = libero_episodes()
    for episode in episodes:
        episode.columns["action"][:, 4] = 0
    episodes[2].columns["action"][9, 4] = 0.05
    path = make_dataset(episodes)
    loader = make_loader(path, **SPEEDS)
    assert loader.demos.config.gripper_columns == (6,)
    assert np.abs(loader.transforms.model_actions(episodes[2].columns["action"])[:, 4]).max() == pytest.approx(1)


def test_relative_actions_are_retimed_then_subtracted_and_the_state_is_added_back(arm, make_loader):
    loader = make_loader(
        arm, relative_actions=True, chunk_steps=10, batch_size=64, model={"state_input": False}, **SPEEDS
    )
    batch, transforms = loader.batch(0), loader.transforms
    states = np.stack([sample.state for sample in batch.samples])
    true = np.stack([sample.chunks[0].actions for sample in batch.samples])
    learned = transforms.statistics.actions.denormalize(batch.targets.actions.numpy()[..., :6])
    assert np.allclose(learned, true - states[:, None] * [1, 1, 1, 1, 1, 0], atol=1e-3)
    assert np.allclose(transforms.raw_actions(batch.targets.actions, states), true, atol=1e-3)
    assert 0.95 < (batch.targets.actions[batch.targets.action_mask][:, :5].abs() <= 1).float().mean() < 1
    assert "observation/state" in transforms.request_keys
    with pytest.raises(SettingsError, match="relative to the state"):
        transforms.raw_actions(batch.targets.actions)


def test_deltas_cannot_be_relative(libero_dataset):
    with pytest.raises(SettingsError, match="Relative actions need targets"):
        opened(libero_dataset, relative_actions=True)


def test_dims_are_chosen_by_name_range_or_pattern_and_a_request_may_have_all(arm, make_loader):
    loader = make_loader(arm, action_dims=("gripper.pos", "wrist_*"), state_dims=("2-5",), relative_actions=True)
    whole, transforms = opened(arm).episodes[0], loader.transforms
    assert np.array_equal(loader.demos.episodes[0].actions, whole.actions[:, [5, 3, 4]])
    assert transforms.action_names == ("gripper.pos", "wrist_flex.pos", "wrist_roll.pos")
    assert loader.demos.config.robot.matching_state == (3, 1, 2)
    requests = [{"observation/state": state} for state in (whole.states[7], whole.states[7, 2:])]
    assert np.array_equal(transforms.request_states(requests), [whole.states[7, 2:]] * 2)


def test_a_run_of_the_first_release_keeps_its_split_and_resumes_with_the_right_retiming(arm, tmp_path, capsys):
    config = small_config(arm, data=SPEEDS | {"split_seed": 3}, num_train_steps=1, seed=3)
    file = run(config, tmp_path).checkpoint.path / "checkpoint.json"
    saved = json.loads(file.read_text())
    for name in ("robot", "split_seed"):
        del saved["config"]["data"][name]
    file.write_text(json.dumps(saved | {"format_version": 1}))
    run(config.updated({"num_train_steps": 2, "data": {"split_seed": None}}), tmp_path)
    assert "now retimes them correctly" in capsys.readouterr().err
    resumed = Checkpoint.open(file.parents[1])
    assert (resumed.step, resumed.config.data.split_seed, resumed.config.data.robot.parts[1].kind) == (2, 3, "gripper")


@pytest.mark.parametrize(
    ("name", "settings", "grippers"),
    [
        ("g1_bottle", {}, range(14, 26)),
        ("groot_gr1", {"cameras": ("observation.images.ego_view",), "action_dims": ("*_arm", "*_hand")}, range(14, 26)),
        ("pusht.zarr", {}, ()),
    ],
)
def test_real_robots_move_at_the_commanded_speed(real_data, name, settings, grippers):
    demos = opened(real_data / name, gripper_dwell=0, **settings)  # the dwell is meant to slow a fast chunk
    assert demos.config.gripper_columns == tuple(grippers)
    assert chunk_speeds(demos) == pytest.approx([0.5, 2], rel=0.1)
