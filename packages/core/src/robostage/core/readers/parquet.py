"""Runs of rows from parquet files, read a row group at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core.errors import DatasetError
from robostage.core.files import file_stamp, refuse_lfs_pointer
from robostage.core.readers.cache import BoundedCache

_ROW_GROUPS = BoundedCache(64 << 20)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever pyarrow makes of a missing or damaged file into an error that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise DatasetError(f"{path} is missing.", "Finish the download, or leave its episodes out.") from error
    except PermissionError:
        raise
    except (pa.ArrowException, OSError) as error:
        refuse_lfs_pointer(path)
        raise DatasetError(f"{path} is truncated or damaged: {error}", "Download or export it again.") from error


class ParquetRows:
    """A parquet file as it was at one `file_stamp`. `parquet_rows` makes and caches these."""

    def __init__(self, path: Path, version: object) -> None:
        self.path = path
        self.version = version
        self.metadata = pq.read_metadata(path)
        self.names = self.metadata.schema.to_arrow_schema().names
        sizes = [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]
        self.group_starts = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return self.metadata.num_rows

    def group_of(self, row: int) -> int:
        return int(np.searchsorted(self.group_starts, row, side="right")) - 1

    def read_group(self, name: str, group: int) -> pa.ChunkedArray:
        if name not in self.names:
            raise DatasetError(
                f"{self.path} has no column {name!r}, which the dataset's metadata lists.", "Export the dataset again."
            )
        with reading(self.path), pq.ParquetFile(self.path, metadata=self.metadata) as file:
            return file.read_row_group(group, [name], use_threads=False).column(name)

    def read(self, name: str, rows: range) -> pa.Array:
        first, last = self.group_of(rows.start), self.group_of(rows.stop - 1)
        chunks = [chunk for group in range(first, last + 1) for chunk in self._cached_group(name, group).chunks]
        return pa.chunked_array(chunks).slice(rows.start - self.group_starts[first], len(rows)).combine_chunks()

    def _cached_group(self, name: str, group: int) -> pa.ChunkedArray:
        return _ROW_GROUPS.get((self.path, self.version, name, group), lambda: self.read_group(name, group))


_cached_rows = lru_cache(maxsize=4096)(ParquetRows)  # LIBERO has 1,693 files


def parquet_rows(path: Path) -> ParquetRows:
    with reading(path):
        return _cached_rows(path, file_stamp(path))


def to_numpy(values: pa.Array, shape: tuple[int, ...], where: str) -> np.ndarray:
    """Nested lists of numbers as one array of (rows, *shape)."""
    count = len(values)
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    regular = not values.null_count
    while hasattr(values, "values"):
        if hasattr(values, "offsets"):
            regular &= len(np.unique(np.diff(values.offsets.to_numpy()))) <= 1
        values = values.flatten()
        regular &= not values.null_count
    if not regular or len(values) != count * int(np.prod(shape)):
        raise DatasetError(f"{where} has rows that are empty or not of shape {shape}.", "Export the dataset again.")
    return np.array(values.to_numpy(zero_copy_only=False)).reshape(count, *shape)
