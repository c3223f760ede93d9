import json
import shutil

import numpy as np
import pytest

from robostage.core import DatasetError, open_dataset, write_dataset
from robostage.core.video import write_video

AGENT, WRIST = "observation.images.image", "observation.images.wrist_image"


@pytest.fixture(scope="module")
def written_by_lerobot(episodes, tmp_path_factory):
    """A v3.0 dataset with one camera as video and one as images, and lerobot's own view of it."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    root = tmp_path_factory.mktemp("v3") / "dataset"
    picture = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    features = {
        AGENT: {"dtype": "video", **picture},
        WRIST: {"dtype": "image", **picture},
        "observation.state": {"dtype": "float32", "shape": (8,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "points": {"dtype": "float32", "shape": (4, 2), "names": None},
    }
    dataset = LeRobotDataset.create("local/test", fps=30, features=features, root=root, video_backend="pyav")
    for episode in episodes:
        for step, state in enumerate(episode.columns["observation.state"]):
            frames = {name: values[step].repeat(2, 0).repeat(2, 1) for name, values in episode.frames.items()}
            reward = episode.columns["next.reward"][step : step + 1]
            columns = {"observation.state": state, "next.reward": reward, "points": state.reshape(4, 2)}
            dataset.add_frame({**frames, **columns, "task": episode.task})
        dataset.save_episode()
    dataset.finalize()
    return root, LeRobotDataset("local/test", root=root, video_backend="pyav")


def test_v3_reads_as_it_does_through_lerobot(written_by_lerobot):
    root, reference = written_by_lerobot
    source = open_dataset(root)
    assert (source.format, source.fps, len(source)) == ("lerobot v3.0", 30, 3)
    assert len(list(root.rglob("*.mp4"))) == 1  # so later episodes start in the middle of a video
    items = [reference[row] for row in range(len(reference))]
    for episode in source:
        own = [item for item in items if item["episode_index"] == episode.index]
        assert {item["task"] for item in own} == {episode.task}
        for name in source.columns:
            np.testing.assert_array_equal(episode.column(name), [item[name].numpy() for item in own])
        for camera in (AGENT, WRIST):
            expected = np.rint([item[camera].permute(1, 2, 0).numpy() * 255 for item in own])
            np.testing.assert_array_equal(episode.frames(camera), expected)
            np.testing.assert_array_equal(episode.frames(camera, [7, 2]), expected[[7, 2]])


def test_v3_refuses_a_shared_video_that_ends_early(written_by_lerobot, tmp_path):
    root = shutil.copytree(written_by_lerobot[0], tmp_path / "copy")
    write_video(next(root.rglob("*.mp4")), np.zeros((30, 64, 96, 3), np.uint8), 30)
    assert len(open_dataset(root)[0].frames(AGENT)) == 24
    with pytest.raises(DatasetError, match="has 6 frames .* has 13 steps"):
        open_dataset(root)[1].frames(AGENT)


@pytest.fixture
def dataset(episodes, tmp_path):
    write_dataset(tmp_path / "data", episodes)
    return tmp_path / "data"


def edit_info(dataset, **changes):
    path = dataset / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_v20_and_metadata_saved_on_windows_read(dataset, episodes):
    edit_info(dataset, codebase_version="v2.0")
    (dataset / "meta/episodes_stats.jsonl").unlink()
    for path in (dataset / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    source = open_dataset(dataset)
    assert (source.format, source[1].task) == ("lerobot v2.0", "pose le café")
    np.testing.assert_array_equal(source[2].column("action"), episodes[2].columns["action"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v4.0"}, "is LeRobot v4.0"),
        ({"features": None}, "malformed"),
        ({"data_path": "{unknown}.parquet"}, "malformed"),
    ],
)
def test_bad_metadata_is_refused(dataset, changes, message):
    edit_info(dataset, **changes)
    with pytest.raises(DatasetError, match=message):
        open_dataset(dataset)


def test_a_camera_type_in_capitals_is_still_a_camera(dataset):
    expected = open_dataset(dataset)[0].frames(AGENT)
    features = open_dataset(dataset).info["features"]
    edit_info(dataset, features=features | {AGENT: features[AGENT] | {"dtype": " Video"}})
    assert (open_dataset(dataset)[0].frames(AGENT) == expected).all()


@pytest.mark.parametrize("suffix", ["parquet", "mp4"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "Git LFS pointer", "swapped"])
def test_a_damaged_file_is_named_and_spares_the_others(dataset, suffix, damage):
    file = sorted(dataset.rglob(f"episode_000001.{suffix}"))[0]
    if damage == "missing":
        file.unlink()
    elif damage == "truncated":
        file.write_bytes(file.read_bytes()[:-40])
    elif damage == "swapped":
        shutil.copy(file.with_stem("episode_000000"), file)
    else:
        file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")

    def read(episode):
        return episode.column("action") if suffix == "parquet" else episode.frames(AGENT)

    source = open_dataset(dataset)
    with pytest.raises(DatasetError, match="has 24 .* 13" if damage == "swapped" else damage) as error:
        read(source[1])
    assert str(file) in str(error.value)
    assert len(read(source[2])) == 17


def test_a_real_interrupted_download(real_data):
    import av
    import pandas

    root = real_data / "lerobot_v21_partial"
    (episode,) = open_dataset(root, episodes=[2])
    assert episode.task == "Move the potato to the top of the cooking utensils."
    table = pandas.read_parquet(root / "data/chunk-000/episode_000002.parquet")
    np.testing.assert_array_equal(episode.column("state.joints"), np.stack(table["state.joints"]))
    with av.open(str(root / "videos/chunk-000/video.ego_view/episode_000002.mp4")) as video:
        expected = [frame.to_ndarray(format="rgb24") for n, frame in enumerate(video.decode()) if n in (0, 201, 397)]
    np.testing.assert_array_equal(episode.frames("video.ego_view", [0, 201, 397]), expected)
    with pytest.raises(DatasetError, match="lacks 14 of the files") as error:
        open_dataset(root).require_files()
    assert "data/chunk-000/episode_000003.parquet" in str(error.value)
    assert "video.base_view_2/episode_000002.mp4" in str(error.value)
