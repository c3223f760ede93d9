"""Grippers and rotations of any robot. scipy's Slerp is the reference for the short way."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

from robostage.core.errors import DatasetError, SettingsError
from robostage.train.retime import ActionPart, Retimer, RetimeSettings, retime_episode

SEEDS = range(12)
WITH_DWELL = RetimeSettings(action_space="absolute", gripper_dwell=8, catch_up=0.15)
FORMS = {
    "axis_angle": ({}, Rotation.as_rotvec, Rotation.from_rotvec),
    "axis_angle, degrees": (
        {"degrees": True},
        lambda turns: turns.as_rotvec(degrees=True),
        lambda values: Rotation.from_rotvec(values, degrees=True),
    ),
    "euler": ({}, lambda turns: turns.as_euler("xyz"), lambda values: Rotation.from_euler("xyz", values)),
    "euler, ZYZ in degrees": (
        {"axes": "ZYZ", "degrees": True},
        lambda turns: turns.as_euler("ZYZ", degrees=True),
        lambda values: Rotation.from_euler("ZYZ", values, degrees=True),
    ),
    "quaternion": ({}, lambda turns: turns.as_quat(canonical=True), Rotation.from_quat),
    "quaternion, w first": (
        {},
        lambda turns: turns.as_quat(canonical=True, scalar_first=True),
        lambda values: Rotation.from_quat(values, scalar_first=True),
    ),
    "rotation_6d": (
        {},
        lambda turns: turns.as_matrix()[:, :, :2].transpose(0, 2, 1).reshape(-1, 6),
        lambda values: Rotation.from_matrix(
            np.stack([values[:, :3], values[:, 3:], np.cross(values[:, :3], values[:, 3:])], axis=2)
        ),
    ),
}


def grasps(rng, ramp):
    """An arm's target, and a gripper from 0 to 1 that closes and opens in `ramp` steps each."""
    closes, opens = rng.integers(10, 40), rng.integers(60, 90)
    gripper = np.interp(np.arange(120), [closes, closes + ramp, opens, opens + ramp], [0, 1, 1, 0])
    return np.column_stack([np.linspace(0, 1, 120), gripper]), closes


def through_half_a_turn(rng):
    """Sixty rotations, 6 degrees apart, that pass 180 degrees, where every form but 6-D jumps."""
    axis = Rotation.random(rng=rng).apply([0, 0, 1])
    wobble = Rotation.from_rotvec(rng.normal(0, 0.01, (60, 3)))
    return Rotation.from_rotvec(np.radians(np.linspace(3, 357, 60))[:, None] * axis) * wobble


def test_a_continuous_gripper_does_not_hold_the_arm_back():
    actions = np.stack([np.arange(100.0), np.arange(100.0) * 0.6], 1)
    assert np.allclose(retime_episode(actions, 2, action_space="absolute", gripper_columns=(1,)), actions[1::2])
    slow = retime_episode(actions, 0.5, action_space="absolute", gripper_columns=(1,))
    assert len(slow) == 200 and np.allclose(slow[:, 1], 0.6 * slow[:, 0])


