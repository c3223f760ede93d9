import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robostage.core.errors import DatasetError, SettingsError
from robostage.train.retime import Retimer, RetimeSettings, retime_chunk, retime_episode

speeds = st.floats(0.5, 2) | st.sampled_from([0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0])
schemes = st.sampled_from(["anchored", "blocks"])


def demonstration(length, switches=(), seed=0, dtype=np.float32):
    """Smooth deltas that reach 0.9, with a gripper that flips at `switches`."""
    rng = np.random.default_rng(seed)
    motion = np.sin(np.arange(length)[:, None] * rng.uniform(0.01, 0.1, 6) + rng.uniform(0, 6, 6)) * 0.9
    gripper = np.where(np.searchsorted(switches, np.arange(length), side="right") % 2, 1.0, -1.0)
    return np.column_stack([motion, gripper]).astype(dtype)


@st.composite
def demonstrations(draw, shortest=100, gap=5):
    length = draw(st.integers(shortest, 300))
    switches = np.cumsum(draw(st.lists(st.integers(gap, 60), max_size=6)), dtype=int)
    return demonstration(length, switches[switches < length], draw(st.integers(0, 999)))


def switches_of(actions):
    return np.flatnonzero(np.abs(np.diff(actions[:, -1])) > 0.5) + 1


def motion_between(actions, begin, end):
    """The plain reference: each source step counts by the share of it that lies between the two times."""
    total = np.zeros(6)
    for step in range(math.floor(begin), min(math.ceil(end), len(actions))):
        total += (min(end, step + 1) - max(begin, step)) * actions[step, :6].astype(float)
    return total


@settings(max_examples=300)
@given(demonstrations(), speeds)
def test_motion_switches_and_length_are_kept(actions, speed):
    retimed = retime_episode(actions, speed)
    assert retimed.dtype == actions.dtype
    assert abs(len(retimed) - len(actions) / speed) <= 0.03 * len(actions) / speed
    assert set(retimed[:, -1]) == set(actions[:, -1])
    # Not only the total: the arm is in the same place at every switch.
    for old, new in zip([*switches_of(actions), None], [*switches_of(retimed), None], strict=True):
        assert retimed[:new, :6].sum(0, dtype=float) == pytest.approx(actions[:old, :6].sum(0, dtype=float), abs=1e-5)


@given(demonstrations(1, 1), st.sampled_from(["stock", "widened"]), st.sampled_from(["delta", "absolute"]), st.data())
def test_speed_one_is_the_source(actions, controller, space, data):
    chosen = RetimeSettings.for_controller(controller, action_space=space)
    assert np.array_equal(retime_episode(actions, 1, chosen), actions)
    start = data.draw(st.integers(0, len(actions) - 1))
    chunk, valid = retime_chunk(actions, start, 1, 10, chosen)
    assert np.array_equal(chunk[valid], actions[start : start + 10])


@given(demonstrations(1, 1), speeds, schemes, st.sampled_from([None, 1.0]), st.integers(0, 9), st.data())
def test_chunks_equal_the_plain_reference(actions, speed, scheme, limit, dwell, data):
    start = data.draw(st.integers(0, len(actions) - 1))
    chosen = RetimeSettings(scheme, action_limit=limit, gripper_dwell=dwell, catch_up=0.25)
    chunk = Retimer(actions, chosen).chunk(start, speed, 16, rng=3)
    assert chunk.actions.shape == (16, 7)
    assert chunk.times[0] == chunk.start
    assert chunk.start == start if scheme == "anchored" else chunk.start <= start
    for action, valid, (begin, end) in zip(chunk.actions, chunk.valid, pairwise(chunk.times), strict=True):
        assert valid == (end > begin)
        assert action[:6] == pytest.approx(motion_between(actions, begin, end), abs=1e-5)
        covered = actions[int(begin) : math.ceil(end), -1] if valid else actions[-1:, -1]
        assert set(covered) == {action[-1]}


