import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from robostage.core import DatasetError, EpisodeData, SettingsError, open_dataset, write_dataset
from robostage.core.roles import choose_cameras, choose_column
from robostage.core.writers import LeRobotWriter

# Each layout's arguments, and its mean pixel error. Neighbouring frames differ by 3 on that scale.
LAYOUTS = {
    "video": ({"format": "lerobot"}, 2.5),
    "png": ({"format": "lerobot", "video": False}, 0),
    "rlds": ({"format": "rlds"}, 2.5),
    "hdf5": ({"format": "hdf5"}, 0),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def written(request, episodes, tmp_path_factory):
    path = tmp_path_factory.mktemp("démos: à [part]") / "my data"
    arguments, error = LAYOUTS[request.param]
    write_dataset(path, episodes, **arguments)
    return path, error


def test_what_was_written_is_read(written, episodes):
    path, error = written
    source = open_dataset(path)
    cameras = choose_cameras(source, None, "--cameras")
    assert [source.cameras[camera] for camera in cameras] == [(32, 48)] * 2
    for episode, expected in zip(source, episodes, strict=True):
        assert (episode.length, episode.task) == (len(expected), expected.task)
        for role, values in zip(("state", "action", "reward"), expected.columns.values(), strict=True):
            np.testing.assert_array_equal(episode.column(choose_column(source, role, None, "")), values, strict=True)
        for camera, frames in zip(cameras, expected.frames.values(), strict=True):
            assert np.abs(episode.frames(camera).astype(int) - frames).mean() <= error


def test_frames_in_any_order_equal_those_in_sequence(written):
    source = open_dataset(written[0])
    camera, wanted = next(iter(source.cameras)), [23, 0, 11, 11, 10, 9, 21]
    everything = source[0].frames(camera)
    np.testing.assert_array_equal(source[0].frames(camera, wanted), everything[wanted])
    with ThreadPoolExecutor(3) as pool:
        singly = list(pool.map(lambda index: source[0].frames(camera, [index])[0], range(24)))
    np.testing.assert_array_equal(singly, everything)
    assert source[0].frames(camera, []).shape == (0, 32, 48, 3)
    with pytest.raises(IndexError):
        source[0].frames(camera, [24])


def test_a_selection_keeps_its_numbers_through_a_pickle(written):
    source = pickle.loads(pickle.dumps(open_dataset(written[0], episodes=[2, 1])))
    assert [(episode.index, episode.length) for episode in source] == [(2, 17), (1, 13)]
    assert source.fingerprint() != open_dataset(written[0]).fingerprint()
    with pytest.raises(SettingsError, match="no episode 3"):
        open_dataset(written[0], episodes=[3])


def test_camera_fingerprints_tell_cameras_and_episodes_apart(written):
    def digests():
        source = open_dataset(written[0])
        return [episode.camera_fingerprint(camera) for episode in source for camera in source.cameras]

    assert len(set(digests())) == 6
    assert digests() == digests()


def test_a_misspelt_name_gets_the_right_one(written):
    with pytest.raises(DatasetError, match="Did you mean 'actions?'"):
        open_dataset(written[0])[0].column("acton")


def test_an_existing_dataset_is_never_overwritten(written, episodes):
    for format in ("lerobot", "rlds", "hdf5"):
        with pytest.raises(Exception, match="already exists"):
            write_dataset(written[0], episodes[:1], format)
    assert len(open_dataset(written[0])) == 3


def test_a_recording_goes_on_where_it_stopped(episodes, tmp_path):
    write_dataset(tmp_path / "whole", episodes)
    for count, episode in enumerate(episodes):
        writer = LeRobotWriter(tmp_path / "pieces", fps=20)
        assert writer.count == count
        writer.append(episode)
        if count:  # once abandoned, then extended after it was finished
            writer.finish()
        else:
            with pytest.raises(DatasetError, match="unfinished"):
                open_dataset(tmp_path / "pieces")

    def contents(folder):
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    assert contents(tmp_path / "pieces") == contents(tmp_path / "whole")


def test_a_recording_never_mixes_settings_or_columns(episodes, tmp_path):
    writer = LeRobotWriter(tmp_path, fps=20, settings={"seed": 1})
    writer.append(episodes[0])
    with pytest.raises(DatasetError, match="Episode 1 differs"):
        writer.append(EpisodeData("", {"action": np.zeros((3, 2), np.float32)}))
    with pytest.raises(SettingsError, match="seed: was 1, now 2"):
        LeRobotWriter(tmp_path, fps=20, settings={"seed": 2})
