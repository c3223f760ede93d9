"""`pi05_tiny` changes its recipe for joint targets, and never a choice of the user's or of an earlier run's."""

import numpy as np
import pytest

from robostage.core.robot.limits import StepLimiter
from robostage.train import Checkpoint, Policy, train
from robostage.train.data.demonstrations import DatasetCache
from robostage.train.training.run_data import open_run_data
from tests.train.synthetic import episodes_of, gripper_paths, joint_paths, name_columns
from tests.train.training.support import folder_of, parse_arguments

NAMES = ["shoulder", "elbow", "wrist", "hand_thumb", "hand_index", "hand_middle"]
ACTIONS = np.dstack([joint_paths(3), *(gripper_paths(at=at) for at in (20, 25, 30))])
SHORT = ["--batch-size", "2", "--num-train-steps", "1", "--eval-samples", "2"]


@pytest.fixture(scope="module")
def hand(make_dataset):
    return name_columns(make_dataset(episodes_of(ACTIONS)), NAMES)


@pytest.fixture
def asked(hand, tmp_path):
    def parse(*flags, dataset=hand, name="run", config="pi05_tiny"):
        usual = ["--exp-name", name, "--project-root", str(tmp_path), "--data.repo-id", str(dataset)]
        return parse_arguments([config, *usual, "--no-wandb-enabled", *flags])

    return parse


@pytest.fixture
def with_flow(tmp_path):
    (file := tmp_path / "flow.toml").write_text('extends = "pi05_tiny"\nmodel.sampling_steps = 2\n')
    return str(file)


def settled(config, options):
    return open_run_data(config, options, DatasetCache())


def test_targets_get_the_median_chunk_and_deltas_do_not(asked, libero_dataset):
    data = settled(*asked())
    assert (data.config.model.error, data.config.model.sampling_steps) == ("absolute", 1)
    assert data.demos.config.gripper_columns == (3, 4, 5)
    assert data.demos.config.robot.relative_columns == (0, 1, 2, 3, 4, 5)
    config, options = asked(dataset=libero_dataset)
    assert settled(config, options).config == config


def test_what_the_user_chose_stays(asked, with_flow):
    flags = ["--data.speed-integration", "text", "--data.no-relative-fingers"]
    data = settled(*asked(*flags, "--num-train-steps", "600", config=with_flow))
    assert data.config.model.error == "squared" and data.config.model.time_alpha == 4
    assert data.config.model.speed_integration == "text" and data.config.num_train_steps == 600
    assert data.demos.config.robot.relative_columns == (0, 1, 2)


@pytest.mark.parametrize("flags", [[], ["--data.speed-integration", "text"]])
def test_a_run_keeps_its_recipe_when_it_is_resumed_or_built_on(asked, flags):
    first = train(*asked(*SHORT, *flags)).checkpoint
    resumed = train(*asked(*SHORT, "--num-train-steps", "2")).checkpoint
    later = train(*asked(*SHORT, "--pytorch-weight-path", str(resumed.path), name="later")).checkpoint
    assert resumed.step == 2 and first.config.model == resumed.config.model == later.config.model


def test_relative_fingers_cannot_drift_out_of_their_range(asked):
    limiter, state = StepLimiter(settled(*asked()).demos.config.robot), ACTIONS[0, 0]
    for _ in range(50):
        state = limiter(state + np.array([0, 0, 0, 7, -7, 1]), state, limiter.limits(1))
    np.testing.assert_allclose(state[3:], [100, 0, 50], atol=1e-3)


def test_fingers_are_served_in_the_robots_own_units(asked, tmp_path):
    train(*asked("--batch-size", "8", "--num-train-steps", "60", "--eval-samples", "2"))
    policy, image = Policy.load(Checkpoint.open(folder_of(tmp_path)).path), np.full((16, 16, 3), 90, np.uint8)
    for step in (5, 55):  # the hand is open, and then closed
        request = {"observation/image": image, "observation/state": ACTIONS[0, step - 1], "prompt": "lift"}
        assert np.abs(policy.infer(request)["actions"][0, 3:] - ACTIONS[0, step, 3:]).max() < 15
