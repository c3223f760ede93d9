"""A speed that changes along an episode, and chunks that are resampled as they come."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robostage.core.errors import SettingsError
from robostage.core.retime.chunks import ChunkResampler
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.speeds import Auto
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.data.profiles import retimer_for
from robostage.train.evaluation.hazards import Hazards
from robostage.train.retime import Retimer, RetimeSettings
from tests.review.support import write_labels
from tests.train.synthetic import ARM_NAMES, episodes_of, libero_actions, name_columns


def smooth_deltas(seed, steps=120):
    rng = np.random.default_rng(seed)
    return np.sin(np.arange(steps)[:, None] * rng.uniform(0.02, 0.12, 3) + rng.uniform(0, 6, 3))


@given(st.integers(0, 999))
def test_a_changing_speed_keeps_the_path_and_takes_the_time_that_it_implies(seed):
    rng = np.random.default_rng(seed)
    actions, speeds = smooth_deltas(seed), rng.uniform(0.5, 4, 6).repeat(20)
    retimed = Retimer(actions, RetimeSettings(gripper_columns=())).episode(speeds)
    path = np.vstack([np.zeros(3), actions.cumsum(axis=0)])
    expected = np.transpose([np.interp(retimed.times[1:], np.arange(121), each) for each in path.T])
    np.testing.assert_allclose(retimed.actions.cumsum(axis=0), expected, atol=1e-9)
    assert abs(len(retimed.actions) - (1 / speeds).sum()) <= 1


@given(st.integers(0, 999))
def test_a_parts_limits_hold_however_the_speed_jumps(seed):
    part = ActionPart("hand", "delta", (0, 1, 2), max_velocity=3, max_acceleration=0.6)
    speeds = np.random.default_rng(seed).choice([1.0, 8.0], 6).repeat(20)
    steps = Retimer(smooth_deltas(seed), RetimeSettings(parts=(part,))).episode(speeds).actions[:-1]
    assert np.linalg.norm(steps, axis=1).max() <= 3 * 1.03
    # The limit holds along the path and across it, and the two can add up.
    assert np.linalg.norm(np.diff(steps, axis=0), axis=1).max() <= 0.6 * 2


def test_a_marked_span_is_copied_to_where_the_same_motion_is_in_other_episodes(make_dataset):
    def episode(length):
        along = np.linspace(0, 1, length) ** (length / 100)
        joints = 40 * np.sin(along[:, None] * [2, 3, 4, 5, 6])
        return along, np.column_stack([joints, 100 * (along > 0.1)])

    alongs, actions = zip(*map(episode, (100, 80, 150)), strict=True)
    dataset = name_columns(make_dataset(episodes_of(actions)), ARM_NAMES)
    write_labels(dataset, {"episode": 0, "precise": [[60, 75]]})
    demos = Demonstrations.open(DataConfig(repo_id=str(dataset), max_speed=3, leave_out=("none",)))
    for along, one in zip(alongs, demos.episodes, strict=True):
        times = retimer_for(demos, one, Auto(3)).whole(Auto(3))[0].times
        places, paces = along[times[:-1].astype(int)], np.diff(times)
        assert (
            paces[(places > 0.63) & (places < 0.72)].max() < 1.05 < 1.6 < paces[(places > 0.3) & (places < 0.5)].min()
        )
        assert paces.max() < 3.1  # steps are whole, so a stretch may come out a little short


def test_the_search_finds_the_one_phase_that_is_fragile():
    rng = np.random.default_rng(0)
    speeds = rng.uniform(1, 4, (600, 4))
    succeeded = (speeds[:, 2] < rng.normal(2, 0.3, 600)) & (rng.random(600) > 0.05)
    found = Hazards.fitted(speeds, succeeded, 0.05).fastest(np.full(4, 20), 4, 0.1)
    assert 1.2 < found[2] < 1.8 and np.delete(found, 2).min() > 2.5


@given(st.integers(0, 999), st.sampled_from([0.25, 0.5, 1.3, 2, 4]))
def test_a_resampled_chunk_follows_the_chunks_own_path(seed, speed):
    chunk = libero_actions(20, np.random.default_rng(seed))
    chunk[:, 6] = -1
    found = ChunkResampler(RetimeSettings())(chunk, speed)
    assert len(found) == min(int(20 / speed + 0.25), 20)
    path = np.vstack([np.zeros(6), chunk[:, :6].cumsum(axis=0)])
    expected = [np.interp(speed * np.arange(1, len(found) + 1), np.arange(21), each) for each in path.T]
    # The speed is right to 0.5%, which is a tenth of a step by the chunk's end.
    np.testing.assert_allclose(found[:, :6].cumsum(axis=0).T, expected, atol=0.1 * np.abs(chunk).max())


def test_resampling_gives_the_fingers_their_time_and_refuses_auto():
    resample, closing = ChunkResampler(RetimeSettings(gripper_dwell=8)), np.ones((10, 7))
    np.testing.assert_allclose(resample(closing, 2, before=-closing[0])[:, 0], [1] * 8 + [2], rtol=0.005)
    assert len(resample(closing, 2, before=closing[0])) == 5
    with pytest.raises(SettingsError, match="0.25 to 4"):
        resample(closing, Auto())
