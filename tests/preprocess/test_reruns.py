"""A second run resumes, repairs or extends an output, and never mixes two settings."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.preprocess_speed import plain_loop
from robostage.core import DatasetError, EpisodeData, SettingsError, write_dataset
from robostage.preprocess import IncompleteError, verify
from robostage.preprocess.encoding.vae import load_vae
from tests.preprocess.support import (
    IMAGE,
    LENGTHS,
    SPATIAL,
    annotation,
    assert_same_dataset,
    convert,
    dataset_files,
    libero_states,
    listed,
    make_episodes,
    pictures,
    stamps,
    write_shards,
)


def finished_ids(out):
    return [path.stem for path in out.glob("annotation/*/[!.]*.json")]


def test_sigkill_at_every_write_then_a_rerun_equals_an_uninterrupted_run(tmp_path):
    episodes = [
        EpisodeData("lift", {"state": libero_states(n, 2)}, {"front": pictures(n, 2, (32, 32))}) for n in (0, 1)
    ]
    write_dataset(tmp_path / "demos", episodes)
    script = [sys.executable, Path(__file__).with_name("killed_runs.py"), tmp_path / "demos", tmp_path / "runs"]
    subprocess.run(script, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""})
    *killed, whole = sorted((tmp_path / "runs").iterdir(), key=lambda path: int(path.name))
    assert len(killed) == 2 + 2 * 7 + 3  # the manifest twice, two episodes of seven files, the meta files
    for out in killed:
        finished = finished_ids(out)
        before = {path: stamp for path, stamp in stamps(out, "[012].*").items() if path.parent.name in finished}
        summary = convert(tmp_path / "demos", out, videos=True)
        assert (summary.kept, summary.frames) == (len(finished), 2 * (2 - len(finished)))
        assert before.items() <= stamps(out, "[012].*").items()
        assert_same_dataset(out, whole)


@pytest.mark.parametrize("room", [0, 4, 11, 17])
def test_a_full_disk_then_a_rerun_equals_an_uninterrupted_run(tmp_path, rlds_root, reference, monkeypatch, room):
    files, write_bytes = iter(range(room)), Path.write_bytes

    def fill(path, content):
        if next(files, None) is None:
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    out = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(IncompleteError, match=r"\.pt: No space left on device"):
        patch.setattr(Path, "write_bytes", fill)
        convert(rlds_root, out, vae_batch_size=8)
    assert len(finished_ids(out)) == room // 3 and not list(out.rglob(".partial*"))
    remaining = sum(LENGTHS) - sum(LENGTHS[int(episode_id[-4:])] for episode_id in finished_ids(out))
    assert convert(rlds_root, out).frames == 2 * remaining
    assert_same_dataset(out, reference)


def test_a_finished_output_is_left_alone_even_if_its_source_has_moved(tmp_path, rlds_root, output, reference):
    before = stamps(output / "latent_videos") | stamps(output / "annotation", "*.json")
    summary = convert(shutil.copytree(rlds_root, tmp_path / "moved"), output, vae_batch_size=5)
    assert (summary.written, summary.kept, summary.frames) == (0, 6, 0)
    assert stamps(output / "latent_videos") | stamps(output / "annotation", "*.json") == before
    assert_same_dataset(output, reference)


def test_only_damaged_views_are_encoded_again(rlds_root, output, reference):
    folder = output / "latent_videos" / "train"
    os.truncate(folder / "libero_spatial_0000" / "2.pt", 5000)
    (folder / "libero_spatial_0001" / "1.pt").unlink()
    with (folder / "libero_spatial_0002" / "0.pt").open("r+b") as file:
        file.seek(20000)
        file.write(bytes(512))
    assert convert(rlds_root, output).frames == LENGTHS[0] + LENGTHS[2]
    assert_same_dataset(output, reference)


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"val_ratio": 0.5}, "val_ratio: was 0.1, now 0.5"),
        ({"fit": "pad"}, "fit: was 'crop', now 'pad'"),
        ({"down_sample": 3}, "down_sample: was 1, now 3"),
        ({"frame_stride": 2}, "frame_stride: was 1, now 2"),
        ({"preset": "droid"}, "preset: was None, now 'droid'"),
        ({"cameras": ("wrist_image", "image")}, "cameras: was ['image', 'wrist_image'], now ['wrist_image', 'image']"),
        ({"cameras": ("image",), "name": "other"}, "cameras: was ['image', 'wrist_image'], now ['image']"),
        ({"state_column": ("joint_state",)}, "state_column: was ['state'], now ['joint_state']"),
    ],
)
def test_other_settings_are_refused_by_name(rlds_root, output, flags, difference):
    before = stamps(output, "*.json") | stamps(output)
    with pytest.raises(SettingsError) as refusal:
        convert(rlds_root, output, **flags)
    assert str(refusal.value).count(difference) == 1
    assert stamps(output, "*.json") | stamps(output) == before


def test_real_latents_are_not_added_to_stand_in_ones(rlds_root, output, svd_folder):
    with pytest.raises(SettingsError, match="svd_path: was 'stand-in"):
        convert(rlds_root, output, svd_path=str(svd_folder))


def test_settings_bind_only_once_an_episode_is_finished(tmp_path, episodes, rlds_root, reference):
    write_shards(
        tmp_path / SPATIAL, [each | {IMAGE: [b"\xff\xd8"] * len(each[IMAGE])} for each in episodes[:2]] + episodes[2:]
    )
    with pytest.raises(IncompleteError):
        convert(tmp_path / SPATIAL, tmp_path / "out", episodes=(0, 1), seed=5)
    convert(rlds_root, tmp_path / "out")
    assert_same_dataset(tmp_path / "out", reference)


def test_other_data_under_the_same_name_overwrites_nothing(tmp_path, episodes, output, reference):
    write_shards(tmp_path / SPATIAL, make_episodes(seed=50))
    with pytest.raises(DatasetError, match="libero_spatial_0000.json was made from other data"):
        convert(tmp_path / SPATIAL, output)
    write_shards(tmp_path / SPATIAL, [*episodes[:3], episodes[3] | {IMAGE: episodes[3][IMAGE][::-1]}, *episodes[4:]])
    with pytest.raises(IncompleteError, match="libero_spatial_0003.json was made from other data"):
        convert(tmp_path / SPATIAL, output)
    assert_same_dataset(output, reference)


def test_a_grown_suite_cannot_move_an_episode_between_splits(tmp_path, episodes, output):
    write_shards(tmp_path / SPATIAL, episodes + make_episodes([1, 1]))
    with pytest.raises(SettingsError, match="libero_spatial_0005: was val, now train"):
        convert(tmp_path / SPATIAL, output)


def test_adding_a_suite_equals_converting_both_at_once(tmp_path, rlds_root, output):
    root = shutil.copytree(rlds_root, tmp_path / "rlds")
    write_shards(root / "libero_goal_no_noops", make_episodes([6, 5], seed=20))
    summary = convert(root, output, suites=("libero_goal_no_noops",))
    assert (summary.frames, summary.episodes) == (22, {"train": 6, "val": 2})
    convert(root, tmp_path / "both")
    assert_same_dataset(output, tmp_path / "both")


def test_videos_are_added_without_encoding_and_then_kept(rlds_root, output):
    assert convert(rlds_root, output, videos=True, episodes=(2,)).frames == 0
    video = output / "videos/train/libero_spatial_0002/2.mp4"
    whole = video.read_bytes()
    video.write_bytes(whole[: len(whole) // 2])
    assert not verify(output).ok
    assert convert(rlds_root, output).written == 1 and video.read_bytes() == whole
    assert len(annotation(output, "libero_spatial_0002")["videos"]) == 3 and verify(output).ok


def test_a_newer_manifest_is_refused(rlds_root, output):
    manifest = output / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 4}))
    with pytest.raises(DatasetError, match="has format version 4.*Upgrade"):
        convert(rlds_root, output)


@pytest.fixture
def old_output(tmp_path, rlds_root):
    """What the older script leaves: no manifest, meta files or joints, and unseeded noise."""
    plain_loop(rlds_root / SPATIAL, tmp_path / "old", load_vae("stand-in").model)
    return tmp_path / "old"


def test_an_old_output_is_completed_with_only_its_gaps_encoded(rlds_root, old_output, reference):
    assert not verify(old_output).ok
    folder = old_output / "latent_videos" / "train"
    os.truncate(folder / "libero_spatial_0000" / "0.pt", 3000)
    (folder / "libero_spatial_0001" / "2.pt").unlink()
    (old_output / "annotation/train/libero_spatial_0001.json").unlink()
    os.truncate(old_output / "annotation/train/libero_spatial_0002.json", 50)
    whole = {path: stamp for path, stamp in stamps(old_output).items() if path.stat().st_size > 3000}

    assert convert(rlds_root, old_output, episodes=(0,)).frames == LENGTHS[0]
    assert listed(old_output) == {"train": [0], "val": []}
    assert convert(rlds_root, old_output).frames == LENGTHS[1]
    assert whole.items() <= stamps(old_output).items() and verify(old_output).ok
    for name, path in dataset_files(reference).items():
        assert path.suffix == ".pt" or dataset_files(old_output)[name].read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"fit": "pad"}, "0.pt is not what this VAE makes of camera 'image'"),
        ({"cameras": ("wrist_image", "image")}, "0.pt is not what this VAE makes of camera 'wrist_image'"),
        ({"cameras": ("image",)}, "2.pt has pictures"),
        ({"preset": "droid"}, "it kept every frame"),
        ({"val_ratio": 0}, "libero_spatial_0005: was val, now train"),
    ],
)
def test_an_old_output_is_not_completed_with_other_settings(rlds_root, old_output, flags, message):
    with pytest.raises(SettingsError, match=message):
        convert(rlds_root, old_output, **flags)
    assert not (old_output / "manifest.json").exists()
