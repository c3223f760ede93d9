"""What a run writes, as Ctrl-World and an independent conversion see it."""

import json
import re

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from scipy.spatial.transform import Rotation

from robostage.core.main import main
from robostage.core.readers.rlds_features import tensorflow
from robostage.core.video import iter_video
from robostage.preprocess import verify
from tests.preprocess.ctrl_world_loader import Loader
from tests.preprocess.support import (
    IMAGE,
    JOINTS,
    LENGTHS,
    SPATIAL,
    STATE,
    WRIST,
    annotation,
    assert_same_dataset,
    convert,
    latents,
    listed,
    make_episode,
    make_episodes,
    write_shards,
)


def cropped(jpegs):
    frames = (tensorflow().io.decode_jpeg(jpeg).numpy()[51:205] for jpeg in jpegs)
    return np.stack([cv2.resize(frame, (320, 192), interpolation=cv2.INTER_CUBIC) for frame in frames])


def seven(raw):
    return np.c_[raw[:, :6], raw[:, 6] - raw[:, 7]]


def test_latents_are_samples_of_diffusers_own_posterior(tmp_path, svd_folder):
    from diffusers import AutoencoderKLTemporalDecoder

    (episode,) = make_episodes([2])
    write_shards(tmp_path / SPATIAL, [episode])
    for seed in (0, 1):
        convert(tmp_path / SPATIAL, tmp_path / f"seed{seed}", svd_path=str(svd_folder), val_ratio=0, seed=seed)
    model = AutoencoderKLTemporalDecoder.from_pretrained(svd_folder, subfolder="vae")
    for view, key in ((0, IMAGE), (2, WRIST)):
        with torch.no_grad():
            pixels = torch.from_numpy(cropped(episode[key])).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
            posterior = model.encode(pixels).latent_dist
        first, second = (latents(tmp_path / f"seed{seed}", "libero_spatial_0000", view) / 0.3 for seed in (0, 1))
        noise = (first - posterior.mean) / posterior.std
        assert abs(noise.mean()) < 0.04 and abs(noise.std() - 1) < 0.03
        assert not torch.allclose(first, second)
    assert json.loads((tmp_path / "seed0" / "manifest.json").read_text())["stand_in"] is False


def test_the_encoder_gets_exactly_the_plain_loops_pixels(tmp_path, rlds_root):
    from benchmarks.preprocess_speed import ours, plain_loop
    from robostage.preprocess.encoding.vae import load_vae

    vae = load_vae("stand-in")
    vae.model.quant_conv.bias[4:] = -30  # no noise, so that only the pixels can differ
    plain_loop(rlds_root / SPATIAL, tmp_path / "loop", vae.model)
    ours(rlds_root, tmp_path / "ours", vae)
    for number in range(len(LENGTHS)):
        episode_id = f"libero_spatial_{number:04d}"
        assert annotation(tmp_path / "loop", episode_id).items() <= annotation(tmp_path / "ours", episode_id).items()
        for view in range(3):
            expected = latents(tmp_path / "loop", episode_id, view)
            torch.testing.assert_close(latents(tmp_path / "ours", episode_id, view), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("down_sample", "stride"), [(None, None), (3, None), (2, 2)])
def test_the_loader_gets_moving_futures_with_their_own_states(tmp_path, rlds_root, episodes, down_sample, stride):
    summary = convert(rlds_root, tmp_path / "out", down_sample=down_sample, frame_stride=stride)
    for split in ("train", "val"):
        loader = Loader(summary.config, split)
        assert loader.samples
        for sample in loader.samples:
            states = seven(episodes[int(sample["episode_id"][-4:])][STATE])[::stride]
            item = loader.load(sample, 1)
            start = sample["frame_ids"][0]
            assert item["frames"][6:].tolist() == [min(start + step, len(states) - 1) for step in range(5)]
            assert len(states) < 5 or item["frames"][-1] == start + 4
            np.testing.assert_allclose(item["state"], states[item["frames"]], atol=1e-7)
            views = item["latent"].split(24, dim=2)
            assert views[0].any() and not views[1].any() and views[2].any()
            assert item["text"] == "put the bowl on the plate" and item["action"].shape == (11, 7)
    assert verify(tmp_path / "out").ok


def test_annotations_hold_the_joints(reference, episodes):
    saved, source = annotation(reference, "libero_spatial_0001"), episodes[1]
    assert np.shape(saved["observation.state.joint_position"]) == (34, 7)
    np.testing.assert_array_equal(saved["observation.state.joint_position"][::3], source[JOINTS])
    np.testing.assert_array_equal(saved["joints"], np.c_[source[JOINTS], seven(source[STATE])[:, 6]])


def test_meta_files_list_every_start_once_and_describe_the_training_frames(reference, episodes):
    meta = reference / "meta_info" / "libero"
    samples = [
        (each["episode_id"], *each["frame_ids"]) for each in json.loads((meta / "train_sample.json").read_text())
    ]
    expected = [(f"libero_spatial_{n:04d}", i) for n in range(5) for i in range(max(1, LENGTHS[n] - 4))]
    assert samples != expected and sorted(samples) == expected
    assert listed(reference)["val"] == [5]
    states = [seven(episodes[int(episode_id[-4:])][STATE])[frame] for episode_id, frame in expected]
    saved = json.loads((meta / "stat.json").read_text())
    np.testing.assert_allclose([saved["state_01"], saved["state_99"]], np.percentile(states, [1, 99], 0), atol=1e-6)


