import json

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core.errors import DatasetError
from robostage.core.main import main
from robostage.train import Policy
from robostage.train.open_loop import OpenLoopResult, OpenLoopSettings, evaluate_open_loop
from robostage.train.report import write_report
from tests.train.synthetic import ARM_NAMES, arm_episodes, name_columns
from tests.train.training.support import folder_of, run, small_config


@pytest.fixture(scope="module")
def trained(make_dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    run(small_config(name_columns(make_dataset(arm_episodes()), ARM_NAMES), num_train_steps=1), root)
    return folder_of(root)


def test_errors_and_the_baseline_equal_a_plain_loop(trained, monkeypatch):
    def a_degree_above_the_state(self, requests, seeds):
        return [{"actions": np.tile(request["observation/state"] + 1, (10, 1))} for request in requests]

    monkeypatch.setattr(Policy, "infer_batch", a_degree_above_the_state)
    result = evaluate_open_loop(trained, OpenLoopSettings(speeds=(1,), chunks=1000))
    assert list(result.episodes) == json.loads((trained / "1/episodes.json").read_text())["held_out"]
    columns = arm_episodes()[result.episodes[0]].columns
    states, actions = columns["observation.state"], columns["action"]
    gaps = np.concatenate([actions[frame : frame + 10] - states[frame] for frame in range(len(actions))])
    expected = [[np.abs(own - 1).mean(), np.abs(own).mean()] for own in (gaps[:, :5], gaps[:, 5], gaps)]
    assert [row.part for row in result.errors] == ["arm", "gripper", "all"]
    assert np.allclose([[row.error, row.baseline_error] for row in result.errors], expected, rtol=1e-4)


def test_the_realised_speed_is_how_far_the_chunks_go_against_the_true_ones(trained, monkeypatch):
    def half_as_far(self, requests, seeds):
        columns = arm_episodes()[json.loads((trained / "1/episodes.json").read_text())["held_out"][0]].columns
        rows = [np.abs(columns["observation.state"] - one["observation/state"]).sum(1).argmin() for one in requests]
        return [{"actions": columns["action"][np.minimum(row + np.arange(10), 59)] / 2} for row in rows]

    monkeypatch.setattr(Policy, "infer_batch", half_as_far)
    [found] = evaluate_open_loop(trained, OpenLoopSettings(speeds=(1,), chunks=30)).realised
    assert found.speed == pytest.approx(0.5, abs=0.03) and found.interval[0] <= found.speed <= found.interval[1]


def test_the_command_plots_each_speed_and_the_report_shows_it(trained):
    root = trained.parents[2]
    words = ["train", "open-loop", "--project-root", str(root), "--chunks", "4", "--speeds", "1.4"]
    output = CliRunner().invoke(main, words, catch_exceptions=False).output
    assert "1.4x is far from" in output and "Baseline's error" in output
    result = OpenLoopResult.open(root / "open_loop/pi05_tiny/run/1")
    assert [path.name for path in result.path.glob("*.png")] == ["1.4x.png"]
    assert "Predicted against true actions at 1.4x" in write_report(root).read_text()


def test_other_data_is_never_taken_for_the_held_out_episodes(trained, make_dataset):
    with pytest.raises(DatasetError, match="--test-repo-id"):
        evaluate_open_loop(
            trained, OpenLoopSettings(repo_id=name_columns(make_dataset(arm_episodes(2, seed=1)), ARM_NAMES))
        )


def test_a_relative_policy_answers_with_targets_and_names_no_controller(trained):
    policy = Policy.load(trained, device="cpu")
    request = {key: np.zeros((32, 32, 3), np.uint8) for key in policy.transforms.image_keys} | {"prompt": "lift"}
    request["simulated"] = True
    # Both states are beyond the model's last bin, so it sees no difference between them.
    near, far = (policy.infer(request | {"observation/state": np.full(6, value)}, seed=0) for value in (500.0, 600.0))
    assert np.allclose(far["actions"] - near["actions"], [100] * 5 + [0], atol=1e-3)
    assert policy.metadata["controller"] is None
