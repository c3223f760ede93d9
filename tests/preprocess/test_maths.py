import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from robostage.preprocess.encoding.vae import sample_latents
from robostage.preprocess.layout import repeat_rows
from robostage.preprocess.reading.geometry import centred_window, fit_frame
from robostage.preprocess.reading.states import ctrl_world_states, droid_states
from robostage.preprocess.reading.suites import balance, choose_splits
from tests.preprocess.support import libero_states, pictures

sides, seeds = st.integers(1, 700), st.integers(0, 2**32)


def test_libero_frames_lose_51_rows_above_and_below():
    frame = pictures(0, 1)[0]
    expected = cv2.resize(frame[51 : 51 + 154], (320, 192), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_array_equal(fit_frame(frame, "crop"), expected)


def test_wide_frames_lose_columns():
    frame = pictures(0, 1, (180, 320))[0]
    expected = cv2.resize(frame[:, 10:310].copy(), (320, 192), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_array_equal(fit_frame(frame, "crop"), expected)


@given(sides, sides)
def test_the_crop_is_the_largest_centred_window_of_five_to_three(height, width):
    rows, columns = centred_window(height, width, (192, 320))
    kept_height, kept_width = rows.stop - rows.start, columns.stop - columns.start
    assert kept_height == height or kept_width == width
    assert abs(kept_height - kept_width * 3 / 5) <= 0.5
    assert height - rows.stop - rows.start in (0, 1) and width - columns.stop - columns.start in (0, 1)


@given(sides, sides)
def test_padding_keeps_the_whole_picture_and_its_proportions(height, width):
    lit = fit_frame(np.full((height, width, 3), 200, np.uint8), "pad")[..., 0] == 200
    scale = min(192 / height, 320 / width)
    assert abs(lit.any(axis=1).sum() - height * scale) <= 1 and abs(lit.any(axis=0).sum() - width * scale) <= 1


def test_a_padded_square_lies_between_black_bars():
    frame = pictures(0, 1)[0]
    padded = fit_frame(frame, "pad", out=np.full((192, 320, 3), 9, np.uint8))
    np.testing.assert_array_equal(padded[:, 64:256], cv2.resize(frame, (192, 192), interpolation=cv2.INTER_CUBIC))
    assert not padded[:, :64].any() and not padded[:, 256:].any()


@given(st.integers(1, 50), st.integers(1, 5))
def test_frame_k_is_at_row_k_times_down_sample(frames, down_sample):
    rows = repeat_rows(np.arange(frames), down_sample)
    assert len(rows) == down_sample * (frames - 1) + 1
    np.testing.assert_array_equal(rows[::down_sample], np.arange(frames))


def test_axis_angles_past_pi_are_not_wrapped():
    raw = libero_states(0, 50)
    assert (np.linalg.norm(raw[:, 3:6], axis=1) > np.pi).any()
    np.testing.assert_array_equal(ctrl_world_states(raw, "axis-angle"), np.c_[raw[:, :6], raw[:, 6] - raw[:, 7]])


@given(seeds)
def test_droid_angles_are_the_same_rotation_about_fixed_x_y_z(seed):
    states = ctrl_world_states(libero_states(seed, 4), "axis-angle")
    for before, after in zip(states, droid_states(states, "axis-angle", (0.08, 0)), strict=True):
        x, y, z = (cv2.Rodrigues(axis * angle)[0] for axis, angle in zip(np.eye(3), after[3:6], strict=True))
        np.testing.assert_allclose(z @ y @ x, cv2.Rodrigues(before[3:6])[0], atol=1e-9)
        assert after[6] == pytest.approx(1 - before[6] / 0.08, abs=1e-6)


def test_the_droid_gripper_stays_between_open_and_closed():
    states = np.zeros((4, 7))
    states[:, 6] = [0.081, 0.08, 0, -0.001]
    assert droid_states(states, "euler", (0.08, 0))[:, 6].tolist() == [0, 0, 1, 1]


@given(seeds)
def test_quaternions_of_either_sign_give_the_same_continuous_axis_angles(seed):
    raw = libero_states(seed, 20)
    signs = np.random.default_rng(seed).choice([-1, 1], (20, 1))
    quaternions = Rotation.from_rotvec(raw[:, 3:6]).as_quat() * signs
    states = ctrl_world_states(np.c_[raw[:, :3], quaternions, raw[:, 6:]], "quaternion")
    np.testing.assert_allclose(states, ctrl_world_states(raw, "axis-angle"), atol=1e-5)


@pytest.mark.parametrize(("count", "ratio", "held"), [(432, 0.1, 43), (379, 0.1, 37), (5, 0.1, 1), (5, 0, 0)])
def test_the_last_share_is_held_out(count, ratio, held):
    assert choose_splits(["train"] * count, ratio) == ["train"] * (count - held) + ["val"] * held


def test_a_datasets_own_held_out_split_is_kept():
    assert choose_splits(["train", "train", "test", "val"], 0.9) == ["train", "train", "val", "val"]


@given(st.lists(st.integers(1, 500), max_size=60), st.integers(1, 9))
def test_shares_cover_the_work_once_and_differ_by_at_most_one_episode(weights, processes):
    shares = balance(weights, processes)
    assert sorted(position for share in shares for position in share) == list(range(len(weights)))
    loads = [sum(weights[position] for position in share) for share in shares]
    assert max(loads) - min(loads) <= max(weights, default=0)


def test_posterior_noise_is_standard_and_differs_by_seed_episode_and_view():
    moments = np.concatenate([np.full((8, 4, 24, 40), 2.0), np.full((8, 4, 24, 40), np.log(9))], 1, dtype=np.float32)
    keys = [(0, "a_0000", 0), (1, "a_0000", 0), (0, "a_0001", 0), (0, "a_0000", 2)]
    draws = np.stack([sample_latents(moments, 0.5, *key).ravel() for key in keys])
    np.testing.assert_allclose(draws.mean(axis=1), 1, atol=0.04)
    np.testing.assert_allclose(draws.std(axis=1), 1.5, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.03)
    np.testing.assert_array_equal(sample_latents(moments, 0.5, *keys[0]).ravel(), draws[0])