def test_the_blank_view_is_stored_as_one_frame(reference):
    blank = latents(reference, "libero_spatial_0001", 1)
    assert blank.shape == (12, 4, 24, 40) and blank.dtype == torch.float32 and not blank.any()
    assert (reference / "latent_videos/train/libero_spatial_0001/1.pt").stat().st_size < 2 * 4 * 24 * 40 * 4


@pytest.mark.parametrize("flags", [{"vae_batch_size": 1, "workers": 1}, {"vae_batch_size": 7, "workers": 4}])
def test_batch_size_and_threads_change_nothing(tmp_path, rlds_root, reference, flags):
    convert(rlds_root, tmp_path / "out", **flags)
    assert_same_dataset(tmp_path / "out", reference)


def test_a_stride_encodes_only_the_frames_that_it_keeps(tmp_path, episodes):
    write_shards(tmp_path / "full" / SPATIAL, episodes[:2])
    write_shards(tmp_path / "thin" / SPATIAL, [{key: each[::4] for key, each in e.items()} for e in episodes[:2]])
    summary = convert(tmp_path / "full", tmp_path / "droid", preset="droid")
    convert(tmp_path / "thin", tmp_path / "plain")
    assert summary.frames == 2 * (2 + 3) and "down_sample = 3" in summary.config
    torch.testing.assert_close(*(latents(tmp_path / out, "libero_spatial_0001", 2) for out in ("droid", "plain")))

    saved, raw = annotation(tmp_path / "droid", "libero_spatial_0001"), episodes[1][STATE][::4]
    states = np.array(saved["states"])
    assert len(saved["observation.state.cartesian_position"]) == 7
    np.testing.assert_allclose(states[:, 3:6], Rotation.from_rotvec(raw[:, 3:6]).as_euler("xyz"), atol=1e-6)
    np.testing.assert_allclose(states[:, 6], 1 - (raw[:, 6] - raw[:, 7]) / 0.08, atol=1e-6)
    assert np.array(saved["joints"])[:, 7].tolist() == states[:, 6].tolist()


def test_videos_show_the_frames_that_were_encoded(tmp_path, episodes):
    write_shards(tmp_path / SPATIAL, episodes[:1])
    convert(tmp_path / SPATIAL, tmp_path / "out", videos=True, val_ratio=0, frame_stride=2)
    paths = [
        tmp_path / "out" / each["video_path"] for each in annotation(tmp_path / "out", "libero_spatial_0000")["videos"]
    ]
    agent, blank, wrist = (np.stack(list(iter_video(path))).astype(float) for path in paths)
    assert blank.shape == (4, 192, 320, 3) and blank.max() <= 1
    assert np.abs(agent - cropped(episodes[0][IMAGE][::2])).mean() < 4
    assert np.abs(wrist - cropped(episodes[0][WRIST][::2])).mean() < 4


def test_padding_sees_what_the_crop_drops(tmp_path, episodes):
    tf = tensorflow()
    for name, top in (("dark", 0), ("light", 255)):
        frame = tf.io.decode_jpeg(episodes[0][IMAGE][0]).numpy()
        frame[:32] = top
        write_shards(tmp_path / name / SPATIAL, [make_episode(0, 1) | {IMAGE: [tf.io.encode_jpeg(frame).numpy()]}])
    for fit in ("crop", "pad"):
        outs = [convert(tmp_path / name, tmp_path / fit / name, fit=fit, val_ratio=0) for name in ("dark", "light")]
        assert torch.equal(*(latents(out.output_dir, "libero_spatial_0000", 0) for out in outs)) == (fit == "crop")


def test_the_established_flags_with_spaces_and_accents(tmp_path):
    text = "pose le bol près de l’assiette, 把碗放好"
    root, out, meta = tmp_path / "données brutes", tmp_path / "sortie é" / "it's libero [1]", tmp_path / "méta"
    write_shards(root / "libero_10_no_noops", [make_episode(seed, 5, text) for seed in range(4)], stem="liber_o10")
    write_shards(root / "libero_goal_no_noops", make_episodes([1, 1]))
    words = ["--rlds_dir", root, "--output_dir", out, "--svd_path", "stand-in", "--suites", "libero_10_no_noops"]
    words += ["--vae_batch_size", 4, "--val_ratio", 0.5, "--meta_dir", meta, "--device", "cpu"]
    result = CliRunner().invoke(main, ["preprocess", "run", *map(str, words)])
    assert result.exit_code == 0, result.output
    assert "stand-in VAE" in result.stderr and "validation needs 20" in result.stdout
    assert json.loads((out / "manifest.json").read_text())["stand_in"] is True

    loader = Loader(re.findall(r"^ *(\w+ = .*)$", result.stdout, re.MULTILINE), "val")
    assert sorted(sample["episode_id"] for sample in loader.samples) == ["libero_10_0002", "libero_10_0003"]
    assert loader.load(loader.samples[0], 2)["text"] == text
    assert not (out / "meta_info").exists() and verify(out).ok
