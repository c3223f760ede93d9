import inspect
import math
import pickle
import random

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robostage.core import DatasetError, SettingsError
from robostage.pbrl import PbrlLowdimDataset, ReplayBuffer
from robostage.pbrl.segments import sampling, selection
from tests.pbrl.support import KeyedBuffer, StockBuffer, buffer, random_episodes


def test_the_arguments_are_the_published_ones_in_order():
    parameters = [p for p in inspect.signature(PbrlLowdimDataset).parameters.values() if p.kind != p.KEYWORD_ONLY]
    assert " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters) == (
        "replay_buffer_1 replay_buffer_2 abs_action=True sequence_length=1 gamma=0.999 num_queries=1 seed=42 "
        "gpu_device=cuda:0 dense_reward=False val_ratio_data1=None val_ratio_data2=None dataset_1_path=None "
        "dataset_2_path=None task_name=can_lowdim pseudo_preference=False replay_buffer_expert=None "
        "dataset_expert_path=None feature_extractor=r3m_resnet18 context_num=3 seg_margin=0.6 min_progress=0.0 "
        "n_demos_for_preference=10"
    )


def test_known_draws_are_saved_and_the_global_generator_is_left_alone(tmp_path):
    state = random.getstate()
    pairs = PbrlLowdimDataset(
        buffer([10, 15, 4]), buffer([12, 8]), sequence_length=5, num_queries=4, task_name="can", indices_dir=tmp_path
    )
    rows = [[2, 0, 0, 4], [0, 1, 0, 1], [2, 0, 0, 0], [0, 1, 0, 3]]
    assert pairs.indices.tolist() == rows
    assert np.load(tmp_path / "can/pair_can_nQ4_L5_3_2.npz")["indices"].tolist() == rows
    assert random.getstate() == state
    assert (pairs.retained_pairs, pairs.retention_rate, pairs.accuracy) == (4, 100, 0)
    assert pairs.train_mask.tolist() == [True] * 4


lengths = st.lists(st.integers(1, 12), min_size=1, max_size=4)


@given(lengths, lengths, st.integers(1, 9), st.floats(0, 1), st.sampled_from([ReplayBuffer, StockBuffer, KeyedBuffer]))
def test_items_equal_a_plain_loop(lengths_1, lengths_2, length, gamma, kind):
    episodes = random_episodes(lengths_1, 1), random_episodes(lengths_2, 2)
    pairs = PbrlLowdimDataset(*map(kind, episodes), sequence_length=length, gamma=gamma, num_queries=5)
    items, arrays = list(pairs), pairs.construct_pref_data()
    assert len(items) == 5
    for number, (item, row) in enumerate(zip(items, pairs.indices, strict=True)):
        expected = {}
        for pool, suffix, (place, start) in zip(episodes, ("", "_2"), row.reshape(2, 2), strict=True):
            real = {key: values[start : start + length] for key, values in pool[place].items()}
            for key in ("obs", "action"):
                expected[key + suffix] = np.pad(real[key], ((0, length - len(real[key])), (0, 0)), "edge")
            expected["votes" + suffix] = np.float32([sum(gamma**t * r for t, r in enumerate(real["reward"]))])
            expected["length" + suffix] = np.int64([len(real["obs"])])
            expected["beta_priori" + suffix] = np.ones(2, np.float32)
        assert item.keys() == expected.keys() == arrays.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(item[key].numpy(), value, rtol=1e-6, strict=True)
            np.testing.assert_array_equal(arrays[key][number], item[key].numpy(), strict=True)
    np.testing.assert_array_equal(pairs.get_all_actions(), np.concatenate([arrays["action"], arrays["action_2"]]))


def test_padding_adds_nothing_to_a_vote():
    episode = ReplayBuffer([{"obs": np.zeros(2), "action": np.zeros(2), "reward": [[0.0], [1.0]]}])
    assert PbrlLowdimDataset(episode, episode, sequence_length=5, gamma=1)[0]["votes"] == 1


@pytest.mark.parametrize(
    ("episodes", "ratio", "count"), [(10, 0.9, 1), (100, 0.34, 66), (6, 5 / 6, 1), (10, 1 - 0.7, 7)]
)
def test_a_pools_size_has_no_float_error(episodes, ratio, count):
    assert sampling.training_count(episodes, ratio) == count


def test_items_follow_what_a_trainer_writes_and_cannot_spoil_the_episodes():
    source = buffer([9, 9])
    pairs = PbrlLowdimDataset(source, source, sequence_length=3, num_queries=4)
    meta, before = pairs.pref_replay_buffer.meta, pairs[0]["obs"].clone()
    assert meta is pairs.pref_replay_buffer.root["meta"]
    pairs[0]["obs"].zero_()
    pairs[0]["votes"].zero_()
    assert torch.equal(pairs[0]["obs"], before) and pairs[0]["votes"] > 0
    meta["votes"][1] = 7
    meta["votes_2"] = torch.arange(4.0, dtype=torch.float64, requires_grad=True)
    pairs.pref_replay_buffer.data["obs"][1] = -1
    item = pairs[1]
    assert (item["votes"].tolist(), item["votes_2"].tolist(), item["votes_2"].dtype) == ([7], [1], torch.float32)
    assert (item["obs"] == -1).all()
    assert pairs.construct_pref_data()["votes_2"].tolist() == [[0], [1], [2], [3]]


