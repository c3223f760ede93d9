import math
import re
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from robostage.core import DatasetError, SettingsError
from robostage.core.video import iter_video, write_video
from robostage.pbrl import PbrlLowdimDataset, ReplayBuffer, VideoSettings
from robostage.pbrl.encoding.cache import encoder_identity
from robostage.pbrl.encoding.encoders import Encoder
from robostage.pbrl.scorers import SCORERS
from tests.pbrl.support import TINY_ENCODER, StockBuffer, scene, write_rollouts
from tests.pbrl.test_scorers import plain_orca


def label(pools, **changes):
    return PbrlLowdimDataset(**{**pools.arguments, "keep": 0.5, **changes})


def with_stock_buffers(pools, **changes):
    first, second = (StockBuffer(pools.arguments[f"replay_buffer_{side}"].episodes) for side in (1, 2))
    paths = {"dataset_1_path": str(pools.demos), "dataset_2_path": str(pools.rollouts)}
    return label(pools, replay_buffer_1=first, replay_buffer_2=second, **paths, **changes)


def votes(pairs):
    return np.hstack([pairs.pref_replay_buffer.meta[name] for name in ("votes", "votes_2")])


@pytest.mark.parametrize("make", [label, with_stock_buffers])
@pytest.mark.parametrize("published", [True, False])
def test_labels_equal_a_plain_loop_with_and_without_the_published_quirks(pools, tiny_weights, make, published):
    encoder = Encoder(VideoSettings(feature_extractor=TINY_ENCODER, encoder_weights=tiny_weights))
    demos, rollouts = (
        [encoder(np.stack(list(iter_video(video))))["pooled"] for video in sorted(path.parent.glob("videos/*"))]
        for path in (pools.demos, pools.rollouts)
    )
    rollouts = rollouts if published else [frames[:-1] for frames in rollouts]
    references = (4, 1) if published else (1, 2)  # episode 4 is the shortest, and held out
    coverage = [
        [[plain_orca(f, demos[r], 3) for r in references if published or f is not demos[r]] for f in pool]
        for pool in (demos, rollouts)
    ]
    options = {"published": published, "val_ratio_data1": 0.2, "n_demos_for_preference": 2, "sequence_length": 25}
    pairs = make(pools, keep=None, seg_margin=0.0, num_queries=40, **options)
    expected = [
        [
            max(g[min(start + 25, len(g)) - 1] - (g[start - 1] if start else 0) for g in coverage[side][episode])
            for side, (episode, start) in enumerate(row.reshape(2, 2))
        ]
        for row in pairs.indices
    ]
    assert len(pairs) > 30 and pairs.retention_rate == 2.5 * len(pairs)
    np.testing.assert_allclose(votes(pairs), expected, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize("target", ["gain", "level"])
@pytest.mark.parametrize("scorer", SCORERS)
def test_each_scorer_keeps_the_clearest_share_for_each_target(pools, scorer, target):
    half, everything = (label(pools, scorer=scorer, target=target, published=False, keep=keep) for keep in (0.5, 1))
    gaps = [np.sort(np.abs(np.diff(votes(pairs)))[:, 0]) for pairs in (half, everything)]
    assert len(half) == 100
    np.testing.assert_allclose(gaps[0], gaps[1][-100:], atol=1e-6)
    if scorer == "progress":
        assert (half.gain_accuracy if target == "gain" else half.accuracy) >= 95


@pytest.mark.parametrize("reward", [None, 0.0, np.nan])
def test_labels_need_no_rewards_or_states_and_then_accuracy_is_unknown(pools, reward):
    def blind(buffer):
        return ReplayBuffer(
            {**e, "obs": 0 * e["obs"], "reward": None if reward is None else np.full(len(e["obs"]), reward)}
            for e in buffer.episodes
        )

    buffers = {name: blind(pools.arguments[name]) for name in ("replay_buffer_1", "replay_buffer_2")}
    pairs = label(pools, **buffers, dataset_1_path=pools.demos, dataset_2_path=pools.rollouts)
    assert math.isnan(pairs.accuracy) and pairs.true_ties == (100 if reward == 0 else 0)
    np.testing.assert_array_equal(votes(pairs), votes(label(pools)))


def test_held_out_videos_are_read_only_for_the_validation_set(pools, encoder_use):
    pairs = label(pools, val_ratio_data1=0.2, val_ratio_data2=0.25, published=False)
    assert encoder_use.frames == 24 + 20 + 22 + 26 + 40 + 24 + 30
    validation = pairs.get_validation_dataset()
    assert {(one, two) for one, _, two, _ in validation.indices.tolist()} == {(4, 3)}
    assert validation.retention_rate == 50 and len(pairs) == 100


def test_a_copy_of_a_reference_is_not_scored_against_it(pools, tmp_path):
    copy = shutil.copytree(pools.demos.parent, tmp_path / "copy") / "data.hdf5"
    pairs = label(pools, replay_buffer_expert=ReplayBuffer.open(copy), published=False)
    np.testing.assert_array_equal(votes(pairs), votes(label(pools, published=False)))
    with pytest.raises(DatasetError, match="not scored against itself"):
        label(pools, published=False, n_demos_for_preference=1)


def test_a_warm_cache_loads_no_encoder_and_a_replaced_video_is_encoded_again(pools, encoder_use, tmp_path):
    first = votes(label(pools))
    encoder_use.frames = 0
    np.testing.assert_array_equal(votes(label(pools)), first)
    assert (encoder_use.loads, encoder_use.frames) == (1, 0)
    write_video(pools.rollouts.parent / "videos/episode_0.mp4", scene(np.linspace(1, 0, 41)), 10)
    replaced = votes(label(pools))
    assert encoder_use.frames == 41 and not np.array_equal(replaced, first)
    np.testing.assert_array_equal(replaced, votes(label(pools, cache_dir=tmp_path / "cold")))


def test_an_interrupted_run_resumes_and_a_damaged_entry_is_made_again(pools, encoder_use, tmp_path):
    encoder_use.fail_after = 70
    with pytest.raises(KeyboardInterrupt):
        label(pools)
    entries = list((tmp_path / "cache/pbrl").glob("*/*"))
    assert sorted(int(entry.stem.split("-")[1]) for entry in entries) == [18, 20, 22]
    damaged = next(entry for entry in entries if entry.stem.endswith("-20"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    encoder_use.fail_after, encoder_use.frames = None, 0
    label(pools)
    assert encoder_use.frames == 20 + 24 + 26 + 41 + 25 + 31 + 29


def test_the_cache_tells_encoders_weights_and_preprocessing_apart(tiny_weights, tmp_path):
    other = tmp_path / "other"
    save_file({key: value + 1 for key, value in load_file(tiny_weights).items()}, other)
    changes = [{}, {"published": True}, {"feature_extractor": "imagenet_resnet18"}]
    changes += [{"encoder_weights": weights} for weights in (tiny_weights, other)]
    assert len({str(encoder_identity(VideoSettings(**change))) for change in changes}) == 5


@pytest.mark.parametrize("make", [label, with_stock_buffers])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda video: video.unlink(), "episode_1.mp4 is missing"),
        (lambda video: video.write_bytes(video.read_bytes()[:-300]), "episode_1.mp4 is truncated"),
        (lambda video: write_video(video, scene(np.zeros(23)), 10), "episode_1.mp4 has 23 frames.* 24 steps"),
        (lambda video: write_video(video, scene(np.zeros(26)), 10), "episode_1.mp4 has 26 frames.* 24 steps"),
    ],
)
def test_a_bad_video_is_named_before_anything_is_encoded(pools, encoder_use, make, spoil, message):
    spoil(pools.rollouts.parent / "videos/episode_1.mp4")
    with pytest.raises(DatasetError, match=message):
        make(pools)
    assert encoder_use.loads == 0


