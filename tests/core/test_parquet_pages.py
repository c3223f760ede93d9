import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robostage.core.cache import BoundedCache
from robostage.core.errors import DatasetError
from robostage.core.readers import parquet_images
from robostage.core.readers.parquet import ParquetRows, parquet_rows
from robostage.core.readers.parquet_images import encoded_images


def blobs(seed, count=24):
    """Values that are noise, repetitive, repeated, or inside another, from a few bytes to several snappy blocks."""
    rng = np.random.default_rng(seed)
    values = [rng.bytes(90_000)]
    while len(values) < count:
        earlier, size = values[rng.integers(len(values))], int(rng.choice([1, 70, 5_000, 65_532, 150_000]))
        kinds = (rng.bytes(size), rng.bytes(23) * (size // 23 + 1), earlier, earlier[len(earlier) // 2 :])
        values.append(kinds[rng.integers(len(kinds))])
    return values


def write(path, values, **options):
    cells = [{"bytes": value, "path": "frame.png"} for value in values]
    pq.write_table(pa.table({"step": range(len(values)), "camera.top": cells}), path, **options)
    return parquet_rows(path)


def read_singly(file, count):
    return [bytes(*encoded_images(file, "camera.top", [row], file.path.parent)) for row in range(count)]


@given(
    st.integers(0, 2**32),
    st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["snappy", "none", "zstd"]),
            "use_dictionary": st.booleans(),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "row_group_size": st.sampled_from([7, 1000]),
            "write_batch_size": st.sampled_from([2, 1024]),
            "dictionary_pagesize_limit": st.sampled_from([100_000, 1 << 20]),
            "data_page_size": st.sampled_from([100_000, 1 << 20]),
            "write_page_checksum": st.booleans(),
        }
    ),
)
def test_single_pictures_are_exact_and_reread_no_row_group(tmp_path_factory, seed, options):
    values = blobs(seed)
    file = write(tmp_path_factory.mktemp("pages") / "data.parquet", values, **options)
    read_group, groups_read = ParquetRows.read_group, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParquetRows, "read_group", lambda *given: groups_read.append(given[2]) or read_group(*given))
        assert read_singly(file, len(values)) == values
    # Falling back would read each a second time, to keep it.
    assert groups_read == list(range(file.metadata.num_row_groups))


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip"},
        {"compression": "lz4"},
        {"use_dictionary": False, "column_encoding": {"camera.top.bytes": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_other_layouts_still_read(tmp_path, options):
    values = [b"one shared prefix" + value for value in blobs(0, count=10)]
    assert read_singly(write(tmp_path / "data.parquet", values, **options), 10) == values


def test_a_row_may_name_a_file_and_a_missing_one_is_an_error(tmp_path):
    file = write(tmp_path / "data.parquet", [b"first", None, b"third"])
    with pytest.raises(DatasetError, match="Row 1"):
        read_singly(file, 3)
    (tmp_path / "frame.png").write_bytes(b"second")
    assert read_singly(file, 3) == [b"first", b"second", b"third"]


def test_a_rewritten_file_is_indexed_again(tmp_path):
    for seed in (1, 2):
        assert read_singly(write(tmp_path / "data.parquet", blobs(seed, count=5)), 5) == blobs(seed, count=5)


def test_another_process_loads_the_index_and_does_not_build_it(tmp_path, monkeypatch, own_cache):
    values = [np.random.default_rng(seed).bytes(100_000) for seed in range(12)]
    file = write(tmp_path / "data.parquet", values)
    read_singly(file, 1)
    monkeypatch.setattr(parquet_images, "_INDEXES", BoundedCache(1 << 20))
    with monkeypatch.context() as patch:
        patch.delattr(ParquetRows, "read_group")
        assert read_singly(file, 12) == values
    for saved in own_cache.glob("picture-indexes/*.npz"):
        saved.write_bytes(saved.read_bytes()[:400] + b"damage" + saved.read_bytes()[406:])
    monkeypatch.setattr(parquet_images, "_INDEXES", BoundedCache(1 << 20))
    assert read_singly(file, 12) == values
