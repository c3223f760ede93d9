import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robostage.pbrl.scorers import SCORERS, Features, curves_on_threads, distances, orca, segment_scores
from robostage.pbrl.scorers.alignment import transport_plan, warping_path
from robostage.pbrl.scorers.hmm import forward_backward, transitions
from robostage.pbrl.scorers.registration import Background
from robostage.pbrl.scorers.screening import ends_otherwise
from tests.pbrl.support import scene


def plain_orca(f, e, n):
    f, e = (x.astype(float) / np.linalg.norm(x.astype(float), axis=1, keepdims=True) for x in (f, e))
    steps, frames = len(f), len(e)
    d, k = np.zeros((steps, frames)), np.zeros((steps, frames))
    for t, j in np.ndindex(steps, frames):
        d[t, j] = np.clip(1 - np.mean([f[min(t + c, steps - 1)] @ e[min(j + c, frames - 1)] for c in range(n)]), 0, 2)
    p = np.exp(-d / np.clip(2 * d.min(axis=0), 0.05, 0.30))
    for j, t in np.ndindex(frames, steps):
        k[t, j] = max(k[t - 1, j] if t else 0, (k[t, j - 1] if j else 1) * p[t, j])
    return k[:, -2] * p[:, -1]


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.lists(st.integers(2, 12), min_size=1, max_size=4),
    st.integers(1, 5),
    st.sampled_from([0, 2, 6]),  # from unrelated frames to near copies, so that each bound of the temperature is met
    st.integers(1, 14),
)
def test_orca_equals_a_plain_loop(episode_lengths, reference_lengths, context, likeness, length):
    rng = np.random.default_rng(0)
    episodes, references = (
        [Features(np.float32(rng.normal(likeness, 1, (frames, 8)))) for frames in lengths]
        for lengths in (episode_lengths, reference_lengths)
    )
    scorer = SCORERS["orca"](references, context)
    for episode, logs in zip(episodes, scorer.log_coverage(episodes), strict=True):
        g = np.array([plain_orca(episode.pooled, reference.pooled, context) for reference in references])
        np.testing.assert_allclose(logs, np.log(g), atol=1e-4)
        starts = range(max(len(episode) - length, 0) + 1)
        scores = [max(row[min(s + length, len(row)) - 1] - (row[s - 1] if s else 0) for row in g) for s in starts]
        np.testing.assert_allclose(
            segment_scores(scorer.curves(episode), "gain", length, 1), scores, atol=1e-3 * g.max()
        )


def test_orca_keeps_its_logs_where_coverage_underflows():
    reference, episode = Features(np.tile([1.0, 0], (400, 1))), Features(np.tile([0, 1.0], (5, 1)))
    np.testing.assert_allclose(SCORERS["orca"]([reference]).log_coverage([episode])[0], -400 / 0.3, rtol=1e-5)


@given(st.integers(1, 5), st.integers(2, 5), st.integers(0, 99))
def test_warping_finds_the_cheapest_path(steps, frames, seed):
    cost = np.random.default_rng(seed).random((steps, frames))
    paths = [p for p in itertools.product(range(frames), repeat=steps) if set(np.diff(p)) <= {0, 1, 2}]
    assert tuple(warping_path(cost)[0]) == min(paths, key=lambda path: cost[range(steps), path].sum())


@pytest.mark.parametrize(("steps", "frames"), [(40, 60), (60, 40), (1, 50), (2, 90), (50, 2)])
def test_transport_has_even_marginals_and_stays_near_the_diagonal(steps, frames):
    plan = transport_plan(np.random.default_rng(0).random((steps, frames)) * 0.03)[0].toarray()
    np.testing.assert_allclose(plan.sum(axis=1), 1)
    np.testing.assert_allclose(plan.sum(axis=0), steps / frames, rtol=0.02)
    assert plan[0, -1] == 0 or min(steps, frames) <= 2


def test_following_equals_a_sum_over_all_paths():
    cost, moves = np.random.default_rng(0).random((4, 4)) * 3, transitions(4, 0.3)
    evidence, expected = np.exp(-cost) / np.exp(-cost).sum(axis=1, keepdims=True) + 1e-3, np.zeros((4, 4))
    for path in itertools.product(range(4), repeat=4):
        expected[range(4), path] += evidence[range(4), path].prod() * moves[path[:-1], path[1:]].prod()
    np.testing.assert_allclose(forward_backward(cost, np.ones((4, 4)), moves), expected / expected[0].sum(), rtol=1e-6)
    assert moves.min() > 0 and np.allclose(moves.sum(axis=1), 1)


def features(frames):
    """With block averages in the place of an encoder."""
    coarse = frames.reshape(-1, 8, 4, 8, 4, 3).mean(axis=(2, 4), dtype=np.float32).reshape(len(frames), 64, 3) - 90
    maps = {"pixels": frames.reshape(len(frames), -1, 3), "deep": coarse}
    return Features(
        coarse.reshape(len(frames), -1), maps | {"objects": np.pad(coarse, ((0, 0), (0, 0), (0, 1)), constant_values=9)}
    )


REFERENCES = [features(scene(np.linspace(0, 1, 40 + seed), seed=seed)) for seed in range(5)]
WAY = np.linspace(0, 1, 50)


@pytest.fixture(scope="module")
def progress():
    scorer = SCORERS["progress"](REFERENCES)
    return lambda frames: scorer.curves(features(frames))[0, 1:]


