"""Wherever a second source meets a robot, it is matched by name, converted or refused."""

import numpy as np
import pytest

from robostage.core.errors import DatasetError, SettingsError
from robostage.train import Checkpoint, Policy
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.data.assets import compute_statistics, statistics_path
from robostage.train.open_loop import OpenLoopSettings, evaluate_open_loop
from tests.train.synthetic import ARM_NAMES, episodes_of, gripper_paths, joint_paths, libero_actions, name_columns
from tests.train.training.support import run, small_config

ARM, OTHER = (np.dstack([joint_paths(seed=seed), gripper_paths()]) for seed in (0, 1))
IN_RADIANS = OTHER * [*[np.pi / 180] * 5, 1]
SWAPPED = [1, 0, 2, 4, 3, 5]


@pytest.fixture(scope="module")
def arm_dataset(make_dataset):
    def make(actions, order=range(6), cameras=None, **settings):
        path = make_dataset(episodes_of(actions[..., order], cameras=cameras), **settings)
        return name_columns(path, [ARM_NAMES[place] for place in order])

    return make


@pytest.fixture(scope="module")
def trained(arm_dataset, tmp_path_factory):
    return run(small_config(arm_dataset(ARM), num_train_steps=1), tmp_path_factory.mktemp("base")).checkpoint.path


def second_in_mixture(first, second):
    return Demonstrations.open(DataConfig(repo_id=first, extra_repo_ids=(second,))).episodes[len(ARM)]


def test_joints_are_put_in_order_by_name(arm_dataset):
    episode = second_in_mixture(arm_dataset(ARM), arm_dataset(OTHER, SWAPPED))
    np.testing.assert_allclose(episode.actions, OTHER[0], atol=1e-4)
    np.testing.assert_allclose(episode.states[1:], OTHER[0, :-1], atol=1e-4)


def test_another_rate_is_resampled(arm_dataset):
    episode = second_in_mixture(arm_dataset(ARM), arm_dataset(OTHER, fps=40))
    np.testing.assert_allclose(episode.actions[:, :5], OTHER[0, 1::2, :5], atol=1e-3)
    np.testing.assert_allclose(episode.states[1:, :5], episode.actions[:-1, :5], atol=1e-3)
    assert episode.row(10) == 20


def test_other_units_are_refused_until_robot_files_say_how_to_convert_them(arm_dataset):
    first, second = arm_dataset(ARM), arm_dataset(IN_RADIANS)
    with pytest.raises(SettingsError, match="does not write its numbers as.*robot.toml"):
        second_in_mixture(first, second)
    for path, unit in ((first, "degrees"), (second, "radians")):
        (path / "robot.toml").write_text(f'[parts.arm]\nkind = "target"\ncolumns = "0-4"\nunit = "{unit}"')
    np.testing.assert_allclose(second_in_mixture(first, second).actions, OTHER[0], atol=1e-3)


@pytest.mark.parametrize(("opened", "closed"), [(1, 0), (1, -1)])
def test_an_opposite_gripper_is_refused_until_robot_files_say_which_end_is_open(make_dataset, opened, closed):
    hands = np.stack([libero_actions(60, np.random.default_rng(seed))[:, :6] for seed in range(3)])
    states = np.dstack([0.01 * hands.cumsum(axis=1), gripper_paths(0.08, 0.01, ramp=3, at=30)])
    ends = ((-1, 1), (opened, closed))
    paths = [make_dataset(episodes_of(np.dstack([hands, gripper_paths(*e, ramp=1, at=29)]), states)) for e in ends]
    with pytest.raises(SettingsError, match="the gripper at"):
        second_in_mixture(*paths)
    for path, each in zip(paths, ends, strict=True):
        text = '[parts.jaw]\nkind = "binary_gripper"\ncolumns = 6\nopen = {}\nclosed = {}'
        (path / "robot.toml").write_text(text.format(*each))
    assert second_in_mixture(*paths).actions[(0, -1), 6].tolist() == [-1, 1]


def test_cameras_are_matched_by_name_and_never_by_position(arm_dataset, make_loader):
    first = arm_dataset(ARM, cameras={"top": 50, "side": 200})

    def colours(cameras):
        second = arm_dataset(OTHER, cameras=cameras)
        loader = make_loader(first, extra_repo_ids=(second,), augment=False, batch_size=32, cameras=views)
        return {tuple(int(image[32, 32, 0]) for image in sample.images) for sample in loader.batch(0).samples}

    views = ("observation.images.top", "observation.images.side")
    assert colours({"side": 200, "fixed": 50}) == {(50, 200)}
    with pytest.raises(SettingsError, match=r"not clear which.*\[cameras\]"):
        colours({"one": 200, "two": 50})


def test_a_test_set_is_put_in_order_or_refused(arm_dataset, trained):
    def errors(path):
        settings = OpenLoopSettings(test_repo_id=str(path), speeds=(1,), chunks=8)
        return [(row.error, row.baseline_error) for row in evaluate_open_loop(trained, settings).errors]

    assert errors(arm_dataset(OTHER, SWAPPED)) == errors(arm_dataset(OTHER))
    with pytest.raises(SettingsError, match="does not write its numbers as"):
        errors(arm_dataset(IN_RADIANS))


def test_a_run_takes_its_joints_in_the_order_of_its_base(arm_dataset, trained, tmp_path):
    config = small_config(arm_dataset(OTHER, SWAPPED), num_train_steps=1)
    tuned = Checkpoint.open(run(config, tmp_path, pytorch_weight_path=trained).checkpoint.path)
    assert Policy(tuned).metadata["action_names"] == list(ARM_NAMES)


def test_statistics_in_other_units_are_refused(arm_dataset, tmp_path):
    config = small_config(arm_dataset(ARM), num_train_steps=1)
    theirs = Demonstrations.open(DataConfig(repo_id=arm_dataset(IN_RADIANS), relative_actions=False))
    compute_statistics(theirs).save(statistics_path(tmp_path, config.name, config.data))
    with pytest.raises(DatasetError, match="not for the robot or the units"):
        run(config, tmp_path)