def test_validation_pairs_come_only_from_episodes_that_neither_pool_trains_on():
    source = buffer([8] * 10)
    pairs = PbrlLowdimDataset(source, source, num_queries=300, val_ratio_data1=0.4, val_ratio_data2=0.2)
    validation = pairs.get_validation_dataset()
    assert (set(pairs.indices[:, 0]), set(pairs.indices[:, 2])) == (set(range(6)), set(range(8)))
    assert set(validation.indices[:, 0]) == set(validation.indices[:, 2]) == {8, 9}
    assert len(pairs) == 300 and len(validation) == len(validation.construct_pref_data()["obs"]) == 129
    episode, start = validation.indices[0, :2]
    assert validation[0]["obs"].tolist() == [source.episodes[episode]["obs"][start].tolist()]


def test_with_one_pool_held_out_the_validation_set_is_empty_and_says_why(capsys):
    validation = PbrlLowdimDataset(buffer([8] * 4), buffer([8]), val_ratio_data1=0.5).get_validation_dataset()
    assert len(validation) == 0 and validation.construct_pref_data()["obs"].shape == (0, 1, 3)
    assert "held-out episode from each pool" in capsys.readouterr().err


def test_workers_give_the_same_batches_after_pickling(pools):
    pairs = PbrlLowdimDataset(**pools.arguments, keep=0.1)
    pairs.pref_replay_buffer.meta["votes"][:] = 3
    loaders = [
        torch.utils.data.DataLoader(pairs, 8),
        torch.utils.data.DataLoader(pickle.loads(pickle.dumps(pairs)), 8, num_workers=2),
    ]
    torch.testing.assert_close(*map(list, loaders))


def test_pairs_stay_within_a_task(capsys):
    first, second = buffer([5] * 4, tasks="abac"), buffer([5] * 3, tasks="bab")
    rows = PbrlLowdimDataset(first, second, num_queries=99, same_task=True).indices
    assert {(one, two) for one, _, two, _ in rows.tolist()} == {(0, 1), (2, 1), (1, 0), (1, 2)}
    assert "'c'" in capsys.readouterr().err
    with pytest.raises(DatasetError, match="no task in common"):
        PbrlLowdimDataset(first, buffer([5], tasks="z"), same_task=True)


def test_robomimic_files_join_observations_and_widen_absolute_actions(tmp_path):
    with h5py.File(tmp_path / "abs.hdf5", "w") as file:
        for number in (10, 2):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.float32([[1, 2, 3, 0, 0, np.pi / 2, -1] * 2] * number)
            for value, key in enumerate(("object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")):
                demo[f"obs/{key}"] = np.full((number, 1), value)
    read = ReplayBuffer.open(tmp_path / "abs.hdf5", abs_action=True)
    assert read.episode_ends.tolist() == [2, 12] and read.get_episode(0)["obs"][0].tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(read.get_episode(0)["action"][0], [1, 2, 3, 0, -1, 0, 1, 0, 0, -1] * 2, atol=1e-6)
    assert ReplayBuffer.open(tmp_path / "abs.hdf5").get_episode(0)["action"].shape == (2, 14)


@pytest.mark.parametrize("key", ["obs", "action", "reward"])
def test_a_nan_is_named_by_episode_and_step(key):
    episodes = random_episodes([5, 5])
    episodes[1][key][3] = np.nan
    with pytest.raises(DatasetError, match=f"Episode 1 of replay_buffer_2 has NaN or infinity in {key}, at step 3"):
        PbrlLowdimDataset(buffer([5]), StockBuffer(episodes))


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (buffer([5], obs=4), {}, "obs has 3 numbers .* and 4 in"),
        (buffer([5], action=7), {}, "action has 2 numbers .* and 7 in"),
        (StockBuffer([]), {}, "replay_buffer_2 has no episodes"),
        (buffer([5]), {"val_ratio_data2": 0.1}, "leaves none of the 1 episodes"),
        (KeyedBuffer([{"obs": np.ones((2, 3)), "action": np.ones((2, 2))}]), {}, "has no rewards"),
        ("a/path.hdf5", {}, "lacks episode_ends"),
        (buffer([5]), {"abs_action": False}, "only abs_action=True"),
        (buffer([5]), {"sequence_length": 0}, "--sequence-length is 0"),
        (buffer([5]), {"gamma": math.nan}, "gamma is nan"),
        (buffer([5]), {"pseudo_preference": True}, "no path to them"),
        (buffer([5]), {"pseudo_preference": True, "feature_extractor": "r3m"}, "Choose from"),
    ],
)
def test_unusable_input_is_refused(second, options, message):
    with pytest.raises((DatasetError, SettingsError), match=message):
        PbrlLowdimDataset(buffer([5]), second, **options)


def test_all_zero_rewards_are_warned_of():
    zeros = ReplayBuffer([{**episode, "reward": np.zeros(5)} for episode in random_episodes([5])])
    with pytest.warns(UserWarning, match="Every reward is zero"):
        PbrlLowdimDataset(zeros, zeros)


def test_the_rules_for_keeping_a_pair():
    scores = np.array([[0, 1], [0.5, 0], [0.3, 0.3], [-1, -0.25], [1e-60, 0], [0, 0.125]])
    assert np.flatnonzero(selection.select(scores, margin=0.5)).tolist() == [0, 3]
    assert np.flatnonzero(selection.select(scores, margin=0.1, floor=0.5)).tolist() == [0, 1]
    assert np.flatnonzero(selection.select(scores, keep=0.5)).tolist() == [0, 1, 3]
    # As float32 votes, 1e-60 and 0 would state no preference.
    assert np.flatnonzero(selection.select(scores, keep=1)).tolist() == [0, 1, 3, 5]
    found = selection.agreement(scores[[0, 1, 3]], np.array([[0, 2], [0, 2], [1, 1]]))
    assert (found.percent, found.ties) == (50, 1)
