import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch

from robostage.core import open_dataset
from robostage.core.errors import SettingsError
from robostage.train.tokenizer import TokenizerError
from tests.train.synthetic import (
    AGENT_VIEW,
    BLUE_PER_STEP,
    GREEN_PER_EPISODE,
    WRIST_VIEW,
    episodes_of,
    joint_paths,
    libero_episodes,
)

WIDE = (0.5, 0.75, 1, 1.25, 1.5, 1.75, 2)


def tensors(batch):
    observation, targets = batch.observation, batch.targets
    return [*observation.images.values(), observation.state, observation.speed, targets.actions, targets.action_mask]


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def places(batch):
    return [(sample.episode.number, sample.frame) for sample in batch.samples]


@pytest.mark.parametrize("scheme", ["anchored", "blocks"])
def test_a_batch_depends_only_on_seed_and_step(make_loader, libero_dataset, scheme):
    settings = {"online_sliding_speeds": WIDE, "retime_scheme": scheme}
    loader = make_loader(libero_dataset, **settings)
    with loader.batches(17, 23, workers=3) as stream:
        streamed = list(stream)
    fresh = make_loader(libero_dataset, cache_mb=0, **settings)
    assert len(streamed) == 6
    for step in (22, 19, 17):
        assert same(tensors(fresh.batch(step)), tensors(streamed[step - 17]))
    assert places(make_loader(libero_dataset, seed=1, **settings).batch(17)) != places(streamed[0])


def test_ranks_share_out_the_global_batch(make_loader, libero_dataset):
    loader = make_loader(libero_dataset, online_sliding_speeds=WIDE)
    halves = [tensors(loader.batch(3, rank, 2)) for rank in range(2)]
    assert same([torch.cat(pair) for pair in zip(*halves, strict=True)], tensors(loader.batch(3)))
    with pytest.raises(SettingsError, match="batch of 8.* of 3"):
        loader.batch(0, 0, 3)


def test_a_pass_visits_each_training_frame_once_at_evenly_drawn_speeds(make_loader, libero_dataset):
    split = make_loader(libero_dataset).split
    expected = sorted((number, frame) for number in split.train for frame in range(30 + number))
    loader = make_loader(libero_dataset, batch_size=len(expected), online_sliding_speeds=(0.5, 1, 2), augment=False)
    passes = [loader.batch(step) for step in range(4)]
    assert len(split.held_out) == 1
    assert all(sorted(places(batch)) == expected for batch in passes)
    assert places(passes[0]) != places(passes[1])
    counts = Counter(speed for batch in passes for speed in batch.observation.speed.tolist())
    assert counts == pytest.approx(dict.fromkeys((0.5, 1, 2), 4 * len(expected) / 3), rel=0.2)


def test_experiments_differ_only_in_their_speeds(make_loader, libero_dataset):
    base, wide = (make_loader(libero_dataset, online_sliding_speeds=s).batch(2) for s in ((1,), WIDE))
    assert same(base.observation.images.values(), wide.observation.images.values())


@pytest.mark.parametrize("scheme", ["anchored", "blocks"])
def test_images_state_prompt_and_chunk_belong_together(make_loader, libero_dataset, scheme):
    loader = make_loader(libero_dataset, batch_size=48, online_sliding_speeds=WIDE, retime_scheme=scheme, augment=False)
    batch, episodes, transforms = loader.batch(0), libero_episodes(), loader.transforms
    states = transforms.statistics.state.denormalize(batch.observation.state.numpy())
    chunks = transforms.raw_actions(batch.targets.actions)
    for row, sample in enumerate(batch.samples):
        number, frame = np.rint(states[row, 6:]).astype(int)
        for view, red in (("base_0_rgb", 40), ("left_wrist_0_rgb", 90)):
            pixel = batch.observation.images[view][row, 5, 5].tolist()
            assert pixel == [red, number * GREEN_PER_EPISODE, frame * BLUE_PER_STEP]
        # The chunk makes the motion of the source steps from this frame to wherever the chunk ends.
        path = np.vstack([np.zeros(7), episodes[number].columns["action"].cumsum(axis=0)])
        end = sample.chunks[0].times[-1]
        wanted = [np.interp(end, np.arange(len(path)), path[:, axis]) - path[frame, axis] for axis in range(6)]
        valid = batch.targets.action_mask[row].numpy()
        np.testing.assert_allclose(chunks[row, valid, :6].sum(axis=0), wanted, atol=1e-3)
        assert valid.all() or end == len(path) - 1
        prompt = transforms.tokenizer.encode(episodes[number].task, sample.speeds[0], batch.observation.state[row])
        assert batch.observation.tokens[row][batch.observation.token_mask[row]].tolist() == prompt


