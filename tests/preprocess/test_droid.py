"""The conventions of Ctrl-World's released checkpoint, and what its rollout scripts read."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robostage.core import open_dataset
from robostage.core.sample import sample_path
from robostage.preprocess import IncompleteError, verify
from robostage.preprocess.reading import mapping
from robostage.preprocess.reading.panda import moves_like_a_panda, with_flange_poses
from tests.preprocess.support import (
    JOINTS,
    SPATIAL,
    STATE,
    annotation,
    assert_same_dataset,
    convert,
    make_episode,
    stamps,
    write_shards,
)

# Where LIBERO's scenes put the robot's base: the kitchen and plain tables, the floor, the living room and the study.
BASES = [(-0.66, 0, 0.912), (-0.6, 0, 0), (-0.51, 0, 0.42), (-0.75, 0, 0.912)]
OWN_BASE, GRIP_BEYOND_FLANGE = (-0.56, 0, 0.912), 0.0965
OBJECT = "libero_object_no_noops"


@pytest.fixture(scope="module")
def recorded():
    """The state and the joints along one of the sample's episodes, as MuJoCo computed them."""
    episode = open_dataset(sample_path("demos"))[1]
    return [episode.column(name)[::12][:9] for name in ("observation.state", "observation.joint_state")]


def episodes_at(bases, recorded):
    state, joints = recorded
    shifts = [np.pad(np.subtract(base, OWN_BASE), (0, 5)) for base in bases]
    return [make_episode(0, len(state)) | {STATE: state + shift, JOINTS: joints} for shift in shifts]


def test_droids_own_poses_come_from_its_joints(real_data):
    example = json.loads((real_data / "ctrl_world_example/annotation.json").read_text())
    states, joints = np.array(example["states"]), np.array(example["joints"])[:, :7]
    np.testing.assert_allclose(with_flange_poses(states * ([0] * 6 + [1]), joints), states, atol=5e-5)
    assert moves_like_a_panda(states, joints)
    assert not moves_like_a_panda(states, joints * [1, 1, 1, -1, 1, 1, 1])  # as on an arm with another elbow


def test_every_scene_gives_the_flange_in_the_base_frame(tmp_path, recorded, capsys):
    write_shards(tmp_path / SPATIAL, episodes_at(BASES, recorded))
    summary = convert(tmp_path / SPATIAL, tmp_path / "out", preset="droid")
    assert "Panda's flange" in capsys.readouterr().err and "source's frame" not in str(summary)

    raw = recorded[0][::4].astype(float)
    hand = Rotation.from_rotvec(raw[:, 3:6])
    position = raw[:, :3] - OWN_BASE - hand.apply([0, 0, GRIP_BEYOND_FLANGE])
    flange = hand * Rotation.from_euler("z", 45, degrees=True)
    for number in range(len(BASES)):
        saved = annotation(tmp_path / "out", f"libero_spatial_{number:04d}")
        states = np.array(saved["states"])
        np.testing.assert_allclose(states[:, :3], position, atol=5e-5)
        # robosuite's model rounds the 45 degrees to 45.03.
        assert (Rotation.from_euler("xyz", states[:, 3:6]) * flange.inv()).magnitude().max() < 1e-3
        assert saved["observation.state.cartesian_position"][::3] == states[:, :6].tolist()


def test_another_arms_joints_never_pass_for_a_pandas(tmp_path, recorded):
    panda, other = episodes_at(BASES[:2], recorded)
    other[JOINTS] = -other[JOINTS]
    write_shards(tmp_path / "other" / SPATIAL, [other, other])
    assert "stay in the source's frame" in str(convert(tmp_path / "other", tmp_path / "a", preset="droid"))
    states = np.array(annotation(tmp_path / "a", "libero_spatial_0000")["states"])
    np.testing.assert_allclose(states[:, :3], other[STATE][::4, :3], atol=1e-6)

    write_shards(tmp_path / "mixed" / SPATIAL, [panda, other])
    with pytest.raises(IncompleteError, match="libero_spatial_0001: .*do not put a Panda's hand"):
        convert(tmp_path / "mixed", tmp_path / "b", preset="droid")


def test_an_output_of_the_first_preset_is_mended_whole_without_encoding(tmp_path, recorded, monkeypatch):
    write_shards(tmp_path / "rlds" / SPATIAL, episodes_at(BASES[:1] * 2, recorded))
    write_shards(tmp_path / "rlds" / OBJECT, episodes_at(BASES[1:2] * 2, recorded), stem="libero_object")
    old, fresh = tmp_path / "old/out", tmp_path / "fresh/out"
    convert(tmp_path / "rlds", fresh, preset="droid")
    with monkeypatch.context() as patch:
        patch.setattr(mapping, "_is_panda", lambda *_: False)
        convert(tmp_path / "rlds", old, preset="droid")
    manifest = json.loads((old / "manifest.json").read_text())
    for record in manifest["suites"].values():
        del record["recipe"]["flange"]
    (old / "manifest.json").write_text(json.dumps(manifest | {"version": 1}))
    assert "not DROID's" in str(verify(old))

    before = stamps(old)
    assert convert(tmp_path / "rlds", old, preset="droid", suites=(SPATIAL,), episodes=(0,)).frames == 0
    assert stamps(old) == before and "not DROID's" not in str(verify(old))
    assert_same_dataset(old, fresh)
    assert convert(tmp_path / "rlds", old, preset="droid").written == 0


def test_the_printed_settings_lead_the_replay_script_to_all_that_it_reads(tmp_path):
    episodes = [make_episode(seed, 6) for seed in range(2)]
    write_shards(tmp_path / SPATIAL, [{key: each[key] for key in each if key != JOINTS} for each in episodes])
    summary, args = convert(tmp_path / SPATIAL, tmp_path / "out", videos=True), SimpleNamespace()
    assert all(line in str(summary) for line in summary.rollout_config) and "are zeros" in str(summary)
    exec("\n".join(summary.rollout_config), {"self": args})

    assert args.data_stat_path == str(tmp_path / "out/meta_info/out/stat.json")
    ((episode_id, text, start),) = zip(args.val_id, args.instruction, args.start_idx, strict=True)
    with open(f"{args.val_dataset_dir}/annotation/val/{episode_id}.json") as file:
        saved = json.load(file)
    assert text == saved["texts"][0] and np.array(saved["joints"])[start].shape == (8,)
    assert len(saved["joints"]) == len(saved["states"]) == saved["video_length"]
    assert [(tmp_path / "out" / video["video_path"]).is_file() for video in saved["videos"]] == [True] * 3
