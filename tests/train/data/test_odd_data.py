"""What training finds in a dataset before step 0, and what it will and will not resume on."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import DatasetError, SettingsError, open_dataset, scan
from robostage.core.fingerprints import fingerprint
from robostage.train.checkpoint import saved_steps
from robostage.train.commands.inspect import command as inspect_command
from robostage.train.data import DataConfig, Demonstrations, converted
from tests.core.odd_datasets import CAMERA, TASKS, rows_of, shown, state_of, write_lerobot, write_rlds
from tests.train.training.support import folder_of, run, small_config


def inspect(root):
    words = [
        "--config-name",
        "pi05_tiny",
        "--repo-id",
        str(root),
        "--project-root",
        str(root.parent),
        "--num-batches=1",
    ]
    return CliRunner().invoke(inspect_command, words)


def config_for(root, **changes):
    return small_config(root, data={"gripper_columns": (), "action_space": "delta"}, **changes)


def swap(first, second):
    held = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(held)


def test_inspect_needs_no_flags_for_cameras_of_other_names(tmp_path):
    result = inspect(write_lerobot(tmp_path / "data", "v3.0", cameras=("images.wrist", "images.front")))
    assert result.exit_code == 0 and "cameras images.front, images.wrist" in result.stderr, result.output


def test_a_short_video_stops_inspect_and_training_before_step_0(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1", frames=[24, 24, 24, 23], rows=list(map(rows_of, range(4))))
    result = inspect(root)
    assert result.exit_code == 1 and "episode_000003.mp4 has 23 frames" in result.stderr
    with pytest.raises(DatasetError, match="episode_000003.mp4 has 23 frames"):
        run(config_for(root), tmp_path)
    assert not folder_of(tmp_path).exists()


def test_a_resume_refuses_swapped_videos_and_accepts_them_moved_and_restored(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1")
    run(config_for(root, num_train_steps=1), tmp_path)
    root = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copyfile)
    first, _, last = sorted(root.rglob("*.mp4"))
    swap(first, last)
    with pytest.raises(SettingsError, match="the pictures of episodes 0 2 are not"):
        run(config_for(root, num_train_steps=2), tmp_path)
    swap(first, last)
    assert run(config_for(root, num_train_steps=2), tmp_path).checkpoint.step == 2


def test_swapped_spans_of_one_video_change_the_fingerprint(tmp_path):
    def edit(_, entries):
        for key in (f"videos/{CAMERA}/from_timestamp", f"videos/{CAMERA}/to_timestamp"):
            entries[0][key], entries[1][key] = entries[1][key], entries[0][key]

    roots = write_lerobot(tmp_path / "a", "v3.0"), write_lerobot(tmp_path / "b", "v3.0", edit=edit)
    first, second = (Demonstrations.open(DataConfig(str(root))).fingerprint() for root in roots)
    assert [name for name in first if first[name] != second[name]] == ["pictures"]


def test_a_run_that_began_on_stale_prompts_resumes_with_the_right_ones(tmp_path, capsys):
    root = write_lerobot(tmp_path / "data", "v2.1", edit=lambda _, entries: entries[0].update(tasks=["stale"]))
    run(config_for(root, num_train_steps=1), tmp_path)
    # As release 0.1 recorded it.
    file = folder_of(tmp_path) / "1/checkpoint.json"
    saved = json.loads(file.read_text())
    saved["identity"]["dataset"]["prompts"] = fingerprint(["stale", *TASKS[1:]])
    del saved["identity"]["dataset"]["pictures"]
    file.write_text(json.dumps(saved | {"format_version": 1}))
    for steps in (2, 3):
        run(config_for(root, num_train_steps=steps), tmp_path)
    assert saved_steps(folder_of(tmp_path))[-1] == 3
    assert capsys.readouterr().err.count("now takes them from the task table") == 1
    assert "stale" not in json.loads((folder_of(tmp_path) / "3/checkpoint.json").read_text())["prompts"]


def test_rlds_is_converted_once_by_ranks_that_start_together(tmp_path, monkeypatch):
    parts = {"action/world_vector": slice(3), "action/rotation_delta": slice(3, 6), "action/gripper": 6}
    root, made = write_rlds(tmp_path / "toy", [TASKS[0], "", TASKS[2]], parts), []
    convert = converted.convert_source
    monkeypatch.setattr(converted, "convert_source", lambda *given: made.append(given[1]) or convert(*given))
    before = sorted(root.rglob("*"))
    with ThreadPoolExecutor(3) as ranks:
        demos, *_ = ranks.map(lambda _: Demonstrations.open(DataConfig(str(root)), tmp_path), range(3))
    assert sorted(root.rglob("*")) == before and "an empty prompt in episode 1" in demos.describe()
    np.testing.assert_array_equal(demos.episodes[2].actions, np.sin(state_of(2) * 50)[:, :7])
    assert shown(demos.handle(2).frames("image", [5])) == ({2}, [5])
    config = config_for(root.rename(tmp_path / "moved"), num_train_steps=1)
    run(config, tmp_path)
    assert (
        run(
            replace(config, num_train_steps=2, data=replace(config.data, exclude_episodes=(1,))), tmp_path
        ).checkpoint.step
        == 2
    )
    assert [folder.parent for folder in made] == [tmp_path / "converted"]


def test_a_large_datasets_scan_is_shared_out_and_cached_until_a_file_changes(tmp_path, monkeypatch):
    root = write_lerobot(tmp_path, "v2.1", rows=list(map(rows_of, range(5))))

    def scanned():
        return scan.scan_dataset(open_dataset(root), ["observation.state"], [CAMERA])

    plain = scanned()
    monkeypatch.setattr(scan, "_LARGE", 1)
    monkeypatch.setattr(scan, "_BATCH", 1)
    monkeypatch.setattr(scan, "usable_cores", lambda: 2)
    shared_out = scanned()
    with monkeypatch.context() as patch:
        patch.delattr(scan, "_scan")
        cached = scanned()
    for found in (shared_out, cached):
        assert replace(found, columns=[]) == replace(plain, columns=[])
        np.testing.assert_array_equal(found.columns[0], np.concatenate([state_of(episode) for episode in range(5)]))
    video = next(root.rglob("*3.mp4"))
    video.write_bytes(video.read_bytes()[:-9])
    assert list(scanned().faults) == [3]