@given(demonstrations(), speeds, st.data())
def test_a_chunk_is_the_beginning_of_the_rest_of_the_episode(actions, speed, data):
    start = data.draw(st.integers(0, len(actions) - 1))
    chunk, valid = retime_chunk(actions, start, speed, 12)
    np.testing.assert_allclose(chunk[valid], retime_episode(actions[start:], speed)[:12], atol=1e-6)


def test_rounding_does_not_accumulate_over_many_switches():
    actions = demonstration(500, range(5, 500, 5))
    assert len(retime_episode(actions, 2)) == 250


@given(demonstrations(1, 1), st.floats(0.5, 4), st.floats(0.3, 1.5), st.integers(0, 9))
def test_the_limit_slows_down_and_never_clips(actions, speed, limit, dwell):
    retimed = retime_episode(actions, speed, action_limit=limit, gripper_dwell=dwell, catch_up=0.25)
    assert np.abs(retimed[:, :6]).max() <= limit
    assert retimed[:, :6].sum(0, dtype=float) == pytest.approx(actions[:, :6].sum(0, dtype=float), abs=2e-5)


def test_the_limit_slows_only_where_it_binds():
    actions = np.zeros((60, 7))
    actions[:, 0] = [0.9] * 20 + [0.1] * 40
    np.testing.assert_allclose(retime_episode(actions, 2, action_limit=1)[:, 0], [1] * 18 + [0.2] * 20)


@given(st.floats(1.01, 3), st.integers(1, 12), st.integers(40, 51))
def test_the_dwell_is_played_at_1x_from_wherever_a_chunk_starts(speed, dwell, start):
    actions = demonstration(120, [40, 90])
    retimed = retime_episode(actions, speed, gripper_dwell=dwell, catch_up=0.25)
    for old, new in zip([40, 90], switches_of(retimed), strict=True):
        np.testing.assert_allclose(retimed[new : new + dwell], actions[old : old + dwell], atol=1e-6)
    left = max(40 + dwell - start, 0)
    chunk, _ = retime_chunk(actions, start, speed, 12, gripper_dwell=dwell)
    np.testing.assert_allclose(chunk[:left], actions[start : start + left], atol=1e-6)


def test_catching_up_wins_back_the_dwell_as_far_as_it_is_allowed():
    actions = demonstration(120, [40, 90])
    lengths = [len(retime_episode(actions, 2, gripper_dwell=8, catch_up=share)) for share in (0, 0.04, 0.25, 9)]
    assert lengths == [68, 66, 60, 60]
    assert np.array_equal(retime_episode(actions, 0.5, gripper_dwell=8, catch_up=1), retime_episode(actions, 0.5))


@given(speeds, schemes)
def test_absolute_targets_are_interpolated(speed, scheme):
    targets = np.cumsum(demonstration(90, dtype=float)[:, :2], axis=0) + 200
    retimed = Retimer(targets, RetimeSettings(scheme, "absolute", gripper_columns=())).episode(speed)
    for column in range(2):
        expected = np.interp(retimed.times[1:] - 1, np.arange(90), targets[:, column])
        np.testing.assert_allclose(retimed.actions[:, column], expected)
    np.testing.assert_allclose(retimed.actions[-1], targets[-1])


@pytest.mark.parametrize("speed", [0.5, 0.8, 1.5, 2])
@pytest.mark.parametrize("lag", [2, 3])
def test_a_robot_that_lags_its_targets_is_where_the_speed_should_have_it(speed, lag):
    targets = np.cumsum(demonstration(90, dtype=float)[:, :3], axis=0)
    settings = RetimeSettings(action_space="absolute", gripper_columns=(2,), tracking_lag=lag)
    chunk = Retimer(targets, settings).chunk(30, speed, 10)
    # Such a robot is at target i at time i + lag, in the demonstration and in the chunk alike.
    expected = np.interp(30 + speed * (np.arange(10) + lag), np.arange(90) + lag, targets[:, 0])
    np.testing.assert_allclose(chunk.actions[:, 0], expected)
    plain = Retimer(targets, settings.updated({"tracking_lag": 1})).chunk(30, speed, 10)
    np.testing.assert_array_equal(chunk.actions[:, 2], plain.actions[:, 2])
    np.testing.assert_allclose(retime_episode(targets, speed, settings)[-1], targets[-1])
    assert np.array_equal(retime_episode(targets, 1, settings), targets)
    with pytest.raises(SettingsError, match="action limit"):
        settings.updated({"action_limit": 1})