@pytest.mark.parametrize(
    "truth",
    [WAY, WAY[20:35], np.minimum(WAY, 0.5), np.sin(WAY * np.pi), np.linspace(0, 1, 150), WAY[::-1]],
    ids=["whole", "cut", "stall", "regress", "slow", "backwards"],
)
def test_progress_follows_the_scene_and_not_the_clock(progress, truth):
    whole = progress(scene(WAY, seed=9))
    assert whole[0] < 0.1 and whole[-1] > 0.9 and np.all(whole[10:] > whole[:-10])
    np.testing.assert_allclose(progress(scene(truth, seed=9)), np.interp(truth, WAY, whole), atol=0.15)


def test_an_arm_that_goes_on_without_its_object_loses_to_one_that_keeps_it(progress):
    dropped, whole = progress(scene(WAY, np.minimum(WAY, 0.3), seed=9)), progress(scene(WAY, seed=9))
    assert dropped[-1] < whole[-1] - 0.3
    assert (dropped[30:] < whole[30:]).all()


def test_progress_is_taken_back_when_the_object_falls_back_to_its_start(progress):
    curve = progress(scene(WAY, np.where(WAY < 0.8, WAY, 0), seed=9))
    assert curve[36] > 0.5 and curve[-1] < curve[36] - 0.2


def test_a_shifted_camera_is_found_and_undone():
    texture = np.random.default_rng(0).integers(-40, 40, (16, 16, 1)).repeat(2, axis=0).repeat(2, axis=1)

    def video(seed, down=0, right=0):
        frames = scene(WAY, seed=seed)
        frames = np.where(np.abs(frames - 90.0).max(axis=3, keepdims=True) < 15, frames + texture, frames)
        return features(np.pad(frames.astype(np.uint8), ((0, 0), (down, 0), (right, 0), (0, 0)), "edge")[:, :32, :32])

    background = Background(video(0).maps["pixels"])
    assert background.shift_of(video(9).maps["pixels"]) == (0, 0)
    assert background.shift_of(video(9, 2, 1).maps["pixels"]) == (2 / 32, 1 / 32)
    scorer = SCORERS["progress"]([video(seed) for seed in range(5)])
    np.testing.assert_allclose(scorer.curves(video(9, 4))[0], scorer.curves(video(9))[0], atol=0.15)


def test_aborted_references_are_found_and_change_nothing(progress):
    mixed = [REFERENCES[0][:20], *REFERENCES, REFERENCES[1][:20]]
    assert np.flatnonzero(ends_otherwise(mixed)).tolist() == [0, 6] and not ends_otherwise(REFERENCES).any()
    scorer, frames = SCORERS["progress"](mixed), scene(WAY, seed=9)
    np.testing.assert_array_equal(scorer.curves(features(frames))[0, 1:], progress(frames))
    np.testing.assert_array_equal(scorer.curves(mixed[2], 2), SCORERS["progress"](REFERENCES).curves(mixed[2], 1))


@pytest.mark.parametrize("name", ["orca", "dtw", "temporal_ot"])
def test_working_in_blocks_changes_no_curve(name, monkeypatch):
    scorer, episode = SCORERS[name](REFERENCES), features(scene(WAY, seed=9))
    whole = scorer.curves(episode)
    monkeypatch.setattr(distances, "_CELLS_AT_ONCE", 300)
    monkeypatch.setattr(orca, "_MOST_CELLS", 0)
    np.testing.assert_allclose(scorer.curves(episode), whole, rtol=2e-3, atol=1e-9)


@pytest.mark.parametrize("name", ["orca", "dtw", "temporal_ot"])
def test_long_videos_never_have_all_their_distances_in_memory(name, monkeypatch):
    monkeypatch.setattr(distances, "_CELLS_AT_ONCE", 100_000)
    episode, reference = (Features(np.random.default_rng(seed).random((3000, 4), np.float32)) for seed in (0, 1))
    tracemalloc.start()
    try:
        SCORERS[name]([reference]).curves(episode)
        assert tracemalloc.get_traced_memory()[1] < 3000 * 3000 * 4 / 3
    finally:
        tracemalloc.stop()


def test_progress_is_the_same_under_other_lighting(progress):
    frames = scene(WAY, seed=9)
    np.testing.assert_allclose(progress((frames * [0.8, 0.7, 0.9]).astype(np.uint8)), progress(frames), atol=0.1)


@pytest.mark.parametrize("name", SCORERS)
def test_a_reference_that_is_left_out_has_no_say(name):
    odd = features(scene(WAY, seed=7)[:, ::-1].copy())
    others = REFERENCES[:2]  # with more, `progress` would see that this one is odd, and drop it
    scorer = SCORERS[name]([*others, odd])
    with_itself, without = curves_on_threads(scorer, [(odd, None), (odd, 2)])
    assert with_itself[:, -1].max() > 0.8
    assert np.abs(with_itself.max(axis=0) - without.max(axis=0)).max() > 0.05
    if name in ("orca", "dtw", "temporal_ot"):
        np.testing.assert_allclose(without, SCORERS[name](others).curves(odd), rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize("references", [1, 2, 3])
def test_tiny_still_and_blank_videos_get_finite_scores(name, references):
    blank = features(np.zeros((2, 32, 32, 3), np.uint8))
    blank.pooled[:] = 0
    for reference in (blank, REFERENCES[0][:2]):
        scorer = SCORERS[name]([reference] * references, 3)
        for episode, target in itertools.product((blank, REFERENCES[1][:1], REFERENCES[1][::9]), ("gain", "level")):
            scores = segment_scores(scorer.curves(episode), target, 8, 0.99)
            assert scores.shape == (1,) and abs(scores[0]) < 3


def test_level_and_gain_ask_different_questions():
    curve = np.array([[0, 0, 0.5, 1, 1, 1]])
    assert segment_scores(curve, "gain", 2, 1).tolist() == [0.5, 1, 0.5, 0]
    np.testing.assert_allclose(segment_scores(curve, "level", 2, 0.5), [1 / 6, 2 / 3, 1, 1])
