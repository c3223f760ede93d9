"""Servers and plain objects as policies, and gymnasium's environments."""

import contextlib
import json
import threading

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner
from openpi_client import msgpack_numpy
from websockets.sync.server import serve

from robostage.core import EpisodeData, open_dataset, write_dataset
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.main import main
from robostage.train import Policy
from robostage.train.evaluation import EvalSettings, evaluate
from robostage.train.evaluation.recording import record_rollouts
from robostage.train.evaluation.settings import RolloutSettings
from robostage.train.open_loop import OpenLoopSettings, evaluate_open_loop
from robostage.train.report import write_report
from robostage.train.serving import PolicyServer
from tests.train.training.support import run, small_config

PUSHT = "gym:gym_pusht/PushT-v0"


def pusht_episodes(seeds):
    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
    for seed in seeds:
        seen, actions = [env.reset(seed=seed)[0]], []
        for step in range(20):
            actions.append(np.float32([256 + 9 * step, 100 + 3 * seed + 5 * step]))
            seen.append(env.step(actions[-1])[0])
        columns = {
            "observation.state": np.float32([one["agent_pos"] for one in seen[:-1]]),
            "action": np.array(actions),
        }
        yield EpisodeData(
            "push the block", columns, {"observation.images.top": np.array([o["pixels"] for o in seen[:-1]])}
        )


@pytest.fixture(scope="module")
def pusher(tmp_path_factory):
    root = tmp_path_factory.mktemp("pusher")
    for name, seeds in (("demos", range(3)), ("unseen", range(3, 5))):
        write_dataset(root / name, pusht_episodes(seeds), fps=10)
    data = {"action_space": "absolute", "gripper_columns": (), "relative_actions": True}
    return run(small_config(str(root / "demos"), data=data, num_train_steps=1), root).checkpoint


class Circler:
    """Goes round the table's middle, through the block."""

    def infer(self, request):
        x, y = request["observation/state"] - 256
        angles = np.arctan2(y, x) + 0.3 * np.arange(1, 7)
        return {"actions": 256 + 70 * np.stack([np.cos(angles), np.sin(angles)], axis=1)}


