import shutil

import numpy as np
import pytest

from robostage.core import DatasetError, open_dataset, write_dataset


@pytest.fixture(scope="module")
def whole_suite(episodes, tmp_path_factory):
    path = tmp_path_factory.mktemp("rlds") / "suite"
    write_dataset(path, episodes * 6, "rlds")  # shards of 8, 8 and 2
    return path


@pytest.fixture
def suite(whole_suite, tmp_path):
    return shutil.copytree(whole_suite, tmp_path / "root" / "suite")


def shard(suite, number):
    return suite / "1.0.0" / f"suite-train.tfrecord-{number:05d}-of-00003"


def unreadable(source):
    def fails(episode):
        try:
            episode.column("action")
        except DatasetError:
            return True
        return False

    return [episode.index for episode in source if fails(episode)]


def test_the_root_the_suite_and_its_version_all_open(suite):
    (suite / "1.0.0/dataset_info.json").unlink()
    assert [len(open_dataset(path)) for path in (suite.parent, suite, suite / "1.0.0")] == [18] * 3
    shutil.copytree(suite, suite.with_name("other"))
    with pytest.raises(DatasetError, match="holds 2 datasets"):
        open_dataset(suite.parent)


def test_a_lost_shard_renumbers_nothing(suite, episodes):
    shard(suite, 1).unlink()
    source = open_dataset(suite)
    assert unreadable(source) == list(range(8, 16))
    np.testing.assert_array_equal(source[16].column("action"), episodes[16 % 3].columns["action"])
    (suite / "1.0.0/dataset_info.json").unlink()
    with pytest.raises(DatasetError, match="00001-of-00003 is missing"):
        open_dataset(suite)


def test_damage_costs_only_the_records_that_it_touches(suite):
    shard(suite, 0).write_bytes(shard(suite, 0).read_bytes()[:-100])
    flipped = bytearray(shard(suite, 1).read_bytes())
    flipped[500] ^= 1
    shard(suite, 1).write_bytes(flipped)
    assert unreadable(open_dataset(suite)) == [7, 8]


@pytest.mark.parametrize("declared", [True, False])
def test_real_shards_read_as_they_do_through_tf_data(real_data, tmp_path, declared):
    import tensorflow as tf

    folder = real_data / "bridge_rlds/bridge_dataset/1.0.0"
    for file in folder.glob("*" if declared else "*.tfrecord*"):
        (tmp_path / file.name).symlink_to(file)
    source = open_dataset(tmp_path)
    assert [episode.split for episode in source] == ["train"] * 25 + ["val"] * 25
    assert dict(source.cameras) == {f"image_{number}": (64, 64) for number in range(4)}
    wanted = {
        "steps/observation/state": tf.io.FixedLenFeature([10, 7], tf.float32),
        "steps/observation/image_1": tf.io.FixedLenFeature([10], tf.string),
        "steps/language_instruction": tf.io.FixedLenFeature([10], tf.string),
    }
    for position, record in enumerate(tf.data.TFRecordDataset(str(next(folder.glob("*-train.*"))))):
        state, pictures, texts = map(tf.io.parse_single_example(record, wanted).get, wanted)
        episode = source[position]
        assert episode.task == texts[0].numpy().decode()
        np.testing.assert_array_equal(episode.column("state"), state)
        np.testing.assert_array_equal(episode.frames("image_1"), [tf.io.decode_jpeg(each) for each in pictures])
