import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import DatasetError, SettingsError, open_dataset
from robostage.core.commands.convert import command
from robostage.core.conversion import shards
from robostage.core.conversion.run import convert_dataset
from robostage.core.conversion.settings import ConvertSettings
from tests.core.odd_datasets import CAMERA, TASKS, shown, state_of, write_lerobot, write_rlds, write_robomimic
from tests.core.test_odd_layouts import write_zarr

SOURCES = {
    "rlds": (write_rlds, {"image": CAMERA, "state": "observation.state", "action": "action", "is_first": "is_first"}),
    "hdf5": (
        lambda folder: write_robomimic(folder.with_suffix(".hdf5"), train=[0, 1], valid=[2]),
        {
            "agentview_image": "observation.images.agentview_image",
            "actions": "action",
            "points": "points",
            "dones": "dones",
        },
    ),
    "zarr": (
        lambda folder: write_zarr(folder, "jpeg2k"),
        {"camera0_rgb": "observation.images.camera0_rgb", "state": "observation.state", "action": "action"},
    ),
    "v2.1": (
        lambda folder: write_lerobot(folder, "v2.1"),
        {name: name for name in (CAMERA, "observation.state", "action", "timestamp", "episode_index")},
    ),
}


@pytest.fixture(autouse=True)
def two_episodes_a_shard(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_STEPS", 50)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(
    ("layout", "flags"), [*((layout, []) for layout in SOURCES), ("hdf5", ["--pictures", "images"])]
)
def test_lerobot_loads_the_output(tmp_path, monkeypatch, layout, flags):
    import datasets
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write, names = SOURCES[layout]
    source = open_dataset(write(tmp_path / "source"))
    flags = [*flags, "--instruction", "push", *([] if source.fps else ["--fps", "10"])]
    result = CliRunner().invoke(command, [str(source.path), str(tmp_path / "out"), *flags])
    assert result.exit_code == 0, result.output
    theirs, ours = (
        LeRobotDataset("local/out", root=tmp_path / "out", video_backend="pyav"),
        open_dataset(tmp_path / "out"),
    )
    assert (theirs.num_episodes, len(theirs)) == (len(source), 24 * len(source))
    (camera, new_camera), *columns = names.items()
    for episode, copy in zip(source, ours, strict=True):
        items = [theirs[24 * episode.index + step] for step in range(24)]
        assert {item["task"] for item in items} == {copy.task} == {episode.task or "push"}
        for old, new in columns:
            # lerobot gives every float as float32.
            np.testing.assert_allclose([item[new].numpy() for item in items], episode.column(old), rtol=1e-7)
            np.testing.assert_array_equal(copy.column(new), episode.column(old))
        frames = np.array([item[new_camera].permute(1, 2, 0).numpy() * 255 for item in items])
        assert shown(frames)[0] == {episode.index}
        assert np.abs(frames - episode.frames(camera))[..., 0].mean((1, 2)).max() < 3.5  # neighbours differ by 4
        assert np.all(np.diff(frames[..., 0].mean((1, 2))) > 0)
        np.testing.assert_allclose(copy.frames(new_camera), frames, atol=0.01)
    actions = np.concatenate([copy.column("action") for copy in ours]).astype(np.float64)
    expected = {"mean": actions.mean(0), "std": actions.std(0), "q99": np.quantile(actions, 0.99, axis=0)}
    for name, values in expected.items():
        np.testing.assert_allclose(theirs.meta.stats["action"][name], values, atol=1e-9)
    assert not ours.notes


def test_stored_pictures_are_copied_as_they_are(tmp_path):
    source = open_dataset(write_rlds(tmp_path / "source"))
    copy = open_dataset(convert_dataset(source.path, tmp_path / "out", ConvertSettings(fps=10)))
    assert list(copy[2].encoded_frames(CAMERA)) == list(source[2].encoded_frames("image"))


def test_a_stopped_conversion_goes_on_to_the_same_bytes(tmp_path, monkeypatch):
    source = write_lerobot(tmp_path / "source", "v2.1")
    whole, write_video, written = convert_dataset(source, tmp_path / "whole"), shards.write_video, []

    def stop_in_the_second_shard(path, *arguments, **options):
        written.append(path.name)
        if len(written) == 2:
            raise KeyboardInterrupt
        write_video(path, *arguments, **options)

    monkeypatch.setattr(shards, "write_video", stop_in_the_second_shard)
    with pytest.raises(KeyboardInterrupt):
        convert_dataset(source, tmp_path / "out")
    with pytest.raises(DatasetError, match="unfinished"):
        open_dataset(tmp_path / "out")
    moved = source.rename(tmp_path / "moved")
    for _ in range(2):
        assert contents(convert_dataset(moved, tmp_path / "out")) == contents(whole)
    assert written == ["file-000.mp4", "file-001.mp4", "file-001.mp4"]


def test_an_output_never_mixes_sources_or_settings(tmp_path):
    source, out = write_lerobot(tmp_path / "source", "v2.1"), tmp_path / "out"
    before = contents(convert_dataset(source, out))
    with pytest.raises(SettingsError, match="crf: was 18, now 30"):
        convert_dataset(source, out, ConvertSettings(crf=30))
    with pytest.raises(SettingsError, match="overlaps"):
        convert_dataset(source, source / "out")
    first, second, _ = sorted(source.rglob("*.mp4"))
    shutil.copy(first, second)
    with pytest.raises(SettingsError, match="holds episode 1 from other data"):
        convert_dataset(source, out)
    assert contents(out) == before


def test_a_bad_episode_is_found_first_and_can_be_left_out(tmp_path):
    source = write_lerobot(tmp_path / "source", "v2.1", frames=[24, 23, 24])
    with pytest.raises(DatasetError, match="episode_000001.mp4 has 23 frames"):
        convert_dataset(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    copy = open_dataset(convert_dataset(source, tmp_path / "out", ConvertSettings(episodes=(0, 2))))
    assert [(each.index, each.metadata["source_episode"], each.task) for each in copy] == [
        (0, 0, TASKS[0]),
        (1, 2, TASKS[2]),
    ]
    np.testing.assert_allclose(copy[1].column("observation.state"), state_of(2))
    assert json.loads((copy.path / "meta/info.json").read_text())["total_frames"] == 48
