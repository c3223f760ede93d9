"""The guard between a queue of actions and a mock arm, on a clock that the test moves."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robostage.core.client import guard as guard_module
from robostage.core.client.guard import ArmGuard
from robostage.core.errors import SettingsError
from robostage.core.robot.description import NO_STATE, Robot
from robostage.core.robot.measuring import measured
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.recording import Recording

RATE, NAMES = 10, ("pan", "lift", "elbow", "gripper")
STEPS = np.arange(200)[:, None]
TARGETS = np.column_stack([60 * np.sin(STEPS * [0.03, 0.05, 0.08]), 100 * (STEPS // 50 % 2)])
LARGEST = np.abs(np.diff(TARGETS, axis=0)).max(axis=0)[:3]
COUNTS_PER_DEGREE, MIDDLE_COUNT = 4096 / 360, 2048


def metadata(actions=TARGETS, states=None, parts=None, follows=True):
    width = actions.shape[1]
    parts = parts or (ActionPart("arm", "target", (0, 1, 2)), ActionPart("gripper", "gripper", (3,)))
    dims, names = tuple(range(width)), NAMES[:width]
    robot = Robot(parts, dims if follows else (NO_STATE,) * width, dims, dims, width, names, names, RATE)
    states = actions if states is None else states
    robot = measured(robot, Recording.of([(np.concatenate([states[:1], states[:-1]]), actions)]))
    return {"robot": robot.to_dict(), "state_column": "state", "speed_integration": "text", "speeds": [0.5, 1, 2]}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(guard_module, "monotonic", lambda: clock.now)
    return clock


def command(guard, state, action, **request):
    return guard.command({"state": state} | request, lambda _: None if action is None else np.array(action, float))


@pytest.mark.parametrize("seed", range(40))
def test_no_command_exceeds_the_limit_whatever_the_latency_pauses_start_and_chunks(seed, clock):
    rng = np.random.default_rng(seed)
    scale, shift = (COUNTS_PER_DEGREE, MIDDLE_COUNT) if seed % 2 else (1, 0)
    guard = ArmGuard(metadata(states=scale * TARGETS + shift, follows=scale == 1), RATE)
    max_step, order = rng.choice([None, 2.0]), rng.permutation(4)
    names = [NAMES[place] for place in order]
    pose, queue, speed, moved = np.append(rng.uniform(-65, 65, 3), 0), [], 1.0, 0
    for _ in range(150):
        clock.now += rng.uniform(0.5, 1.5) / RATE
        if rng.random() < 0.05:  # a pause, in which someone moves the arm
            clock.now += rng.uniform(0.5, 30)
            pose = np.append(rng.uniform(-60, 60, 3), pose[3])
        if rng.random() < 0.2:  # a chunk that ignores the last one, after some ticks with nothing
            chunk = np.column_stack([rng.uniform(-65, 65, (steps := rng.integers(1, 15), 3)), np.full(steps, 50)])
            queue, speed = [None] * rng.integers(0, 8) + list(chunk[:, order]), rng.choice([0.5, 1, 2])
        request = {"speed": speed, "max_step": max_step, "state_names": names, "action_names": names}
        sent = command(guard, (scale * pose + shift)[order], queue.pop(0) if queue else None, **request)
        if sent is not None:
            sent = sent[np.argsort(order)].astype(float)
            assert (np.abs(sent - pose)[:3] <= np.minimum(2 * speed * LARGEST, max_step or np.inf) + 1e-3).all()
            pose, moved = sent, moved + 1
    assert moved > 20


def test_the_demonstrations_pass_unchanged_to_an_arm_that_lags(clock):
    states = TARGETS[np.maximum(STEPS[:, 0] - 3, 0)]
    guard = ArmGuard(metadata(states=states), RATE)
    for state, target in zip(np.concatenate([states[:1], states[:-1]]), TARGETS, strict=True):
        clock.now += 1 / RATE
        np.testing.assert_allclose(command(guard, state, target), target, atol=1e-4)


def test_a_parked_arm_walks_to_its_target_and_a_blocked_one_is_not_left_behind():
    guard, pose, goal = ArmGuard(metadata(), RATE), np.array([-60.0, 0, 0, 0]), [20, 0, 0, 0]
    for _ in range(30):
        pose = command(guard, pose, goal)
    np.testing.assert_allclose(pose, goal)
    guard.reset()
    sent = [command(guard, np.array([-60.0, 0, 0, 0]), [60, 0, 0, 0])[0] for _ in range(60)]
    assert max(sent) + 60 <= 6 * 2 * LARGEST[0] + 1e-3


def test_targets_that_drift_stop_a_little_outside_the_demonstrations():
    guard, pose = ArmGuard(metadata(), RATE), np.array([0.0, 0, 100, 0])
    for _ in range(60):
        pose = command(guard, pose, pose + np.array([3, -3, 3, 0]))
    np.testing.assert_allclose(pose, [90, -90, 100, 0], atol=0.1)


def test_a_state_in_other_units_stops_the_arm_before_it_moves():
    guard = ArmGuard(metadata(COUNTS_PER_DEGREE * TARGETS + MIDDLE_COUNT), RATE)
    with pytest.raises(SettingsError, match="far outside the demonstrations.*units"):
        command(guard, np.array([40, -35, 30, 25]), [MIDDLE_COUNT] * 4)


def test_without_a_state_the_first_step_needs_the_last_command():
    guard = ArmGuard(metadata(), RATE)
    with pytest.raises(SettingsError, match="Nothing tells where the targets"):
        command(guard, None, [50, 0, 0, 0])
    assert command(guard, None, [50, 0, 0, 0], last_action=[10, 0, 0, 0], max_step=2)[0] == pytest.approx(12, abs=1e-3)


def test_a_speed_far_from_those_trained_is_refused():
    with pytest.raises(SettingsError, match="1.4x is far from"):
        command(ArmGuard(metadata(), RATE), TARGETS[0], TARGETS[0], speed=1.4)


def test_another_rate_is_refused_or_resampled_to_the_same_motion_in_time():
    with pytest.raises(SettingsError, match="trained at 10 Hz and the loop runs at 29"):
        ArmGuard(metadata(), 29)
    guard, queue, poses = ArmGuard(metadata(), 30, resample=True), iter(TARGETS), [TARGETS[0]]
    for _ in range(120):
        poses.append(guard.command({"state": poses[-1]}, lambda _: next(queue)))
    np.testing.assert_allclose(poses[3::3], TARGETS[:40], atol=1e-4)
    assert (np.abs(np.diff(poses, axis=0))[:, :3] <= LARGEST / 3 + 1e-4).all()


def test_a_rotation_is_limited_along_its_shortest_arc():
    angles = (np.pi + 0.3 * np.sin(STEPS * [0.05, 0.03, 0.04]) * [1, 0.1, 1] + [np.pi, 0, 0]) % (2 * np.pi) - np.pi
    guard = ArmGuard(metadata(angles, parts=(ActionPart("hand", "euler", (0, 1, 2)),)), RATE)
    turns = Rotation.from_euler("xyz", angles)
    start, sent = np.array([3.1, 0, 0]), command(guard, np.array([3.1, 0, 0]), [-2.9, 0, 0])
    step = (Rotation.from_euler("xyz", start).inv() * Rotation.from_euler("xyz", sent)).as_rotvec()
    assert step[0] == pytest.approx(2 * (turns[:-1].inv() * turns[1:]).magnitude().max(), rel=1e-3)


def test_deltas_are_limited_and_a_cap_replaces_a_guessed_limit():
    deltas = np.diff(TARGETS[:, :3], axis=0)
    described = metadata(deltas, TARGETS[1:, :3], (ActionPart("hand", "delta", (0, 1, 2)),), follows=False)
    np.testing.assert_allclose(command(ArmGuard(described), np.zeros(3), [99] * 3), 2 * LARGEST, rtol=1e-3)
    described["robot"] = replace(Robot.from_dict(described["robot"]), is_estimate=True).to_dict()
    np.testing.assert_allclose(command(ArmGuard(described), np.zeros(3), [99] * 3, max_step=20), 20, rtol=1e-3)


def test_the_client_needs_neither_torch_nor_the_train_package():
    code = "import sys; sys.modules['torch'] = sys.modules['robostage.train'] = None\n"
    code += "from robostage.core.client import ActionStream"
    subprocess.run([sys.executable, "-c", code], check=True)
