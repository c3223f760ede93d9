import dataclasses
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from robostage.core import open_dataset
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.main import main
from robostage.core.sample import sample_path
from robostage.core.writers import EpisodeData, write_dataset
from robostage.train.tracks import (
    TrackSettings,
    columns,
    label_tracks,
    labelling,
    lerobot_copy,
    query_points,
    read_calibrations,
    scene_calibration,
)

AGENT, WRIST, STATE = "observation.images.image", "observation.images.wrist_image", "observation.state"
OURS = TrackSettings(scene="robostage")
ADDED = (*columns.PUBLISHED_COLUMNS, columns.LONG_TARGETS_COLUMN, columns.VISIBILITY_COLUMN)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def with_state(episode, state):
    return dataclasses.replace(episode, columns={STATE: state.astype(np.float32)})


def run(*arguments):
    return CliRunner().invoke(main, ["train", "tracks", *map(str, arguments)])


@pytest.fixture(scope="module")
def episodes():
    """The first steps of three of the sample's demonstrations."""
    return [
        EpisodeData(
            episode.task,
            {STATE: episode.column(STATE)[:length]},
            {name: episode.frames(name, range(length)) for name in (AGENT, WRIST)},
        )
        for episode, length in zip(open_dataset(sample_path()), (18, 5, 7), strict=False)
    ]


@pytest.fixture(scope="module")
def source(episodes, tmp_path_factory):
    path = tmp_path_factory.mktemp("source")
    write_dataset(path, episodes, video=False)
    (path / "README.md").write_text("A dataset card")
    return path


@pytest.fixture(scope="module")
def labelled(source, tmp_path_factory):
    before = contents(source)
    out = label_tracks(source, tmp_path_factory.mktemp("labelled"), OURS, workers=2)
    assert contents(source) == before
    return out


def test_labels_agree_with_the_simulators_geometry(tmp_path):
    sim = pytest.importorskip("robostage.sim")
    from benchmarks.train_track_labels import measure

    try:
        source = sim.record(tmp_path / "source", sim.RecordSettings(tasks=("pick_place",), episodes=1, seed=200))
    except sim.RendererError as error:
        pytest.skip(str(error))
    found = measure(label_tracks(source, tmp_path / "labelled"))
    assert found["gripper"] < 0.01
    assert found["grid"] < 4 < found["still"] / 4
    assert found["kept"] > 0.5


def test_the_copy_has_everything_and_the_published_layout(source, labelled):
    before, after = open_dataset(source), open_dataset(labelled)
    shapes = [after.columns[name].shape for name in ADDED]
    assert shapes == [(7, 2), (7, 2), (32, 2), (16, 39, 2), (40, 39, 2), (40, 39)]
    assert (labelled / "README.md").read_text() == "A dataset card"
    assert (labelled / "tracks_preview.png").is_file()
    for old, new in zip(before, after, strict=True):
        assert all(np.array_equal(old.column(name), new.column(name)) for name in before.columns)
        assert all(old.camera_fingerprint(name) == new.camera_fingerprint(name) for name in before.cameras)
        agent, wrist, tracks, targets, long, visible = map(new.column, ADDED)
        now = query_points(new.column(STATE), read_calibrations(labelled).for_task(new.task))
        assert np.array_equal(targets[:, 0], now)
        assert np.array_equal(np.hstack([agent, tracks]), now)
        assert np.array_equal(wrist, tracks[:, 25:])
        assert np.array_equal(long[:, :16], targets)
        assert np.array_equal(targets[1, 3, :7], agent[4])
        assert (long[-3, 3:] == long[-3, 2]).all()
        assert visible[-3, :3].mean() > 0.8
        assert not visible[-3, 3:].any()


def test_a_stopped_run_resumes_without_repeating_work(source, labelled, tmp_path, monkeypatch):
    write, label, calls = lerobot_copy.write_with_columns, labelling.label_episode, []

    def stop_at_second(source, indices, *rest):
        if indices == [1]:
            raise KeyboardInterrupt
        write(source, indices, *rest)

    monkeypatch.setattr(labelling, "label_episode", lambda *given: calls.append(len(given[0])) or label(*given))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lerobot_copy, "write_with_columns", stop_at_second)
        label_tracks(source, tmp_path, OURS, workers=1)
    with pytest.raises(DatasetError):
        open_dataset(tmp_path)
    for _ in range(2):
        assert contents(label_tracks(source, tmp_path, OURS, workers=1)) == contents(labelled)
    assert calls == [18, 5, 7]


def test_row_groups_that_cut_episodes_give_the_same_labels(source, labelled, tmp_path):
    shutil.copytree(source, tmp_path / "cut")
    for file in (tmp_path / "cut").rglob("*.parquet"):
        pq.write_table(pq.read_table(file), file, row_group_size=4)
    out = label_tracks(tmp_path / "cut", tmp_path / "out", OURS)
    for ours, expected in zip(open_dataset(out), open_dataset(labelled), strict=True):
        assert all(np.array_equal(ours.column(name), expected.column(name)) for name in ADDED)