@pytest.mark.parametrize("scorer", SCORERS)
def test_short_episodes_a_one_frame_reference_and_too_few_references(pools, tmp_path, capsys, scorer):
    short = ReplayBuffer.open(write_rollouts(tmp_path / "short", [np.linspace(0, 1, n) for n in (1, 2, 4, 12)]))
    pairs = label(pools, replay_buffer_1=short, scorer=scorer, published=False, n_demos_for_preference=10, keep=1)
    told = capsys.readouterr().err
    assert "are not references: [0]" in told and "10 references were asked for; using the 3" in told
    assert set(pairs.pref_replay_buffer.meta["length"][:, 0]) == {1, 2, 4, 8} and np.isfinite(votes(pairs)).all()


def test_with_only_one_frame_references_there_is_nothing_to_score_against(pools, tmp_path):
    still = ReplayBuffer.open(write_rollouts(tmp_path / "still", [np.zeros(1)]))
    with pytest.raises(DatasetError, match="no episode to serve as a reference"):
        label(pools, replay_buffer_expert=still)


@pytest.mark.parametrize(("name", "strict"), [("seg_margin", {}), ("min_progress", {"keep": 0.5})])
def test_when_no_pair_is_kept_the_suggested_setting_works(pools, name, strict):
    with pytest.raises(SettingsError, match=r"None of the 200 pairs.* median .* largest") as raised:
        label(pools, **{"keep": None, name: 5.0, **strict})
    suggested = float(re.search(rf"{name}=([-+.\de]+)", str(raised.value))[1])
    assert len(label(pools, **{"keep": None, name: suggested, **strict})) >= 90