@contextlib.contextmanager
def openpi_server(policy):
    """openpi's protocol, with its own packing and with empty metadata."""

    def converse(connection):
        connection.send(msgpack_numpy.packb({}))
        for message in connection:
            connection.send(msgpack_numpy.packb(policy.infer(msgpack_numpy.unpackb(message))))

    with serve(converse, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def test_best_rewards_equal_a_plain_gymnasium_loop(tmp_path):
    env, expected = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos"), []
    for seed in (1000, 1001, 1002):
        observation, rewards = env.reset(seed=seed)[0], []
        for _ in range(12):
            for action in Circler().infer({"observation/state": observation["agent_pos"]})["actions"][:5]:
                observation, reward, *_ = env.step(action.astype(np.float32))
                rewards.append(reward)
        expected.append(max(rewards))
    assert len(set(expected)) == 3

    flags = f"--tasks {PUSHT} --seed 1000 --starts 3 --max-steps 60 --workers 0 --prompt push --project-root {tmp_path}"
    with openpi_server(Circler()) as url:
        nameless, named = (
            CliRunner().invoke(main, f"train eval {url} {flags} {name}") for name in ("", "--name circler")
        )
    assert nameless.exit_code == 1 and "--name" in nameless.output
    assert f"Mean best reward in {PUSHT}: {np.mean(expected):.3g}" in named.output
    lines = (tmp_path / "evaluations/external/circler/0-gym/episodes.jsonl").read_text().splitlines()
    assert [json.loads(line)["best_reward"] for line in lines] == pytest.approx(expected)
    assert "Mean best reward" in write_report(tmp_path).read_text() and any(tmp_path.glob("report/clips/*/*/*.mp4"))


@pytest.mark.parametrize("delay", [0, 2])
def test_a_server_gives_the_outcomes_and_the_recording_of_its_own_process(pusher, tmp_path, delay):
    settings = EvalSettings(tasks=(PUSHT,), starts=2, max_steps=15, videos=0, delay_steps=delay)
    recording = RolloutSettings(tasks=(PUSHT,), starts=2, steps=12, video=False, delay_steps=delay)
    with PolicyServer(Policy(pusher), port=0) as server:
        assert str(pusher.project_root) not in json.dumps(Policy(pusher).metadata)
        own, served = (evaluate(each, settings, project_root=tmp_path, workers=0) for each in (pusher.path, server.url))
        datasets = [
            open_dataset(record_rollouts(each, tmp_path / name, recording, workers=0))
            for name, each in (("own", pusher.path), ("served", server.url))
        ]
    assert own.outcomes == served.outcomes and (own.path.name, served.path.name) == ("1-gym", "1-gym-served")
    for first, second in zip(*datasets, strict=True):
        assert (first.length, first.task) == (12, "push the block")
        np.testing.assert_array_equal(first.column("action"), second.column("action"))

    env, episode = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos"), datasets[0][1]
    seen = [env.reset(seed=episode.metadata["seed"])[0], *(env.step(action)[0] for action in episode.column("action"))]
    np.testing.assert_allclose(episode.column("observation.state"), [one["agent_pos"] for one in seen[:-1]], rtol=1e-6)
    np.testing.assert_array_equal(episode.frames("observation.images.pixels"), [one["pixels"] for one in seen[:-1]])


def test_a_server_gives_the_simulators_outcomes_too(checkpoint, tmp_path):
    settings = EvalSettings(speeds=(1,), starts=1, max_steps=10, videos=0)
    with PolicyServer(Policy.load(checkpoint), port=0) as server:
        own, served = (evaluate(each, settings, project_root=tmp_path, workers=0) for each in (checkpoint, server.url))
    assert own.outcomes == served.outcomes and served.tasks == ["lift"] and served.run_id == own.run_id


def test_open_loop_errors_are_the_same_through_a_server(pusher, tmp_path):
    unseen = OpenLoopSettings(chunks=4, test_repo_id=str(pusher.project_root / "unseen"))
    with PolicyServer(Policy(pusher), port=0) as server:
        own, served = (evaluate_open_loop(each, unseen, project_root=tmp_path) for each in (pusher.path, server.url))
        with pytest.raises(SettingsError, match="the data that the policy was trained on"):
            evaluate_open_loop(server.url, OpenLoopSettings(test_repo_id=str(pusher.project_root / "demos")))
    assert own.errors == served.errors and own.path != served.path


def test_open_loop_finds_the_horizon_of_a_policy_that_does_not_tell_it(pusher, libero_dataset, tmp_path):
    settings = OpenLoopSettings(chunks=4, test_repo_id=str(pusher.project_root / "unseen"), name="circler")
    with openpi_server(Circler()) as url:
        assert (
            evaluate_open_loop(url, settings.updated({"action_space": "absolute"}), project_root=tmp_path).horizon == 6
        )

    class Narrow:
        def infer(self, request):
            return {"actions": np.zeros((5, 2))}

    with pytest.raises(DatasetError, match="gives 2 numbers"):
        evaluate_open_loop(Narrow(), settings.updated({"test_repo_id": libero_dataset}), project_root=tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": ("gym:nowhere/Task-v0",)}, "cannot be found"),
        ({"tasks": ("gym:gym_pusht/PushT-v9",)}, "cannot be found"),
        ({"tasks": (PUSHT, "lift")}, "one kind of environment"),
        ({"env_args": "{oops"}, "--env-args"),
        ({"env_args": '{"colour": 1}'}, "--env-args"),
        ({"env_args": '{"obs_type": "state"}'}, "reads a state of 2 numbers"),
        ({"controller": "stock"}, "left out for a gym: task"),
        ({"tasks": ("gym:CartPole-v1",)}, "takes the actions Discrete"),
        ({"tasks": ("lift",)}, "the simulator takes deltas of 7"),
    ],
    ids=str,
)
def test_an_environment_that_does_not_fit_is_refused_and_nothing_is_written(pusher, tmp_path, changes, message):
    with pytest.raises(SettingsError, match=message):
        evaluate(pusher.path, EvalSettings(**{"tasks": (PUSHT,)} | changes), project_root=tmp_path, workers=0)
    assert not any(tmp_path.iterdir())
