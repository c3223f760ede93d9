"""Runs of rows from parquet files, read a row group or a few at a time."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core import limits
from robostage.core.cache import BoundedCache
from robostage.core.errors import DatasetError
from robostage.core.files import file_stamp
from robostage.core.read_errors import read_error

_BLOCKS = BoundedCache(64 << 20)
_BLOCK_ROWS = 1 << 14  # lerobot writes a row group for each episode, and a read costs as much as thousands of rows
_SMALL_FILE = 128 << 10
_STREAMED_ROWS, _STREAM_BUFFER = 16, 1 << 20
# A damaged footer can also surface as text that is not UTF-8, or as a number out of range.
_FAILURES = (pa.ArrowException, OSError, MemoryError, UnicodeError, OverflowError)


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn whatever pyarrow makes of a missing or damaged file into an error that names it."""
    try:
        yield
    except _FAILURES as error:
        raise read_error(path, error) from error


class _Block(dict[str, Any]):
    """Columns of some row groups: each a (rows, width) array, or pyarrow's own if its rows are null or unequal."""

    nbytes = 4096


class ParquetRows:
    """A parquet file as it was at one `file_stamp`. `parquet_rows` makes and caches these."""

    def __init__(self, name: str | Path, version: tuple[int, int, int]) -> None:
        self.name, self.version = name, version
        self._runs: dict[str, dict[int, list[range]]] = {}
        self._empty_rows: dict[str, list[int]] = {}
        reader = pq.ParquetReader()
        if version[1] <= _SMALL_FILE:
            with open(name, "rb", buffering=0) as file:
                reader.open(pa.BufferReader(file.read()))
            # Opening is half the cost of a small file, so its first read uses this reader again.
            self._unused_reader = reader
        else:
            reader.open(str(name))
            reader.close()
        self.metadata = metadata = reader.metadata
        self._leaf_paths = reader.column_paths
        self._leaves = [path[0] for path in self._leaf_paths]
        groups = metadata.num_row_groups
        sizes = [metadata.num_rows] if groups == 1 else [metadata.row_group(n).num_rows for n in range(groups)]
        self.group_starts = list(itertools.accumulate(sizes, initial=0))
        if min(sizes, default=0) < 0:
            raise OSError("a row group has a negative size")

    def __len__(self) -> int:
        return self.group_starts[-1]

    def __contains__(self, column: str) -> bool:
        return column in self._leaves

    @cached_property
    def path(self) -> Path:
        return Path(self.name)

    def group_of(self, row: int) -> int:
        return bisect.bisect_right(self.group_starts, row) - 1

    def leaf_number(self, *path: str) -> int | None:
        """The place of a nested column among a row group's column chunks."""
        return self._leaf_paths.index(list(path)) if list(path) in self._leaf_paths else None

    def require(self, column: str) -> None:
        if column not in self._leaves:
            raise DatasetError(
                f"{self.path} has no column {column!r}, which the dataset's metadata lists.",
                "Export the dataset again.",
            )

    def read_group(self, name: str, group: int) -> pa.ChunkedArray:
        self.require(name)
        return self._read(range(group, group + 1), (name,)).column(0)

    def stream_group(self, name: str, group: int) -> Iterator[Any]:
        """A row group's values one by one, holding no more than a page of them."""
        self.require(name)
        options = {"metadata": self.metadata, "buffer_size": _STREAM_BUFFER, "pre_buffer": False}
        with reading(self.name), pq.ParquetFile(self.name, **options) as file:
            for batch in file.iter_batches(_STREAMED_ROWS, [group], [name], use_threads=False):
                yield from batch.column(name).to_pylist()

    def numbers(self, name: str, rows: range, together: tuple[str, ...] = ()) -> np.ndarray | None:
        """(rows, width), not to be written to; or None if those rows are null, of unequal widths or not numbers.

        If `name` is among `together`, all those columns are read with it, from several small row groups at once.
        """
        names, firsts = (together, self._block_firsts) if name in together else ((name,), range(len(self.group_starts)))
        pieces: list[Any] = []
        row = rows.start
        while row < rows.stop:
            place = bisect.bisect_right(firsts, self.group_of(row))
            groups = range(firsts[place - 1], firsts[place])
            family = (self.name, self.version, groups)
            block = _BLOCKS.get((family, names), lambda: self._block(groups, names), family)  # noqa: B023
            if name not in block:
                self.require(name)
            start, stop = self.group_starts[groups.start], min(self.group_starts[groups.stop], rows.stop)
            piece = block[name][row - start : stop - start]
            pieces.append(piece if isinstance(piece, np.ndarray) else as_numbers(piece))
            row = stop
        if len(pieces) == 1:
            return pieces[0]
        widths = {None if piece is None else piece.shape[1] for piece in pieces}
        return np.concatenate(pieces) if len(widths) == 1 and None not in widths else None

    def runs(self, name: str) -> dict[int, list[range]]:
        """For each value of an integer column, the runs of rows that hold it."""
        if name not in self._runs:
            self.require(name)
            limits.require_within(limits.NUMBERS, len(self), "rows", self.path)
            values = self.numbers(name, range(len(self)), (name,)) if len(self) else np.empty((0, 1))
            if values is None or not np.isfinite(values).all():
                raise DatasetError(f"Column {name!r} of {self.path} has empty rows.", "Export the dataset again.")
            starts = np.flatnonzero(np.diff(values[:, 0].astype(np.int64), prepend=-(2**62)))
            runs: dict[int, list[range]] = {}
            edges = itertools.pairwise([*starts.tolist(), len(self)])
            for value, (start, stop) in zip(values[starts, 0].tolist(), edges, strict=True):
                runs.setdefault(int(value), []).append(range(start, stop))
            self._runs[name] = runs
        return self._runs[name]

    def empty_rows(self, name: str, field: str) -> list[int]:
        """The rows in which a column of structs is null, found by reading one small field of it."""
        if name not in self._empty_rows:
            rows: list[int] = []
            if len(self) and (leaf := self.leaf_number(name, field)) is not None:
                cells = self._read_leaves(range(len(self.group_starts) - 1), [leaf]).column(0)
                rows = np.flatnonzero(cells.is_null().to_numpy()).tolist() if cells.null_count else []
            self._empty_rows[name] = rows
        return self._empty_rows[name]

    @cached_property
    def _block_firsts(self) -> Sequence[int]:
        firsts, last = [0], len(self.group_starts) - 1
        for group in range(1, last):
            if self.group_starts[group + 1] - self.group_starts[firsts[-1]] > _BLOCK_ROWS:
                firsts.append(group)
        return [*firsts, last]

    def _read(self, groups: range, names: Sequence[str]) -> pa.Table:
        return self._read_leaves(groups, [number for number, name in enumerate(self._leaves) if name in names])

    def _read_leaves(self, groups: range, leaves: list[int]) -> pa.Table:
        try:
            if (reader := self.__dict__.pop("_unused_reader", None)) is None:
                reader = pq.ParquetReader()
                reader.open(str(self.name), metadata=self.metadata)
            table = reader.read_row_groups(list(groups), leaves, use_threads=False)
            if leaves and len(table) != self.group_starts[groups.stop] - self.group_starts[groups.start]:
                raise OSError("a row group holds other rows than the footer counts")
        except _FAILURES as error:
            raise read_error(self.name, error) from error
        return table

    def _block(self, groups: range, names: Sequence[str]) -> _Block:
        block, table = _Block(), self._read(groups, names)
        for name, column in zip(dict.fromkeys(n for n in self._leaves if n in names), table.columns, strict=False):
            values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            block[name] = values if (numbers := as_numbers(values)) is None else numbers
            block.nbytes += block[name].nbytes
        return block


_cached_rows = lru_cache(maxsize=2048)(ParquetRows)  # LIBERO has 1,693 files


def parquet_rows(path: str | Path) -> ParquetRows:
    try:
        return _cached_rows(path, file_stamp(path))
    except _FAILURES as error:
        raise read_error(path, error) from error


def as_numbers(values: pa.Array) -> np.ndarray | None:
    """Numbers or nested lists of them as (rows, width), or None if the rows are null, unequal or something else."""
    count = len(values)
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while isinstance(values, pa.FixedSizeListArray | pa.ListArray | pa.LargeListArray):
        if values.null_count or not len(values):
            return None
        if isinstance(values, pa.FixedSizeListArray):
            width = values.type.list_size
            start = values.offset * width
        else:
            offsets = values.offsets.to_numpy()
            start, width = offsets.item(0), offsets.item(1) - offsets.item(0)
            if (offsets[1:] - offsets[:-1] != width).any():
                return None
        values = values.values.slice(start, width * len(values))  # as `flatten`, in a tenth of the time
    if values.null_count or not len(values) or not isinstance(values, pa.NumericArray | pa.BooleanArray):
        return None
    return values.to_numpy(zero_copy_only=False).reshape(count, -1)
