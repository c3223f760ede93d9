import json
import os
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from robostage.core import DatasetError
from robostage.core.main import main
from robostage.preprocess import verify
from tests.preprocess.ctrl_world_loader import Loader
from tests.preprocess.support import stamps

LABEL = "annotation/train/libero_spatial_0001.json"
VIEW = "latent_videos/train/libero_spatial_0001/2.pt"
SAMPLES, STAT = "meta_info/libero/train_sample.json", "meta_info/libero/stat.json"
POSE, GRIPPER, JOINTS = (f"observation.state.{name}_position" for name in ("cartesian", "gripper", "joint"))


def edit(change):
    return lambda path: path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_key(key, change):
    return edit(lambda saved: saved | {key: change(saved[key])})


def resave(change):
    return lambda path: torch.save(change(torch.load(path)), path)


def test_our_own_output_passes_untouched(output):
    before = stamps(output, "*")
    result = CliRunner().invoke(main, ["preprocess", "verify", str(output)])
    assert result.exit_code == 0 and "6 episodes, 45 frames, 19 train and 4 val samples" in result.stdout
    assert "stand-in VAE" in result.stdout and "validation fails below 20" in result.stdout
    assert stamps(output, "*") == before


@pytest.mark.parametrize(
    ("file", "spoil", "rule", "detail"),
    [
        (LABEL, os.unlink, "files", "is missing"),
        (LABEL, lambda path: os.truncate(path, 99), "files", "not valid JSON"),
        (LABEL, edit_key(JOINTS, lambda rows: rows[::3]), "reachable frames", "5 of 8 samples get a frozen future"),
        (LABEL, edit_key(JOINTS, lambda rows: rows * 2), "reachable frames", "past the end"),
        (LABEL, edit(lambda saved: {k: v for k, v in saved.items() if k != JOINTS}), "annotations", "has no"),
        (LABEL, edit_key(POSE, lambda rows: rows[1:] + rows[:1]), "alignment", "12 of 12 frames"),
        (LABEL, edit_key(POSE, lambda rows: [[np.nan] * 6, *rows[1:]]), "annotations", "NaN"),
        (LABEL, edit_key(POSE, lambda rows: [[0], *rows[1:]]), "annotations", "not rows of 6"),
        (LABEL, edit_key(GRIPPER, lambda rows: [[row] for row in rows]), "annotations", "not a flat list"),
        (LABEL, edit_key("texts", lambda texts: texts[0]), "annotations", "'texts'"),
        (LABEL, edit_key("latent_videos", lambda views: views[:2]), "annotations", "three views"),
        (LABEL, edit_key("joints", lambda rows: rows[:5]), "rollout inputs", "5 rows of joints"),
        (LABEL, edit_key("videos", lambda _: [{"video_path": "gone.mp4"}] * 3), "rollout inputs", "gone.mp4"),
        (VIEW, os.unlink, "latents", "2.pt is missing"),
        (VIEW, lambda path: os.truncate(path, 9000), "latents", "cut short"),
        (VIEW, resave(lambda latents: latents[:, :, :, :32]), "latents", "(12, 4, 24, 32)"),
        (VIEW, resave(lambda latents: latents[:9]), "latents", "[12, 12, 9]"),
        (VIEW, resave(lambda latents: latents / 0), "latents", "NaN or infinite"),
        (VIEW, resave(lambda latents: latents.numpy()), "latents", "plain tensor"),
        (SAMPLES, os.unlink, "files", "--meta-dir"),
        (SAMPLES, edit(lambda samples: []), "samples", "no train samples"),
        (SAMPLES, edit(lambda samples: [{"episode_id": 1}]), "files", "Sample 0"),
        (SAMPLES, edit(lambda samples: [samples[0] | {"frame_ids": [40]}, *samples]), "samples", "frame 40"),
        (STAT, os.unlink, "statistics", "is missing"),
        (STAT, edit_key("state_99", lambda high: high[:6]), "statistics", "7 values"),
        (STAT, edit(lambda saved: {k: [x + 9 for x in v] for k, v in saved.items()}), "statistics", "100%"),
    ],
)
def test_each_broken_rule_is_named(output, file, spoil, rule, detail):
    spoil(output / file)
    faults = [finding for finding in verify(output).findings if finding.fatal]
    assert [finding.rule for finding in faults] == [rule] and detail in faults[0].detail


def test_ctrl_worlds_default_down_sample_fails_on_one_row_a_frame(reference):
    result = CliRunner().invoke(main, ["preprocess", "verify", str(reference), "--down_sample", "3"])
    assert result.exit_code == 1 and "12 pose rows for 12 frames; down_sample = 3 needs 34" in result.stdout


def test_a_folder_that_is_no_dataset_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="has no annotation"):
        verify(tmp_path)


def test_ctrl_worlds_own_droid_episode_passes_in_its_own_layout(tmp_path, real_data):
    root, meta = tmp_path / "dataset_example" / "droid_subset", tmp_path / "dataset_meta_info" / "droid_subset"
    label = json.loads((real_data / "ctrl_world_example" / "annotation.json").read_text()) | {"videos": []}
    meta.mkdir(parents=True)
    shutil.copyfile(real_data / "ctrl_world_example" / "stat.json", meta / "stat.json")
    (root / "latent_videos/val/199").mkdir(parents=True)
    for view in label["latent_videos"]:
        torch.save(torch.randn(33, 4, 24, 40), root / view["latent_video_path"])
    for split in ("train", "val"):
        (root / "annotation" / split).mkdir(parents=True)
        (root / "annotation" / split / "199.json").write_text(json.dumps(label))
        (meta / f"{split}_sample.json").write_text(
            json.dumps([{"episode_id": 199, "frame_ids": [i]} for i in range(29)])
        )

    verdict = verify(root)
    assert verdict.ok and "down_sample = 3" in verdict.config
    item = Loader(verdict.config, "val").load({"episode_id": 199, "frame_ids": [20]}, 2)
    np.testing.assert_array_equal(item["state"], np.array(label["states"])[item["frames"]])
    assert not verify(root, down_sample=1).ok
