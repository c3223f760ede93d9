"""Our own parsers on seeded damage: each gives what the reference library gives, or an error that names the file."""

import faulthandler
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robostage.core import DatasetError
from robostage.core.mp4 import read_header
from robostage.core.readers.parquet import parquet_rows
from robostage.core.readers.parquet_images import encoded_images
from robostage.core.readers.parquet_pages import index_values
from robostage.core.readers.tf_example import example_class
from robostage.core.readers.tfrecord import scan_shard
from robostage.core.video import demuxed_index, iter_video, video_index, write_video
from tests.core.odd_datasets import pictures, write_rlds

ROUNDS = int(os.environ.get("ROBOSTAGE_MUTATIONS", "150"))


@pytest.fixture(autouse=True)
def never_hangs():
    faulthandler.dump_traceback_later(120 + ROUNDS / 5, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


def mutants(path, hot_spots):
    """Damaged copies of the file. Most damage falls just after one of `hot_spots`, where the headers are."""
    whole = path.read_bytes()
    for seed in range(ROUNDS):
        rng, data = np.random.default_rng(seed), bytearray(whole)
        place = int(rng.choice(hot_spots) + rng.integers(32) if seed % 4 else rng.integers(len(data))) % len(data)
        size, kind = int(rng.choice([1, 2, 4, 12])), rng.integers(6)
        flipped = bytes([data[place] ^ 1 << int(rng.integers(8))])
        if kind == 5:
            del data[place : place + size if seed % 2 else None]
        else:
            patch = [flipped, flipped, rng.bytes(size), b"\xff" * size, bytes(size)][kind]
            data[place : place + len(patch)] = patch
        (mutant := path.with_name(f"mutant-{seed}{path.suffix}")).write_bytes(data)
        yield mutant
        mutant.unlink()


@pytest.mark.parametrize("codec", ["snappy", "none", "zstd"])
@pytest.mark.parametrize("options", [{"use_dictionary": True}, {"use_dictionary": False, "data_page_version": "2.0"}])
def test_parquet_pages(tmp_path, codec, options):
    rng = np.random.default_rng(0)
    values = [rng.bytes(900) + rng.bytes(9) * 1500 for _ in range(12)]
    table = pa.table({"camera": [{"bytes": value, "path": None} for value in values]})
    pq.write_table(
        table, path := tmp_path / "a.parquet", compression=codec, write_batch_size=6, data_page_size=1, **options
    )
    metadata = pq.read_metadata(path)
    column = metadata.row_group(0).column(0)
    footer = path.stat().st_size - metadata.serialized_size
    spots = [4, 4, column.data_page_offset, 4 + column.total_compressed_size // 2, *range(footer, footer + 150, 50)]
    outcomes = set()
    for mutant in mutants(path, spots):
        # Our page parser by itself must survive bytes that pyarrow would refuse before it ran.
        if index := index_values(mutant, column, values):
            assert [bytes(index.read(mutant, row)) for row in range(12)] == values
        try:
            file = parquet_rows(mutant)
            ours = [bytes(*encoded_images(file, "camera", [row], tmp_path)) for row in range(min(len(file), 12))]
        except DatasetError as error:
            assert str(mutant) in str(error)
            outcomes.add("error")
        else:
            theirs = pq.ParquetFile(mutant).read(use_threads=False).to_pylist()[: len(ours)]
            assert ours == [row["camera"]["bytes"] for row in theirs]
            outcomes.add("equal")
    assert outcomes == {"error", "equal"}


def test_tfrecords(tmp_path):
    import tensorflow as tf

    (path,) = write_rlds(tmp_path).glob("*/*")
    records = scan_shard(path)[0]
    for record in records:
        ours, theirs = (kind.FromString(record.read()) for kind in (example_class(), tf.train.Example))
        assert ours.SerializeToString(deterministic=True) == theirs.SerializeToString(deterministic=True)
    for mutant in mutants(path, [0, *(record.offset + record.size - 8 for record in records)]):
        ours, theirs, their_error = [], [], False
        found, our_error = scan_shard(mutant)
        try:
            ours.extend(record.read() for record in found)
        except DatasetError as error:
            our_error = error
        try:
            theirs.extend(tf.compat.v1.io.tf_record_iterator(str(mutant)))
        except tf.errors.DataLossError:
            their_error = True
        assert ours == theirs
        assert our_error or not their_error
        assert not our_error or str(mutant) in str(our_error)


def assert_same_index(ours, theirs):
    np.testing.assert_array_equal(ours.timestamps, theirs.timestamps)
    np.testing.assert_array_equal(ours.keyframes, theirs.keyframes)
    assert (ours.size, ours.seconds_per_tick) == (theirs.size, theirs.seconds_per_tick)


def test_mp4_headers(tmp_path):
    write_video(path := tmp_path / "a.mp4", pictures(0), 29.97, keyframe_interval=7)
    assert read_header(path).frames == 24
    assert_same_index(video_index(path), demuxed_index(path))
    whole = path.read_bytes()
    for mutant in mutants(
        path, [whole.index(box) - 4 for box in (b"elst", b"mdhd", b"stts", b"stss", b"ctts", b"stsz")]
    ):
        try:
            ours = list(iter_video(mutant))
        except DatasetError as error:
            assert str(mutant) in str(error)
        else:
            assert len(ours) == len(demuxed_index(mutant))


def test_real_mp4_headers_list_what_ffmpeg_finds(real_data):
    names = ("g1_bottle", "groot_gr1", "lerobot_v21_partial", "libero_rollouts")
    for video in (video for name in names for video in sorted((real_data / name).rglob("*.mp4"))[::7]):
        assert_same_index(video_index(video), demuxed_index(video))
