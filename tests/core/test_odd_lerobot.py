"""LeRobot datasets whose metadata is stale, or whose videos and rows differ, as people have met them."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from robostage.core import DatasetError, open_dataset
from robostage.core.commands.info import command as info_command
from robostage.core.roles import choose_cameras
from robostage.core.video import write_video
from tests.core.odd_datasets import CAMERA, TASKS, pictures, rows_of, shown, state_of, write_lerobot, write_table

both_versions = pytest.mark.parametrize("version", ["v2.1", "v3.0"])
ALL = list(range(24))
KEPT = [*range(2, 9), *range(14, 30), 31]


def info(*words):
    result = CliRunner().invoke(info_command, list(map(str, words)))
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return result


def each_entry(change):
    return lambda _, entries: [change(entry) for entry in entries]


def assert_whole(root, frames=ALL):
    source = open_dataset(root)
    assert [episode.task for episode in source] == list(TASKS)
    for episode in source:
        np.testing.assert_allclose(episode.column("observation.state"), state_of(episode.index))
        assert shown(episode.frames(CAMERA)) == ({episode.index}, frames)


@both_versions
@pytest.mark.parametrize("listed", ["absent", None, [], sorted(TASKS), ["stale"], "stale"])
def test_the_task_comes_from_the_rows_and_the_task_table(tmp_path, version, listed):
    edit = each_entry(lambda entry: entry.pop("tasks") if listed == "absent" else entry.update(tasks=listed))
    assert_whole(write_lerobot(tmp_path, version, pngs=True, edit=edit))


def test_an_episode_of_two_tasks_has_that_of_its_first_row(tmp_path, capsys):
    rows = [rows_of(episode, task_index=[2] * 12 + [0] * 12) for episode in range(3)]
    assert open_dataset(write_lerobot(tmp_path, "v3.0", rows=rows, pngs=True))[0].task == "wipe the tray"
    assert "task changes within episode 0" in capsys.readouterr().err


def test_a_task_that_is_nowhere_is_named(tmp_path):
    rows = [rows_of(0), rows_of(1, task_index=[7] * 24)]
    root = write_lerobot(tmp_path, "v2.1", rows=rows, pngs=True, edit=each_entry(lambda entry: entry.pop("tasks")))
    with pytest.raises(DatasetError, match="episode 1 in .*000001.parquet has the 'task_index' 7, .*tasks.jsonl"):
        _ = open_dataset(root)[1].task


DRIFTING = np.arange(24) * 0.07 + np.random.default_rng(0).uniform(0, 0.02, 24)
KEPT_CLOCK = {"timestamp": np.array(KEPT) / 20}
ALIGNMENTS = {
    "twice the rate": ({}, 48, 40, list(range(0, 48, 2))),
    "twice the rate, from 1/fps": ({"timestamp": np.arange(1, 25) / 20}, 48, 40, list(range(0, 48, 2))),
    "twice the rate, drifting": ({"timestamp": DRIFTING}, 48, 40, list(range(0, 48, 2))),
    "30 to 20": ({}, 36, 30, [step * 3 // 2 for step in ALL]),
    "half the rate": ({}, 12, 10, [step // 2 for step in ALL]),
    "a mislabelled rate": ({}, 24, 30, ALL),
    "one more frame": ({}, 25, 20, ALL),
    "several more frames": ({}, 31, 20, ALL),
    "a drifting clock": ({"timestamp": DRIFTING}, 24, 20, ALL),
    "a drifting clock and more frames": ({"timestamp": DRIFTING}, 27, 20, ALL),
    "a clock from 1/fps": ({"timestamp": np.arange(1, 25) / 20, "frame_index": None}, 25, 20, ALL),
    "a wall clock": ({"timestamp": 1.7e9 + np.arange(24) / 20}, 26, 20, ALL),
    "rows removed": (KEPT_CLOCK | {"frame_index": KEPT}, 34, 20, KEPT),
    "rows removed and renumbered": (KEPT_CLOCK, 34, 20, KEPT),
    "rows removed and retimed": ({"frame_index": KEPT}, 34, 20, KEPT),
    "the first row removed": (
        {"timestamp": np.arange(1, 25) / 20, "frame_index": range(1, 25)},
        25,
        20,
        [*ALL[1:], 24],
    ),
    "rows and their frames removed": (KEPT_CLOCK | {"frame_index": KEPT}, 24, 20, ALL),
}


@both_versions
@pytest.mark.parametrize("case", ALIGNMENTS)
def test_each_row_gets_its_own_frame(tmp_path, version, case):
    clocks, count, rate, expected = ALIGNMENTS[case]
    rows = [rows_of(episode, **clocks) for episode in range(3)]
    root = write_lerobot(tmp_path, version, rows=rows, frames=[count] * 3, video_fps=rate)
    assert_whole(root, expected)
    assert shown(open_dataset(root)[1].frames(CAMERA, [17]))[1] == [expected[17]]


@both_versions
@pytest.mark.parametrize(("counts", "rate"), [((24, 23, 24), 20), ((48, 40, 48), 40)])
def test_a_short_video_is_named_without_decoding(tmp_path, version, counts, rate):
    result = info(write_lerobot(tmp_path, version, frames=counts, video_fps=rate))
    assert result.exit_code == 1 and f".mp4 has {counts[1]} frames" in result.stderr and "episode 1 " in result.stderr


@pytest.mark.parametrize("rate", [20, 40])
@pytest.mark.parametrize("end", ["inclusive", "null", "too late"])
def test_any_way_of_ending_a_span(tmp_path, rate, end):
    def change(entry):
        key = f"videos/{CAMERA}/to_timestamp"
        entry[key] = {"inclusive": entry[key] - 1 / rate, "null": None, "too late": entry[key] + 9}[end]

    root = write_lerobot(tmp_path, "v3.0", frames=[24 * rate // 20] * 3, video_fps=rate, edit=each_entry(change))
    assert_whole(root, [step * rate // 20 for step in ALL])


@pytest.mark.parametrize(("key", "value"), [("file_index", None), ("from_timestamp", None), ("from_timestamp", 0.0)])
def test_a_video_entry_that_cannot_be_right_is_named(tmp_path, key, value):
    root = write_lerobot(tmp_path, "v3.0", edit=lambda _, entries: entries[2].update({f"videos/{CAMERA}/{key}": value}))
    result = info(root)
    assert result.exit_code == 1 and f"file-000.parquet, 'videos/{CAMERA}/{key}' of episode 2" in result.stderr
    assert shown(open_dataset(root)[1].frames(CAMERA)) == ({1}, ALL)


@pytest.mark.parametrize("listed", [0, 5, None])
def test_rows_are_found_in_whichever_file_holds_them(tmp_path, listed):
    root = write_lerobot(tmp_path, "v3.0", pngs=True, edit=lambda _, rows: rows[2].update({"data/file_index": listed}))
    table = pq.read_table(root / "data/chunk-000/file-000.parquet")
    write_table(root / "data/chunk-000/file-000.parquet", table[:48])
    write_table(root / "data/chunk-000/file-001.parquet", table[48:])
    assert_whole(root)
    assert info(root, "--check").exit_code == 0


def feature(name, **changes):
    return lambda info, _: info["features"][name].update(changes)


STALE = {
    "'length' is 30": lambda _, entries: entries[1].update(length=30),
    "'length' is None": lambda _, entries: entries[1].update(length=None),
    "'total_episodes' in info.json is 5": lambda info, _: info.update(total_episodes=5),
    "'fps' is None": lambda info, _: info.update(fps=None),
    "'codebase_version' is None": lambda info, _: info.pop("codebase_version"),
    "shape [480, 640, 3], but its frames are 32x32": feature(CAMERA, shape=[480, 640, 3]),
    "shape [7], but its rows hold 8": feature("observation.state", shape=[7]),
    "shape None": feature("observation.state", shape=None),
    "dtype 'vidoe', but is stored as video": feature(CAMERA, dtype="vidoe"),
    "dtype 'uint8', but is stored as video": feature(CAMERA, dtype="uint8"),
    "dtype 'image', but is stored as video": feature(CAMERA, dtype="image"),
    "dtype None": feature("observation.state", dtype=None),
}


@both_versions
@pytest.mark.parametrize("message", STALE)
def test_stale_metadata_is_read_from_the_data_and_fails_the_check(tmp_path, version, message):
    root = write_lerobot(tmp_path, version, edit=STALE[message])
    assert_whole(root)
    assert (open_dataset(root).cameras, open_dataset(root).fps) == ({CAMERA: (32, 32)}, 20)
    result = info(root, "--check")
    assert result.exit_code == 1 and message in result.stderr.partition("contradicts its data")[2]


@both_versions
def test_an_episode_list_that_lost_episodes_is_refused(tmp_path, version):
    with pytest.raises(DatasetError, match="lists 2 different episodes, but 'total_episodes' in info.json is 3"):
        open_dataset(write_lerobot(tmp_path, version, pngs=True, edit=lambda _, entries: entries.pop()))


def test_the_check_finds_one_episode_of_another_number_or_size(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", rows=[rows_of(0), rows_of(1, episode_index=[9] * 24), rows_of(2)])
    write_video(next(root.rglob("*1.mp4")), pictures(1, size=(48, 64)), 20)
    result = info(root, "--check")
    assert result.exit_code == 1 and "should hold episode 1, and its rows have the 'episode_index' 9" in result.stderr
    assert "episode_000001.mp4 of episode 1 is 64x48" in result.stderr


def test_a_camera_that_no_file_explains_does_not_vanish(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", edit=feature(CAMERA, dtype="mp4"))
    shutil.rmtree(root / "videos")
    with pytest.raises(DatasetError, match=f"info.json, '{CAMERA}' has the dtype 'mp4'"):
        open_dataset(root)


def test_an_empty_picture_is_found_without_decoding(tmp_path):
    file = next(write_lerobot(tmp_path, "v3.0", pngs=True).glob("data/*/*"))
    rows = pq.read_table(file).to_pylist()
    rows[30][CAMERA] = None
    write_table(file, pa.Table.from_pylist(rows))
    assert f"Row 30 of {file} has no picture" in info(tmp_path).stderr


def test_either_name_for_the_chunk_in_a_path(tmp_path):
    def edit(info, _):
        info.update({key: info[key].replace("episode_chunk", "chunk_index") for key in ("data_path", "video_path")})

    assert_whole(write_lerobot(tmp_path, "v2.1", edit=edit))


@pytest.mark.parametrize(
    "marks", [{"info": {"is_depth_map": True}}, {"video_info": {"video.is_depth_map": True}}, {"shape": [32, 32, 1]}]
)
def test_depth_is_no_camera(tmp_path, marks):
    root = write_lerobot(tmp_path, "v3.0", cameras=("top", "top_depth"), edit=feature("top_depth", **marks))
    assert list(json.loads(info(root, "--json").stdout)["cameras"]) == ["top"]


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("wrist front", "front wrist"),
        ("laptop phone", "laptop phone"),
        ("side hand top", "top hand side"),
        ("top_depth side", "side"),
        ("cam_low cam_left_wrist cam_right_wrist cam_high", "cam_high cam_left_wrist cam_right_wrist"),
        ("a b c d", None),
    ],
)
def test_cameras_of_any_names(tmp_path, names, chosen):
    source = open_dataset(write_lerobot(tmp_path, "v3.0", cameras=names.split(), pngs=True))
    if chosen is None:
        with pytest.raises(DatasetError, match="Name them with --cameras"):
            choose_cameras(source, None, "--cameras")
    else:
        assert choose_cameras(source, None, "--cameras") == tuple(chosen.split())


def test_real_groot_has_a_frame_a_row_and_one_camera_that_exists(real_data):
    source = open_dataset(real_data / "groot_gr1")
    assert choose_cameras(source, None, "") == ("observation.images.ego_view",)
    assert source[1].task == "pick the ketchup from the counter and place it in the plate"
    assert source[0].extra_frame("observation.images.ego_view") is None
    assert open_dataset(real_data / "g1_bottle").names["action"][3] == "kLeftElbow"
