"""What `pbrl build` saves, as a trainer reads it through core."""

import json
import shutil

import h5py
import numpy as np
import pytest

from robostage.core import DatasetError, open_dataset
from robostage.core.pairs import SavedPairs
from robostage.pbrl import PairSettings, ReplayBuffer, VideoSettings, build_pairs, load_pairs
from tests.pbrl.support import TINY_ENCODER

SETTINGS = PairSettings(sequence_length=8, num_queries=60)


def test_winners_are_the_segments_with_the_higher_vote(pools):
    rollouts = ReplayBuffer.open(pools.rollouts, episodes=[3, 1, 2])
    build_pairs(pools.out, ReplayBuffer.open(pools.demos), rollouts, settings=SETTINGS)
    winners, losers = SavedPairs.open(pools.out).winners_and_losers()
    sources = [open_dataset(pools.demos), open_dataset(pools.rollouts)]
    decided = [item for item in load_pairs(pools.out) if item["votes"] != item["votes_2"]]
    assert len(decided) == len(winners) and set(winners.pools) == {0, 1}
    for row, item in enumerate(decided):
        better, worse = ("action", "action_2") if item["votes"] > item["votes_2"] else ("action_2", "action")
        for side, name in ((winners, better), (losers, worse)):
            actions = sources[side.pools[row]][side.episodes[row]].column("actions")
            np.testing.assert_array_equal(actions[side.starts[row] :][: side.lengths[row]], item[name])


@pytest.mark.parametrize("change", ["other actions", "other frames", "is gone"])
def test_a_changed_dataset_is_refused_and_a_moved_one_is_not(pools, tiny_weights, tmp_path, change):
    video = VideoSettings(scorer="dtw", feature_extractor=TINY_ENCODER, encoder_weights=tiny_weights)
    buffers = map(ReplayBuffer.open, (pools.demos, pools.rollouts))
    build_pairs(pools.out, *buffers, settings=SETTINGS, video=video)
    moved = shutil.move(pools.rollouts.parent, tmp_path / "moved") / "data.hdf5"
    saved = SavedPairs.open(pools.out)
    saved.require_unchanged(1, open_dataset(moved), "actions")
    if change == "other frames":
        with (moved.parent / "videos/episode_1.mp4").open("ab") as file:
            file.write(bytes(8))
    elif change == "other actions":
        with h5py.File(shutil.copy(moved, moved := moved.with_name("edited.hdf5")), "r+") as file:
            file["data/episode_1/actions"][3, 0] += 0.5
    with pytest.raises(DatasetError, match=f"episode 1 (has )?{change}"):
        saved.require_unchanged(1, open_dataset(moved, [0, 2, 3] if change == "is gone" else None), "actions")


def test_pairs_of_the_first_release_are_checked_by_their_actions(pools):
    build_pairs(pools.out, ReplayBuffer.open(pools.demos), settings=SETTINGS)
    manifest = json.loads((pools.out / "manifest.json").read_text())
    for pool in manifest["pools"]:
        del pool["digests"]
    saved = SavedPairs(pools.out, manifest)
    saved.require_unchanged(1, open_dataset(pools.demos), "actions")
    with pytest.raises(DatasetError, match="episode 0 has 40 steps, and had 24"):
        saved.require_unchanged(1, open_dataset(pools.rollouts), "actions")


def test_votes_from_rewards_can_be_the_reward_gained(pools):
    rollouts = ReplayBuffer.open(pools.rollouts)
    build_pairs(pools.out, rollouts, settings=SETTINGS.updated({"reward_target": "gain"}))
    rewards = [episode["reward"] for episode in rollouts.episodes]
    won, lost = (
        [
            rewards[episode][start + 7] - rewards[episode][max(start - 1, 0)]
            for episode, start in zip(side.episodes, side.starts, strict=True)
        ]
        for side in SavedPairs.open(pools.out).winners_and_losers()
    )
    assert len(won) > 20 and np.all(np.greater(won, lost))
