"""A policy with random weights, which jumps about, must still move a mock arm gently or not at all."""

import json
import sys
import time

import numpy as np
import pytest
from lerobot.scripts import lerobot_rollout

from robostage.core.client import ActionStream, PolicyClient, ServerError, guard, stream
from robostage.core.errors import SettingsError
from robostage.train import Policy
from robostage.train.data import Transforms
from robostage.train.export import export_checkpoint
from robostage.train.model import Pi05Config
from robostage.train.serving import PolicyServer
from tests.train.model.support import scrambled_checkpoint
from tests.train.synthetic import ARM_NAMES, episodes_of, gripper_paths, joint_paths, name_columns

DEMONSTRATED = np.dstack([np.add(joint_paths(), [200, -150, 100, 300, 250]), gripper_paths()])
LIMITS = 2 * np.abs(np.diff(DEMONSTRATED, axis=1)).max(axis=(0, 1))[:5] + 1e-3
PARKED, IMAGE, RATE = np.array([165.0, -115, 65, 335, 215, 0]), np.zeros((16, 16, 3), np.uint8), 20
OTHER_ORDER = [3, 0, 5, 1, 4, 2]


class SlowPolicy(Policy):
    def infer(self, request, seed=None):
        time.sleep(0.4)
        return super().infer(request, seed)


def export(make_dataset, root, **data):
    dataset = name_columns(make_dataset(episodes_of(DEMONSTRATED)), ARM_NAMES)
    state_input = data.get("relative_actions", True)
    model = Pi05Config.tiny(speed_integration="text", sampling_steps=1, action_horizon=30, state_input=state_input)
    checkpoint = scrambled_checkpoint(root, dataset, model, **data)
    return export_checkpoint(checkpoint, root / "exported", format="lerobot-plugin")


@pytest.fixture(scope="module")
def exported(make_dataset, tmp_path_factory):
    return export(make_dataset, tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="module")
def blind_to_the_state(make_dataset, tmp_path_factory):
    return export(make_dataset, tmp_path_factory.mktemp("arm"), relative_actions=False)


