import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robostage.core.errors import DatasetError, SettingsError
from robostage.train.data.images import Reframing, jitter_colour
from tests.train.synthetic import AGENT_VIEW, libero_episodes, track_columns

STAGE_2 = {
    "query_points": True,
    "include_track_targets": True,
    "model": {"action_horizon": 16, "track_head_dim": 78, "max_tokens": 400},
    "shuffle": False,
    "held_out_share": 0,
    "gripper_dwell": 0,
}


def tracks_of(loader, batch):
    """The targets as image points (B, T, 39, 2), and which count."""
    queries = np.stack([sample.state for sample in batch.samples])
    mask = batch.targets.track_mask.numpy()
    assert (mask[..., 0::2] == mask[..., 1::2]).all()
    return loader.transforms.raw_tracks(batch.targets.tracks, queries), mask[..., 0::2]


def centre_of_light(image):
    rows, columns = np.indices(image.shape) + 0.5
    return np.array([(columns * image).sum() / image.shape[1], (rows * image).sum() / image.shape[0]]) / image.sum()


def test_published_columns_train_as_they_are(make_loader, tracked_dataset):
    loader = make_loader(tracked_dataset, batch_size=30, augment=False, **STAGE_2)
    batch, stored = loader.batch(0), libero_episodes(tracks=True)[0].columns["track_targets_raw"]
    tracks, mask = tracks_of(loader, batch)
    np.testing.assert_allclose(tracks[mask], stored[mask], atol=1e-6)
    np.testing.assert_array_equal(batch.samples[5].state, stored[5, 0].ravel())
    assert mask.all(axis=2).sum(axis=1).tolist() == [min(16, 30 - frame) for frame in range(30)]
    assert (mask.any(axis=2) == batch.targets.action_mask.numpy()).all()
    assert 0.1 < batch.targets.tracks.std() < 2


@pytest.mark.parametrize(("speed", "window", "steps"), [(0.5, 16, 16), (2, 16, 8), (2, 32, 16)])
def test_tracks_are_retimed_with_the_actions(make_loader, make_dataset, speed, window, steps):
    (episode,) = libero_episodes(count=1, length=80, size=(8, 8), tracks=True)
    if window > 16:
        episode.columns["track_targets_long"] = track_columns(80, np.random.default_rng(1), window)["track_targets_raw"]
    stored = episode.columns.get("track_targets_long", episode.columns["track_targets_raw"])[0]
    loader = make_loader(make_dataset([episode]), online_sliding_speeds=(speed,), augment=False, **STAGE_2)
    tracks, mask = tracks_of(loader, loader.batch(0))
    assert mask[0].all(axis=1).tolist() == mask[0].any(axis=1).tolist() == [step < steps for step in range(16)]
    wanted = stored[0] + speed * np.arange(steps)[:, None, None] * (stored[1] - stored[0])
    np.testing.assert_allclose(tracks[0, :steps], wanted, atol=1e-5)


def test_lost_points_are_masked_and_finite(make_loader, make_dataset):
    (published,) = libero_episodes(count=1, tracks=True)
    published.columns["track_targets_raw"][0, 3:, 10] = np.nan
    published.columns["track_targets_raw"][0, 3:, 11] = 40.0
    published.columns["wrist_tracks"][0, 30] = np.nan
    (labelled,) = libero_episodes(count=1, tracks=True)
    visible = labelled.columns["track_visibility"] = np.ones((30, 16, 39), bool)
    visible[0, 3:, 10:12] = visible[0, :, 37] = False
    wanted = np.ones((16, 39), bool)
    wanted[5:, 10:12] = wanted[:, 37] = False  # step 5 lies between rows 2 and 3
    for episode in (published, labelled):
        loader = make_loader(make_dataset([episode]), online_sliding_speeds=(0.5,), **STAGE_2)
        batch = loader.batch(0)
        np.testing.assert_array_equal(tracks_of(loader, batch)[1][0], wanted)
        assert batch.targets.tracks.abs().max() < 10
        assert batch.observation.state.isfinite().all()