@pytest.mark.parametrize("ramp", [1, 5], ids=["two-valued", "continuous"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_grippers_unit_and_a_tremor_change_nothing(seed, ramp):
    rng = np.random.default_rng(seed)
    (actions, closes), speed = grasps(rng, ramp), rng.choice([0.5, 1.4, 2, 3])
    plain = Retimer(actions, WITH_DWELL).episode(speed)
    for scale, offset in ((100, 0), (0.04, 0), (-2, 1)):
        other = Retimer(actions * [1, scale] + [0, offset], WITH_DWELL).episode(speed)
        assert np.array_equal(other.times, plain.times)
        assert np.allclose(other.actions, plain.actions * [1, scale] + [0, offset])
    trembling = actions + [0, 1] * rng.uniform(-0.02, 0.02, (120, 1))
    assert np.array_equal(Retimer(trembling, WITH_DWELL).episode(speed).times, plain.times)
    if speed > 1:
        assert set(range(closes + ramp, closes + 9)) <= set(plain.times.round(6))  # the dwell is at 1x


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gripper_that_only_trembles_starts_no_dwell(seed):
    actions = np.column_stack([np.linspace(0, 1, 100), np.random.default_rng(seed).normal(40, 0.7, 100)])
    assert np.allclose(Retimer(actions, WITH_DWELL).episode(2).times, np.arange(0, 101, 2))


@pytest.mark.parametrize("form", FORMS)
def test_every_rotation_form_takes_the_short_way(form):
    options, write, read = FORMS[form]
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        turns, speed = through_half_a_turn(rng), rng.uniform(0.3, 2.5)
        values = write(turns)
        part = ActionPart("hand", form.partition(",")[0], range(values.shape[1]), **options)
        retimed = Retimer(values, RetimeSettings(parts=(part,))).episode(speed)
        expected = Slerp(np.arange(1, 61), turns)(retimed.times[1:].clip(1, 60))
        assert (read(retimed.actions).inv() * expected).magnitude().max() < 1e-6
        if form.startswith("euler"):
            assert np.abs(retimed.actions).max() <= (180 if "degrees" in form else np.pi)


@pytest.mark.parametrize("form", ["axis_angle", "axis_angle, degrees", "quaternion", "rotation_6d"])
def test_the_numbers_alone_give_a_rotation_away(form):
    _, write, read = FORMS[form]
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        values = np.hstack([rng.normal(0, 0.01, (60, 3)).cumsum(axis=0) + 0.4, write(through_half_a_turn(rng))])
        turns = read(retime_episode(values, 0.5, action_space="absolute", gripper_columns=())[:, 3:])
        assert np.degrees((turns[:-1].inv() * turns[1:]).magnitude()).max() < 6


def test_from_179_to_minus_179_degrees_is_a_turn_of_2():
    yaw = np.array([[175.0], [179], [-179], [-175]])
    slow = retime_episode(yaw, 0.25, action_space="absolute", gripper_columns=())[:, 0]
    assert np.allclose(slow[7:12] % 360, [179, 179.5, 180, 180.5, 181]) and np.abs(slow).max() <= 180


def test_a_limit_on_a_rotation_bounds_its_angle_and_not_its_numbers():
    values = through_half_a_turn(np.random.default_rng(0)).as_rotvec()
    settings = RetimeSettings(parts=(ActionPart("hand", "axis_angle", (0, 1, 2)),), action_limit=0.5)
    assert len(Retimer(values, settings).episode(2).actions) == 30


def test_targets_velocities_and_flags_share_an_action():
    actions = np.column_stack([np.arange(20.0), np.full(20, 0.1), np.arange(20) == 7])
    parts = [ActionPart("arm", "target", (0,)), ActionPart("base", "delta", (1,)), ActionPart("beep", "flag", (2,))]
    fast = retime_episode(actions, 2, parts=parts)
    assert len(fast) == 10 and fast[-1, 0] == 19 and fast[:, 1].sum() == pytest.approx(2) and fast[:, 2].sum() == 1


def test_the_stock_controllers_limit_is_not_for_targets():
    pixels = np.linspace([0, 0], [500, 300], 40)
    settings = RetimeSettings.for_controller("stock", action_space="absolute", gripper_columns=())
    assert len(retime_episode(pixels, 2, settings)) == 20


def test_parts_must_describe_the_action():
    with pytest.raises(SettingsError, match="exactly one part"):
        retime_episode(np.zeros((5, 3)), 2, parts=[ActionPart("arm", "target", (0, 1))])
    with pytest.raises(SettingsError, match="4 for a quaternion"):
        ActionPart("hand", "quaternion", (0, 1, 2))
    with pytest.raises(DatasetError, match="hold none"):
        retime_episode(np.zeros((5, 4)), 2, parts=[ActionPart("hand", "quaternion", (0, 1, 2, 3))])
