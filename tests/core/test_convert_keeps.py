"""A conversion keeps what it was given, in a form that lerobot can edit and train on."""

import errno
import json
import shutil
import subprocess
import sys

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from robostage.core import DatasetError, SettingsError, open_dataset
from robostage.core.conversion import shards
from robostage.core.conversion.run import convert_dataset
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.files import atomic_file
from robostage.core.main import main
from robostage.core.robot.recording import find_gaps
from robostage.core.video import write_video
from robostage.core.writers import write_dataset
from tests.core.odd_datasets import CAMERA, FPS, TASKS, pictures, rows_of, shown, write_lerobot, write_robomimic
from tests.core.test_convert import contents
from tests.train.synthetic import ARM_NAMES, episodes_of, gripper_paths, joint_paths, name_columns

ARM = np.dstack([joint_paths(), gripper_paths()])


@pytest.fixture(autouse=True)
def small_shards_and_own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "SHARD_STEPS", 50)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def in_lerobot(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset(f"local/{folder.name}", root=folder, video_backend="pyav")


def random_rows(rng, episode):
    """Up to two gaps, a task that may change, a sensor that may drop out, and perhaps a clock that jitters."""
    count = rng.integers(12, 25)
    intervals = np.ones(count, int)
    intervals[rng.integers(1, count, rng.integers(3))] = rng.integers(2, 6)
    ticks = intervals.cumsum() - 1
    force = np.where(rng.random(count) < rng.choice([0, 0.2]), np.nan, rng.normal(size=count)).astype(np.float32)
    times = (ticks + rng.choice([0, 0.04]) * rng.random(count)) / FPS
    tasks = np.sort(rng.choice(rng.permutation(3)[: rng.integers(1, 4)], count))
    changes = {"timestamp": times.astype(np.float32), "task_index": tasks, "force": force}
    return rows_of(episode, range(count), **changes), ticks


@pytest.mark.parametrize("seed", range(12))
def test_any_dataset_reads_back_the_same(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, ticks = zip(*(random_rows(rng, episode) for episode in range(rng.integers(1, 5))), strict=True)
    version, stored = rng.choice(["v2.1", "v3.0"]), rng.choice(["video", "images"])
    source = write_lerobot(tmp_path / "in", version, rows=rows, frames=list(map(len, ticks)), pngs=True)
    out = convert_dataset(source, tmp_path / "out", ConvertSettings(pictures=stored))
    ours, theirs = open_dataset(out), iter(in_lerobot(out))
    for number, (given, own_ticks, episode) in enumerate(zip(rows, ticks, ours, strict=True)):
        items = [next(theirs) for _ in own_ticks]
        assert [item["task"] for item in items] == [TASKS[task] for task in given["task_index"]]
        for name in ("observation.state", "action", "force"):
            np.testing.assert_array_equal(episode.column(name), given[name])
            np.testing.assert_allclose([item[name].numpy() for item in items], given[name], rtol=1e-6)
        np.testing.assert_allclose([item["timestamp"] for item in items], own_ticks / FPS, atol=1e-6)
        exact = "source.timestamp" if "source.timestamp" in ours.columns else "timestamp"
        np.testing.assert_allclose(episode.column(exact), given["timestamp"], atol=1e-6)
        assert find_gaps(episode) == tuple(np.flatnonzero(np.diff(own_ticks) > 1) + 1)
        in_theirs = [255 * item[CAMERA].permute(1, 2, 0).numpy() for item in items]
        for frames in (episode.frames(CAMERA), in_theirs):
            np.testing.assert_allclose(np.mean(frames, (1, 2)), pictures(number, len(items)).mean((1, 2)), atol=3.9)
    statistics = json.loads((out / "meta/stats.json").read_text())
    table = [row for file in sorted(out.glob("meta/episodes/*/*")) for row in pq.read_table(file).to_pylist()]
    for name in ("observation.state", "action", "force"):
        for kind, reference in {"min": np.nanmin, "max": np.nanmax, "mean": np.nanmean, "std": np.nanstd}.items():
            each = [np.array(given[name], np.float64) for given in rows]
            np.testing.assert_allclose(statistics[name][kind], reference(np.concatenate(each), 0), atol=1e-6)
            for row, values in zip(table, each, strict=True):
                np.testing.assert_allclose(row[f"stats/{name}/{kind}"], reference(values, 0), atol=1e-6)


_TRAIN_A_STEP = """
import sys
from lerobot.scripts import lerobot_train
for root in sys.argv[1:]:
    small = "--policy.dim_model=16 --policy.n_heads=2 --policy.dim_feedforward=16 --policy.n_encoder_layers=1"
    run = "--steps=1 --batch_size=2 --num_workers=0 --log_freq=1 --save_checkpoint=false --policy.push_to_hub=false"
    policy = "--policy.type=act --policy.device=cpu --policy.pretrained_backbone_weights=null --policy.use_vae=false"
    data = ["--dataset.repo_id=local/own", f"--dataset.root={root}", "--dataset.video_backend=pyav"]
    sys.argv = ["lerobot-train", *f"{small} {run} {policy}".split(), *data, f"--output_dir={root}-run"]
    lerobot_train.main()
"""


def test_lerobot_deletes_splits_merges_and_trains(tmp_path, monkeypatch):
    from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets, split_dataset

    source = write_lerobot(tmp_path / "in", "v2.1")
    whole = in_lerobot(convert_dataset(source, tmp_path / "out"))
    fewer = delete_episodes(whole, [1], output_dir=tmp_path / "fewer")
    parts = split_dataset(whole, {"train": [0, 1], "val": [2]}, output_dir=tmp_path / "split")
    merged = merge_datasets([whole, fewer], "local/merged", output_dir=tmp_path / "merged")
    results = [(fewer, [0, 2]), (parts["train"], [0, 1]), (parts["val"], [2]), (merged, [0, 1, 2, 0, 2])]
    for dataset, episodes in results:
        states = np.concatenate([rows_of(episode)["observation.state"] for episode in episodes])
        statistics = json.loads((dataset.root / "meta/stats.json").read_text())
        np.testing.assert_allclose(statistics["observation.state"]["mean"], states.mean(0), atol=1e-5)
        np.testing.assert_allclose(statistics["observation.state"]["std"], states.std(0), atol=1e-5)
        assert [shown(episode.frames(CAMERA))[0] for episode in open_dataset(dataset.root)] == [{n} for n in episodes]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    roots = [str(dataset.root) for dataset, _ in results]
    done = subprocess.run([sys.executable, "-c", _TRAIN_A_STEP, *roots], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    assert (done.stdout + done.stderr).count("End of training") == len(roots)


def test_gr00ts_parts_and_annotations_keep_their_meaning(tmp_path):
    note = "annotation.human.validity"
    rows = [rows_of(episode, **{note: np.full(24, 2)}) for episode in (0, 1)]
    source = write_lerobot(tmp_path / "in", "v2.1", rows=rows)
    parts = {"state": {"arm": {"start": 0, "end": 8}}, "annotation": {"human.validity": {}}}
    cameras = {"video": {"main": {"original_key": CAMERA}, "gone": {"original_key": "observation.images.gone"}}}
    (source / "meta/modality.json").write_text(json.dumps(parts | cameras))
    (source / "robot.toml").write_text("version = 1\n")
    out = convert_dataset(source, tmp_path / "out", ConvertSettings(episodes=(1,)))
    assert json.loads((out / "meta/modality.json").read_text()) == parts | {"video": {"main": {"original_key": CAMERA}}}
    tasks = pq.read_table(out / "meta/tasks.parquet")["task"].to_pylist()
    assert tasks[open_dataset(out)[0].column(note)[0]] == TASKS[2] and open_dataset(out)[0].task == TASKS[1]
    assert (out / "robot.toml").is_file()


def test_an_action_that_is_not_a_number_is_refused(tmp_path):
    rows = [rows_of(0), rows_of(1)]
    rows[1]["action"][5][2] = np.nan
    source = write_lerobot(tmp_path / "in", "v2.1", rows=rows)
    with pytest.raises(DatasetError, match="episode 1 .*'action' is NaN or infinite at step 5"):
        convert_dataset(source, tmp_path / "out")
    assert len(open_dataset(convert_dataset(source, tmp_path / "out", ConvertSettings(episodes=(0,))))) == 1


def test_a_rate_is_read_from_videos_or_asked_for(tmp_path):
    for episode in (0, 1):
        write_video(tmp_path / f"videos/{episode}.mp4", pictures(episode), 5)
    assert open_dataset(convert_dataset(tmp_path / "videos", tmp_path / "slow")).fps == 5
    write_video(tmp_path / "videos/2.mp4", pictures(2), 30)
    for source in (tmp_path / "videos", write_robomimic(tmp_path / "demos.hdf5")):
        with pytest.raises(SettingsError, match="--fps"):
            convert_dataset(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "pattern", ["videos/*/*/*0.mp4", "data/*/*1.parquet", "meta/episodes/*/*0.parquet", "meta/[st]*"]
)
def test_a_damaged_output_is_mended(tmp_path, pattern):
    source = write_lerobot(tmp_path / "in", "v2.1")
    whole = contents(out := convert_dataset(source, tmp_path / "out"))
    file = min(out.glob(pattern))
    file.write_bytes(file.read_bytes()[:-200])
    assert contents(convert_dataset(source, out)) == whole


def test_an_earlier_releases_output_gains_statistics_and_its_lost_tasks(tmp_path, capsys):
    rows = [rows_of(0), rows_of(1), rows_of(2, task_index=np.repeat([2, 0], 12))]
    source = write_lerobot(tmp_path / "in", "v2.1", rows=rows)
    whole = contents(out := convert_dataset(source, tmp_path / "out"))
    for file in out.glob("meta/episodes/*/*"):
        table = pq.read_table(file)
        new = [name for name in table.column_names if name.startswith("stats/") or name == shards.STEPS_CHECKSUM]
        pq.write_table(table.drop_columns(new), file)
    data = pq.read_table(last := max(out.glob("data/*/*")))
    pq.write_table(data.drop_columns("task_index").append_column("task_index", pa.array([2] * 24)), last)
    first = min(out.glob("data/*/*")).stat().st_ino
    mended = contents(convert_dataset(source, out))
    assert "converted again" in capsys.readouterr().err and min(out.glob("data/*/*")).stat().st_ino == first
    for name, content in whole.items():
        if "episodes" in name.parts:
            assert pq.read_table(pa.py_buffer(content)).to_pylist() == pq.read_table(out / name).to_pylist()
        else:
            assert mended[name] == content


def test_a_full_disk_under_a_video_is_an_ordinary_error(tmp_path):
    with pytest.raises(OSError, match="clip.mp4") as caught, atomic_file(tmp_path / "clip.mp4"):
        raise av.error.OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.errno == errno.ENOSPC


def arm_dataset(path, actions, names=ARM_NAMES, fps=20, **more):
    write_dataset(path, episodes_of(actions, **more), fps=fps)
    return name_columns(path, names)


def test_datasets_of_one_robot_are_merged_by_name(tmp_path):
    order, later = [3, 0, 5, 1, 4, 2], np.dstack([joint_paths(seed=1), gripper_paths()])
    first = arm_dataset(tmp_path / "a", ARM)
    second = arm_dataset(tmp_path / "b", later[..., order], [ARM_NAMES[place] for place in order])
    result = CliRunner().invoke(main, ["convert", str(first), str(second), str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    merged = open_dataset(tmp_path / "out")
    np.testing.assert_array_equal([one.column("action") for one in merged], np.float32([*ARM, *later]))
    assert merged.names["action"] == tuple(ARM_NAMES) and in_lerobot(tmp_path / "out").num_episodes == 6
    assert "already complete" in CliRunner().invoke(main, ["convert", str(first), str(second), str(merged.path)]).output


def test_a_merge_keeps_the_timestamps_that_earlier_conversions_kept(tmp_path):
    times = (3 + np.arange(24) / FPS).astype(np.float32)
    sources = [write_lerobot(tmp_path / name, "v2.1", rows=[rows_of(0, timestamp=times)]) for name in "ab"]
    converted = [convert_dataset(source, tmp_path / f"{source.name}-converted") for source in sources]
    for name, given in (("direct", sources), ("again", converted)):
        merged = open_dataset(convert_dataset(given, tmp_path / name))
        np.testing.assert_array_equal([episode.column("source.timestamp") for episode in merged], [times, times])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"actions": np.dstack([np.radians(ARM[..., :5]), ARM[..., 5:]])}, "does not write its numbers as"),
        ({"actions": ARM, "fps": 30}, "30 steps a second"),
        ({"actions": ARM, "cameras": {"side": 9}}, "The cameras of"),
        ({"actions": ARM[..., 1:], "names": ARM_NAMES[1:]}, "has the shape"),
    ],
)
def test_other_robots_are_not_merged(tmp_path, other, cause):
    with pytest.raises(SettingsError, match=cause):
        convert_dataset([arm_dataset(tmp_path / "a", ARM), arm_dataset(tmp_path / "b", **other)], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_videos_follows_links_and_passes_over_outputs(tmp_path):
    folder = tmp_path / "videos"
    write_video(folder / "own.mp4", pictures(0), FPS)
    write_video(tmp_path / "elsewhere/linked.mp4", pictures(1), FPS)
    (folder / "more").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    convert_dataset(folder, folder / "converted")
    shutil.copytree(folder / "converted", folder / "outputs/again")
    assert [episode.metadata["file"] for episode in open_dataset(folder)] == ["more/linked.mp4", "own.mp4"]


def test_videos_of_several_sizes_pass_the_check_and_convert_a_size_at_a_time(tmp_path):
    for episode, size in enumerate([(32, 32), (48, 64)]):
        write_video(tmp_path / f"videos/{episode}.mp4", pictures(episode, size=size), FPS)
    assert CliRunner().invoke(main, ["info", str(tmp_path / "videos"), "--check"]).exit_code == 0
    with pytest.raises(DatasetError, match="64x48: episode 1"):
        convert_dataset(tmp_path / "videos", tmp_path / "out")
    out = convert_dataset(tmp_path / "videos", tmp_path / "out", ConvertSettings(episodes=(1,)))
    assert list(open_dataset(out).cameras.values()) == [(48, 64)]