def test_augmentation_moves_the_points_with_the_agent_view_only(make_loader, make_dataset):
    (episode,) = libero_episodes(count=1, size=(64, 64), tracks=True)
    spot = np.array([13, 49]) / 64
    episode.frames[AGENT_VIEW][:] = 0
    episode.frames[AGENT_VIEW][:, 47:51, 11:15] = 120
    episode.columns["agentview_mesh_vertices_2d"][:] = episode.columns["track_targets_raw"][:, :, :7] = spot
    loader = make_loader(make_dataset([episode]), **STAGE_2)
    batch = loader.batch(0)
    tracks, _ = tracks_of(loader, batch)
    images = batch.observation.images["base_0_rgb"][..., 1].numpy().astype(float)
    seen = np.array([centre_of_light(image - image[32, 32]) for image in images])
    assert np.abs(seen - spot).max() * 64 > 1.5
    np.testing.assert_allclose(
        tracks[:, :, :7] * 64, np.broadcast_to(seen[:, None, None], (8, 16, 7, 2)) * 64, atol=0.2
    )
    np.testing.assert_allclose([sample.state[:2] * 64 for sample in batch.samples], seen * 64, atol=0.2)
    np.testing.assert_allclose(tracks[:, :, 7:], episode.columns["track_targets_raw"][:8, :, 7:], atol=1e-6)
    wrist = batch.observation.images["left_wrist_0_rgb"]
    assert (wrist == wrist[:, :1, :1]).all()  # recoloured, but with none of the dark corners of a turn
    assert len(wrist[:, 0, 0, 0].unique()) > 4


@given(st.integers(0, 2**32), st.integers(40, 90), st.integers(40, 90))
def test_points_follow_frames_of_any_proportions(seed, height, width):
    rng = np.random.default_rng(seed)
    frame = np.zeros((height, width, 3), np.uint8)
    top, left = rng.integers(10, height - 14), rng.integers(10, width - 14)
    frame[top : top + 4, left : left + 4] = 255
    reframing = Reframing.draw(rng)
    seen = centre_of_light(reframing.move_frame(frame)[..., 0].astype(float))
    moved = reframing.move_points(np.array([(left + 2) / width, (top + 2) / height]), height, width)
    assert np.abs((seen - moved) * (width, height)).max() < 0.1


@given(st.integers(0, 2**32))
def test_colour_jitter_equals_its_three_steps(seed):
    frame = np.random.default_rng(seed).integers(256, size=(9, 7, 3), dtype=np.uint8)
    brightness, contrast, saturation = 1 + np.random.default_rng(seed).uniform(-1, 1, 3) * (0.3, 0.4, 0.5)
    luma = np.array([0.299, 0.587, 0.114])
    wanted = frame * brightness
    wanted = contrast * wanted + (1 - contrast) * (wanted @ luma)[::8].mean()
    wanted = saturation * wanted + (1 - saturation) * (wanted @ luma)[..., None]
    assert np.abs(jitter_colour(frame, np.random.default_rng(seed)) - wanted.clip(0, 255)).max() <= 1


def test_unfitting_data_and_models_are_refused(make_loader, make_dataset, libero_dataset, tracked_dataset):
    with pytest.raises(DatasetError, match="wrist_tracks, track_targets_raw.*robostage train tracks"):
        make_loader(libero_dataset, **STAGE_2)
    with pytest.raises(DatasetError, match="two views"):
        make_loader(tracked_dataset, cameras=(AGENT_VIEW,), **STAGE_2)
    with pytest.raises(SettingsError, match="expected 64 .*actual 78"):
        make_loader(tracked_dataset, **(STAGE_2 | {"model": {"track_head_dim": 64}}))
    (episode,) = libero_episodes(count=1, tracks=True)
    episode.columns["wrist_tracks"] *= 256
    with pytest.raises(DatasetError, match="in pixels"):
        make_loader(make_dataset([episode]), **STAGE_2)
    episode.columns["track_targets_raw"] = episode.columns["track_targets_raw"][:, :, :32]
    with pytest.raises(DatasetError, match=r"expected \(16, 39, 2\), actual \(16, 32, 2\)"):
        make_loader(make_dataset([episode]), **STAGE_2)