def test_absolute_padding_holds_the_last_target_and_the_limit_bounds_its_change():
    targets = np.arange(0, 40, 4)[:, None]
    chunk, valid = retime_chunk(targets, 6, 2, 4, action_space="absolute", gripper_columns=())
    assert (chunk[:, 0].tolist(), valid.tolist()) == ([28, 36, 36, 36], [True, True, False, False])
    limited = retime_episode(targets, 3, action_space="absolute", gripper_columns=(), action_limit=5)
    assert np.diff(limited[:, 0]).max() <= 5


def test_two_grippers_in_any_columns_are_both_kept():
    actions = np.column_stack([demonstration(100, [31]), demonstration(100, [33, 77], seed=1)])
    retimed = retime_episode(actions, 1.75, gripper_columns=(6, 13))
    assert [len(switches_of(arm)) for arm in (retimed[:, :7], retimed[:, 7:])] == [1, 2]
    assert set(retimed[:, [6, 13]].flat) == {-1, 1}


def test_blocks_pass_the_offset_and_the_tail_through():
    actions = np.zeros((11, 7))
    actions[:, 0] = 1
    outcomes = {tuple(retime_episode(actions, 1.5, scheme="blocks", rng=seed)[:, 0]) for seed in range(30)}
    assert outcomes == {(1.0,) * offset + (1.5,) * 6 + (1.0,) * (2 - offset) for offset in range(3)}


def test_blocks_cut_at_a_turn_a_change_of_class_and_a_switch():
    actions = np.zeros((35, 7))
    actions[:7, 0], actions[7:28, 0], actions[14:21, 3], actions[28:, 1] = 1, -1, 1, 5e-5
    actions[:, -1] = [-1] * 24 + [1] * 11
    for seed in range(20):
        retimed = Retimer(actions, RetimeSettings("blocks")).episode(2, seed)
        assert {7, 14, 21, 24, 28} <= set(retimed.times)
        assert not retimed.actions[:, 1].any()


def test_a_blocks_chunk_starts_at_a_valid_observation_of_the_same_draw():
    retimer = Retimer(demonstration(100, [40]), RetimeSettings("blocks"))
    whole = retimer.episode(1.25, rng=5)
    for start in range(100):
        chunk = retimer.chunk(start, 1.25, 6, rng=5)
        step = np.flatnonzero((whole.times <= start) & (whole.times % 1 == 0))[-1]
        assert np.array_equal(chunk.actions[chunk.valid], whole.actions[step : step + 6])


@pytest.mark.parametrize("speed", [0, -1, math.nan, math.inf, 1e-9])
def test_impossible_speeds_are_refused(speed):
    with pytest.raises(SettingsError, match="speed"):
        retime_episode(demonstration(10), speed)


@pytest.mark.parametrize(
    "change",
    [
        {"scheme": "block"},
        {"action_space": "relative"},
        {"action_limit": 0},
        {"gripper_dwell": -1},
        {"catch_up": math.nan},
        {"gripper_columns": (7,)},
    ],
)
def test_impossible_settings_are_refused(change):
    with pytest.raises(SettingsError):
        retime_episode(demonstration(10), 2, **change)


def test_bad_actions_and_starts_are_refused():
    actions = demonstration(10)
    with pytest.raises(SettingsError, match="frames 0 to 9"):
        retime_chunk(actions, 10, 2, 4)
    with pytest.raises(DatasetError, match="at least one step"):
        retime_episode(actions[:0], 2)
    actions[3, 1] = np.nan
    with pytest.raises(DatasetError, match="step 3"):
        retime_episode(actions, 2)