def test_double_speed_sums_pairs_and_is_never_clipped(make_loader, libero_dataset):
    loader = make_loader(libero_dataset, shuffle=False, online_sliding_speeds=(2,), gripper_dwell=0, held_out_share=0)
    batch = loader.batch(0)
    source = libero_episodes()[0].columns["action"]
    found = loader.transforms.raw_actions(batch.targets.actions)[1, :7, :6]  # from frame 1 to the switch at 15
    np.testing.assert_allclose(found, source[1:15:2, :6] + source[2:15:2, :6], atol=1e-5)
    assert batch.targets.actions.abs().max() > 1.8
    assert not batch.targets.actions[..., 7:].any()


def test_the_action_limit_holds(make_loader, libero_dataset):
    loader = make_loader(libero_dataset, batch_size=32, online_sliding_speeds=(2,), action_limit=1.0)
    assert 0.99 < np.abs(loader.transforms.raw_actions(loader.batch(0).targets.actions)[..., :6]).max() <= 1 + 1e-5


def test_without_speeds_nothing_is_retimed_and_the_end_is_masked(make_loader, libero_dataset):
    loader = make_loader(libero_dataset, batch_size=30, shuffle=False, held_out_share=0, action_limit=0.5)
    batch, source = loader.batch(0), libero_episodes()[0].columns["action"]
    np.testing.assert_allclose(loader.transforms.raw_actions(batch.targets.actions)[4], source[4:14], atol=1e-5)
    assert batch.targets.action_mask.sum(dim=1).tolist() == [min(10, 30 - frame) for frame in range(30)]


def test_a_shared_prefix_has_each_speeds_own_chunk(make_loader, libero_dataset):
    model = {"speed_integration": "modulation"}
    shared = make_loader(libero_dataset, online_sliding_speeds=WIDE, shared_prefix=True, model=model)
    batch = shared.batch(1)
    assert batch.observation.speed.tolist() == [list(WIDE)] * 8
    for place, speed in enumerate(WIDE):
        alone = make_loader(libero_dataset, online_sliding_speeds=(speed,), model=model).batch(1)
        assert torch.equal(batch.targets.actions[:, place], alone.targets.actions)
        assert torch.equal(batch.targets.action_mask[:, place], alone.targets.action_mask)
    assert next(shared.held_out(2, 4)).targets.actions.shape == (4, 10, 32)
    with pytest.raises(SettingsError, match="--data.speed-integration modulation"):
        make_loader(libero_dataset, online_sliding_speeds=WIDE, shared_prefix=True)


def test_held_out_batches_are_plain_and_the_same_frames_at_every_speed(make_loader, libero_dataset):
    loader = make_loader(libero_dataset, online_sliding_speeds=(1, 2))
    slow, fast = ([*loader.held_out(speed, 10, batch_size=4)] for speed in (0.6, 2))
    frames = [place for batch in slow for place in places(batch)]
    assert frames == [place for batch in fast for place in places(batch)]
    assert len(set(frames)) == 10
    assert {number for number, _ in frames} == set(loader.split.held_out)
    assert fast[0].observation.speed.tolist() == [2] * 4
    assert (fast[0].observation.images["base_0_rgb"][..., 0] == 40).all()
    by_rank = [[*loader.held_out(2, 10, batch_size=4, rank=rank, world=2)] for rank in range(2)]
    assert [place for batches in by_rank for batch in batches for place in places(batch)] == frames
    assert not [*make_loader(libero_dataset, held_out_share=0).held_out(1, 10)]


def test_one_episode_trains_and_says_that_nothing_is_held_out(make_loader, libero_dataset):
    loader = make_loader(libero_dataset, episodes=(4,))
    assert {number for number, _ in places(loader.batch(0))} == {4}
    assert any("nothing is held out" in line for line in loader.warnings)