def test_a_v3_dataset_stays_one_that_lerobot_reads(episodes, labelled, tmp_path):
    dataset_class = pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset
    picture = {"shape": (128, 128, 3), "names": ["height", "width", "channels"]}
    features = {
        AGENT: {"dtype": "video", **picture},
        WRIST: {"dtype": "image", **picture},
        STATE: {"dtype": "float32", "shape": (8,), "names": None},
    }
    dataset = dataset_class.create("local/test", 20, features, root=tmp_path / "source", video_backend="pyav")
    for episode in episodes[1:]:
        for step in range(len(episode)):
            row = {name: values[step] for name, values in (episode.columns | episode.frames).items()}
            dataset.add_frame({**row, "task": episode.task})
        dataset.save_episode()
    dataset.finalize()

    out = label_tracks(tmp_path / "source", tmp_path / "out", OURS)
    row = dataset_class("local/test", root=out, video_backend="pyav")[5 + 2]
    assert open_dataset(out).format == "lerobot v3.0"
    assert row[AGENT].shape == row[WRIST].shape == (3, 128, 128)
    for name in ADDED:
        expected = open_dataset(labelled)[2].column(name)
        assert np.array_equal(row[name].numpy(), expected[2])
        assert np.array_equal(open_dataset(out)[1].column(name), expected)


def test_a_calibration_file_relabels_a_labelled_dataset(labelled, tmp_path):
    (tmp_path / "cameras.json").write_text(json.dumps(scene_calibration("robostage").to_json()))
    result = run(labelled, tmp_path / "out", "--calibration", tmp_path / "cameras.json", "--window", 20)
    assert result.exit_code == 0, result.output
    assert "already has" in result.output
    ours, expected = (
        open_dataset(path)[0].column(columns.LONG_TARGETS_COLUMN) for path in (tmp_path / "out", labelled)
    )
    assert np.array_equal(ours, expected[:, :20])


def test_liberos_scenes_are_told_apart_by_where_the_hand_starts(episodes, tmp_path):
    homes = {"libero_floor": (-0.14, 0.01, 0.25), "libero_study": (-0.28, 0, 1.18)}
    states = {scene: np.tile([*home, 3.14, 0, -0.09, 0.04, -0.04], (5, 1)) for scene, home in homes.items()}
    mixed = [dataclasses.replace(with_state(episodes[1], state), task=scene) for scene, state in states.items()]
    write_dataset(tmp_path / "source", mixed)
    out = label_tracks(tmp_path / "source", tmp_path / "out", TrackSettings(scene="libero"))
    for episode, (scene, state) in zip(open_dataset(out), states.items(), strict=True):
        assert read_calibrations(out).for_task(scene) == scene_calibration(scene)
        expected = query_points(state, scene_calibration(scene))[:, :7]
        np.testing.assert_allclose(episode.column(columns.AGENT_GRIPPER_COLUMN), expected, atol=1e-6)


def test_an_output_never_mixes_settings_or_sources(episodes, source, labelled, tmp_path):
    before = contents(labelled)
    with pytest.raises(SettingsError, match="window: was 40, now 32"):
        label_tracks(source, labelled, dataclasses.replace(OURS, window=32))
    write_dataset(tmp_path, [with_state(e, e.columns[STATE] + 0.001) for e in episodes], video=False)
    with pytest.raises(SettingsError, match="source: was"):
        label_tracks(tmp_path, labelled, OURS)
    with pytest.raises(SettingsError, match="already holds other files"):
        label_tracks(source, tmp_path, OURS)
    for out in (source, source / "inside", source.parent):
        with pytest.raises(SettingsError, match="overlaps the source"):
            label_tracks(source, out, OURS)
    assert contents(labelled) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--scene libero"),
        (["--scene", "kitchen"], "Did you mean 'libero_kitchen'"),
        (["--scene", "libero"], "none of LIBERO's scenes"),
        (["--scene", "libero_floor"], "outside the agent view"),
        (["--calibration", "absent.json"], "absent.json is missing"),
        (["--state-column", "timestamp"], "not (8,)"),
        (["--wrist-camera", "hand"], "no camera 'hand'"),
        (["--window", "8"], "16 or more and at most 256"),
        (["--max-flow-error", "0"], "must be above 0"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(source, tmp_path, flags, message):
    result = run(source, tmp_path / "out", *flags)
    assert result.exit_code == 1
    assert message in result.output
    assert not list(tmp_path.iterdir())


def test_faulty_sources_are_refused_before_any_work(episodes, source, tmp_path):
    write_dataset(tmp_path / "nan", [episodes[1], with_state(episodes[1], np.full((5, 8), np.nan))], video=False)
    write_dataset(tmp_path / "other.hdf5", [EpisodeData("task", {"action": np.zeros((3, 7))})], "hdf5")
    shutil.copytree(source, tmp_path / "partial", ignore=shutil.ignore_patterns("episode_000002.*"))
    for name, message in (("nan", "episode 1.*not finite"), ("other.hdf5", "LeRobot"), ("partial", "episode_000002")):
        with pytest.raises(DatasetError, match=message):
            label_tracks(tmp_path / name, tmp_path / "out", OURS)
    assert not (tmp_path / "out").exists()