@pytest.fixture
def rollout(tmp_path, monkeypatch):
    """Run `lerobot-rollout` on an arm that lists its joints in another order. Gives its poses, in the policy's."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(lerobot_rollout, "init_logging", lambda: None)

    def drive(folder, *more, start=PARKED):
        flags = {
            "robot.discover_packages_path": "benchmarks.mock_arm",
            "robot.type": "mock_arm",
            "robot.log": tmp_path / "ticks.json",
            "robot.calibration_dir": tmp_path,
            "robot.joints": json.dumps([ARM_NAMES[place].removesuffix(".pos") for place in OTHER_ORDER]),
            "robot.start": json.dumps(start[OTHER_ORDER].tolist()),
            "robot.views": '["top"]',
            "policy.path": folder,
            "fps": RATE,
            "duration": 3,
            "play_sounds": "false",
            "return_to_initial_position": "false",
        }
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", *(f"--{name}={flags[name]}" for name in flags), *more])
        lerobot_rollout.main()
        return np.vstack([start, np.array(sent())[:, np.argsort(OTHER_ORDER)]])

    def sent():
        log = tmp_path / "ticks.json"
        return [tick["targets"] for tick in json.loads(log.read_text()) if tick["targets"]] if log.exists() else []

    drive.sent = sent
    return drive


@pytest.mark.parametrize("inference", ["sync", "rtc"])
@pytest.mark.parametrize(("policy", "max_step"), [("exported", None), ("blind_to_the_state", 2)])
def test_under_lerobot_rollout_with_400_ms_added_no_step_exceeds_the_limit(
    rollout, request, inference, policy, max_step
):
    folder, cap = request.getfixturevalue(policy), [f"--policy.max_step={max_step}"] * bool(max_step)
    with PolicyServer(SlowPolicy.load(folder), port=0) as server:
        poses = rollout(folder, f"--policy.server={server.url}", f"--inference.type={inference}", *cap)[:, :5]
    shares = np.abs(np.diff(poses, axis=0)) / np.minimum(LIMITS, max_step or np.inf)
    assert 0.9 < shares.max() <= 1


@pytest.mark.parametrize("inference", ["sync", "rtc"])
def test_each_joint_gets_its_own_targets_in_whatever_order_the_arm_lists_them(
    rollout, exported, monkeypatch, inference
):
    goal = PARKED + np.array([3, -2, 4, -1, 5, 6])
    monkeypatch.setattr(Transforms, "raw_actions", lambda _, chunks, states: np.tile(goal, (*chunks.shape[:2], 1)))
    np.testing.assert_allclose(rollout(exported, f"--inference.type={inference}", "--duration=2")[-1], goal)


@pytest.mark.parametrize(
    ("flags", "start", "message"),
    [
        (["--fps=29"], PARKED, "trained at 20 Hz and the loop runs at 29"),
        (["--policy.speed=1.4"], PARKED, "1.4x is far from"),
        ([], PARKED * np.pi / 180, "far outside the demonstrations"),
    ],
)
def test_lerobot_rollout_stops_before_the_arm_moves(rollout, exported, flags, start, message):
    with pytest.raises(SettingsError, match=message):
        rollout(exported, *flags, start=start)
    assert not rollout.sent()


def test_the_plugin_refuses_a_server_that_runs_another_checkpoint(rollout, exported, blind_to_the_state):
    other = Policy.load(blind_to_the_state)
    with PolicyServer(other, port=0) as server, pytest.raises(SettingsError, match="was exported from"):
        rollout(exported, f"--policy.server={server.url}")
    assert not rollout.sent()


def test_a_client_refuses_a_server_that_came_back_with_another_checkpoint(exported, blind_to_the_state):
    request = {"images": {"cam_high": IMAGE}, "state": PARKED}  # as from ALOHA, with no prompt
    with PolicyServer(Policy.load(exported), port=0) as server:
        client = PolicyClient(server.url)
        assert client.infer(request)["actions"].shape == (30, 6)
    with pytest.raises(ServerError, match="is gone"):
        client.infer(request)
    port = int(server.url.rpartition(":")[2])
    with PolicyServer(Policy.load(blind_to_the_state), port=port), pytest.raises(ServerError, match="another"):
        client.infer(request)


def test_a_request_in_other_units_is_refused_and_a_droid_client_gets_no_positions(exported):
    policy = Policy.load(exported)
    with pytest.raises(SettingsError, match="far outside the demonstrations"):
        policy.infer({"observation/image": IMAGE, "observation/state": PARKED * np.pi / 180})
    droid = {"exterior_image_1_left": IMAGE, "joint_position": PARKED[:5], "gripper_position": PARKED[5]}
    droid = {f"observation/{key}": value for key, value in droid.items()}
    with pytest.raises(SettingsError, match="takes a reply for joint velocities"):
        policy.infer(droid)
    assert policy.infer(droid | {"action_space": "joint_position"})["actions"].shape == (30, 6)


def test_a_request_may_name_its_joints_in_its_own_order(exported):
    policy, names = Policy.load(exported), [ARM_NAMES[place] for place in OTHER_ORDER]
    usual = policy.infer({"observation/image": IMAGE, "observation/state": PARKED}, seed=0)["actions"]
    request = {"observation/image": IMAGE, "observation/state": PARKED[OTHER_ORDER], "state_names": names}
    np.testing.assert_array_equal(policy.infer(request, seed=0)["actions"], usual[:, OTHER_ORDER])


def stream_poses(folder, monkeypatch, loop_rate, **settings):
    """The poses of an arm under `ActionStream`, on a clock that moves one tick with each step."""
    poses, ticks = [PARKED], [0]
    for module in (guard, stream):
        monkeypatch.setattr(module, "monotonic", lambda: ticks[0] / loop_rate)
    with PolicyServer(Policy.load(folder), port=0) as server, ActionStream(server.url, timeout=60, **settings) as own:
        while len(poses) < 60 and ticks[0] < 20_000:
            if (action := own.step({"observation/image": IMAGE, "observation/state": poses[-1]})) is not None:
                poses.append(action)
            ticks[0] += 1
            time.sleep(0.005)
    return np.array(poses)[:, :5]


def test_a_stream_limits_each_step_with_no_flag_and_resamples_only_when_told(exported, monkeypatch):
    assert 0.9 < (np.abs(np.diff(stream_poses(exported, monkeypatch, RATE), axis=0)) / LIMITS).max() <= 1
    with pytest.raises(SettingsError, match="calls `step` 60 times a second"):
        stream_poses(exported, monkeypatch, 3 * RATE)
    with pytest.raises(SettingsError, match="resample=True"):
        stream_poses(exported, monkeypatch, 3 * RATE, rate=3 * RATE)
    poses = stream_poses(exported, monkeypatch, 3 * RATE, rate=3 * RATE, resample=True)
    assert 0.3 < (np.abs(np.diff(poses, axis=0)) / LIMITS).max() <= 1 / 3