def test_serving_sees_what_training_saw(make_loader, make_dataset):
    episodes = libero_episodes(count=2, size=(48, 80))
    for frames in episodes[0].frames.values():
        frames[:] = np.random.default_rng(0).integers(256, size=frames.shape)
    loader = make_loader(
        make_dataset(episodes), shuffle=False, held_out_share=0, online_sliding_speeds=WIDE, augment=False
    )
    trained, episode = loader.batch(0).observation, episodes[0]
    requests = [
        {
            "observation/image": episode.frames[AGENT_VIEW][frame],
            "observation/wrist_image": episode.frames[WRIST_VIEW][frame].transpose(2, 0, 1) / 255,
            "observation/state": episode.columns["observation.state"][frame].tolist(),
            "prompt": episode.task,
        }
        for frame in range(8)
    ]
    served = loader.transforms.observe(requests, trained.speed.tolist())
    assert same([*served.images.values(), served.tokens], [*trained.images.values(), trained.tokens])
    assert not served.images["base_0_rgb"][:, :13].any()
    assert served.images["base_0_rgb"][:, 13].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation/wrist_image": None}, "no 'observation/wrist_image'"),
        ({"observation/image": np.zeros((8, 8))}, r"observation/image has the shape \(8, 8\)"),
        ({"observation/image": np.full((8, 8, 3), 200.0)}, "floats from 0 to 1"),
        ({"observation/image": np.full((8, 8, 3), np.nan)}, "floats from 0 to 1"),
        ({"observation/image": "cube.png"}, "not an array of numbers"),
        ({"observation/state": np.zeros(7)}, "Send 8 numbers"),
        ({"observation/state": [[1], [2, 3]]}, "not an array of numbers"),
        ({"observation/state": np.full(8, np.inf)}, "NaN or infinite"),
        ({"prompt": 3}, "Send text"),
        ({"prompt": None}, "no 'prompt'"),
    ],
)
def test_a_malformed_request_is_refused(make_loader, libero_dataset, change, message):
    image = np.zeros((8, 8, 3), np.uint8)
    good = {"observation/image": image, "observation/wrist_image": image, "observation/state": [0] * 8, "prompt": "a"}
    with pytest.raises(SettingsError, match=message):
        make_loader(libero_dataset).transforms.observe([good | change], [1.0])


def test_video_gives_the_same_frames_with_and_without_the_cache(make_loader, make_dataset):
    path = make_dataset(count=2, video=True)
    assert same(tensors(make_loader(path).batch(0)), tensors(make_loader(path, cache_mb=0).batch(0)))


def test_hdf5_gives_the_same_batches_as_lerobot(make_loader, make_dataset, libero_dataset):
    paths = (libero_dataset, make_dataset(format="hdf5"))
    assert same(*(tensors(make_loader(path, online_sliding_speeds=WIDE).batch(0)) for path in paths))


def test_the_frame_cache_keeps_to_its_budget(make_loader, libero_dataset):
    kept = {}
    for budget in (1, 2, 64):  # all the frames take 4.6 MB
        loader = make_loader(libero_dataset, batch_size=64, held_out_share=0, cache_mb=budget)
        loader.batch(0)
        kept[budget] = sum(frames.nbytes for views in loader.maker._frames._kept.values() for frames in views) / 2**20
    assert kept[1] == 0
    assert 1 < kept[2] <= 2
    assert kept[64] == 195 * 2 * 64 * 64 * 3 / 2**20


def test_an_over_long_prompt_is_refused_up_front(make_loader, make_dataset):
    episodes = libero_episodes(count=3)
    episodes[2] = dataclasses.replace(episodes[2], task="go on " * 120)
    with pytest.raises(TokenizerError, match=r"episode 2 .*limit is 200"):
        make_loader(make_dataset(episodes))


def test_an_outlier_that_would_swamp_the_loss_gets_a_warning(make_loader, make_dataset, libero_dataset):
    episodes = libero_episodes()
    episodes[0].columns["action"][3, 4] = 30
    (warning,) = make_loader(make_dataset(episodes)).warnings
    assert "column 4" in warning
    assert not make_loader(libero_dataset, online_sliding_speeds=WIDE).warnings


def test_an_absolute_angle_that_wraps_is_not_blended_through_zero(make_loader, make_dataset):
    actions = joint_paths() / 40
    actions[..., 3] = np.angle(np.exp(1j * np.linspace(2, 4, actions.shape[1])))
    path = make_dataset(episodes_of(actions))
    loader = make_loader(path, gripper_columns=(), online_sliding_speeds=WIDE, batch_size=30)
    assert min(np.abs(sample.chunks[0].actions[:, 3]).min() for sample in loader.batch(0).samples) > 1.99


def test_push_t_interpolates_its_absolute_targets(make_loader, real_data):
    path, settings = real_data / "pusht.zarr", {"episodes": (0, 1), "held_out_share": 0, "shuffle": False}
    source = open_dataset(path)[0].column("action")
    for speed, wanted in ((2, source[4:24:2]), (0.5, source[3:8])):
        loader = make_loader(path, online_sliding_speeds=(speed,), tracking_lag=1, relative_actions=False, **settings)
        batch = loader.batch(0)
        chunk = loader.transforms.raw_actions(batch.targets.actions)[3]
        np.testing.assert_allclose(chunk if speed == 2 else chunk[1::2], wanted, atol=0.05)
    assert batch.observation.images["base_0_rgb"].float().mean() > 100
