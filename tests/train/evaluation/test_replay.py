import json

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import open_dataset
from robostage.sim import Env, RecordSettings, SimulatorError, make_env, record, recorded_start
from robostage.train.commands.replay import command
from robostage.train.evaluation import ReplaySettings, replay_dataset
from robostage.train.evaluation.replay import read_replay
from robostage.train.retime import retime_episode


def replay(*arguments):
    return CliRunner().invoke(command, [*map(str, arguments), "--workers", "0"])


def test_the_default_retiming_succeeds_at_the_commanded_speed(recording, tmp_path):
    results = replay_dataset(recording, tmp_path, ReplaySettings(speeds=(0.5, 2)), workers=1)
    assert [(result.task, result.controller) for result in results] == [("lift", "widened"), ("pick_place", "widened")]
    for score in (score for result in results for score in result.scores):
        assert score.success_rate == 1
        assert score.realised_speed == pytest.approx(score.speed, rel=0.1)
    assert read_replay(tmp_path / "replay.json") == results


def test_on_the_stock_controller_the_limit_succeeds_where_clipping_fails(recording, tmp_path):
    settings = ReplaySettings(speeds=(2.5,), controllers=("stock",), schemes=("anchored", "blocks"), episodes=(0,))
    limited, clipped = (result.scores[-1] for result in replay_dataset(recording, tmp_path, settings, workers=0))
    assert (limited.success_rate, limited.clipped_share) == (1, 0)
    assert 1.3 < limited.realised_speed < 2.5
    assert clipped.success_rate == 0
    assert clipped.clipped_share > 0.1


def test_results_shared_between_controllers_are_those_of_a_plain_loop(recording, tmp_path):
    changes = {"action_limit": None, "gripper_dwell": 0}
    settings = ReplaySettings(speeds=(1.3,), controllers=("widened", "stock"), changes=changes, episodes=(0,))
    episode = open_dataset(recording)[0]
    task, start = recorded_start(episode)
    for result in replay_dataset(recording, tmp_path, settings, workers=0):
        with make_env(task, controller=result.controller) as env:
            for outcome in result.outcomes:
                actions = retime_episode(episode.column("action"), outcome.speed)
                env.reset(start)
                successes = [env.step(action) for action in actions]
                assert (outcome.success, outcome.steps) == (True, np.argmax(successes) + 1)
    assert len((tmp_path / "played.jsonl").read_text().splitlines()) == 3  # 1x is played once


def test_a_crash_is_reported_and_only_it_is_played_again(recording, tmp_path, monkeypatch):
    resets, reset = [], Env.reset

    def crash_on_second(env, start):
        resets.append(start)
        if len(resets) == 2:
            raise SimulatorError("The physics broke down.")
        reset(env, start)

    monkeypatch.setattr(Env, "reset", crash_on_second)
    arguments = (recording, "--project-root", tmp_path, "--speeds", 2, "--episodes", 0)
    first = replay(*arguments)
    assert first.exit_code == 1
    assert "lift, start 0, 2x: The physics broke down." in first.output
    [saved] = json.loads((tmp_path / "replays/demos/replay.json").read_text())["results"]
    assert [(score["episodes"], score["crashes"]) for score in saved["scores"]] == [(1, 0), (0, 1)]
    second = replay(*arguments)
    assert (second.exit_code, len(resets)) == (0, 3)
    assert "lift, widened controller, anchored" in second.output


def test_failed_rollouts_are_no_demonstrations(tmp_path):
    settings = RecordSettings(tasks=("lift",), episodes=1, cameras=(), failure_rate=1)
    result = replay(record(tmp_path / "failures", settings, workers=0), "--project-root", tmp_path)
    assert (result.exit_code, "no successful episode" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "no simulator state"),
        (("--speeds", 0), "speed of 0"),
        (("--action-limit", "high"), "'--action-limit': 'high' is not a valid float"),
        (("--gripper-dwell", -1), "--gripper-dwell is -1"),
    ],
)
def test_mistakes_get_one_message_and_write_nothing(libero_dataset, tmp_path, arguments, message):
    result = replay(libero_dataset, "--project-root", tmp_path, *arguments)
    assert result.exit_code != 0
    assert message in result.output
    assert not list(tmp_path.iterdir())
