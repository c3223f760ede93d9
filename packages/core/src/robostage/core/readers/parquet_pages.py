"""Single values from a parquet column of large byte strings, without reading their row group.

pyarrow reads nothing smaller than a row group, which for pictures is tens of megabytes, often in one page. But snappy,
the usual codec, packs each 64 KiB by itself. So we find once where each value lies, and from then on unpack only the
blocks around it. The index is built by searching for pyarrow's own values; if one is not found, there is no index.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip"}
_SNAPPY_BLOCK = 1 << 16
# Past this, unpacking a block for each value costs about as much as reading the row group.
_LARGEST_BLOCK = 4 << 20
_LARGEST_PAGE = 1 << 31
_LENGTH_PREFIX = 4

# Field numbers in parquet's PageHeader and DataPageHeaderV2.
_PLAIN_SIZE, _STORED_SIZE, _V2_HEADER = 2, 3, 8
_V2_LEVEL_SIZES, _V2_IS_COMPRESSED = (5, 6), 7
# Type numbers in Thrift's compact protocol.
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12


class _Block(NamedTuple):
    """Bytes of the column chunk that can be unpacked by themselves."""

    start: int
    stop: int
    plain_size: int
    packed: bool


@dataclass(frozen=True, eq=False)
class ValueIndex:
    """Where each row's value lies in the file. An empty one stands for a column that could not be indexed."""

    codec: str | None
    # For each row: where the stored bytes start, their size, their size unpacked (0 if they are not packed), and the
    # value's start and size within them.
    places: np.ndarray

    def __bool__(self) -> bool:
        return bool(len(self.places))

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + 512

    def read(self, path: Path, row: int) -> memoryview:
        offset, stored_size, plain_size, start, size = self.places[row].tolist()
        descriptor = os.open(path, os.O_RDONLY)
        try:
            stored = os.pread(descriptor, stored_size, offset)
        finally:
            os.close(descriptor)
        if len(stored) != stored_size:
            raise OSError("it ends before that picture")
        return memoryview(_unpack(stored, plain_size, self.codec) if plain_size else stored)[start : start + size]


def index_values(path: Path, column: pq.ColumnChunkMetaData | None, values: Sequence[bytes | None]) -> ValueIndex:
    """The index of `column`, whose rows pyarrow read as `values`."""
    if column is not None and column.compression in _CODECS and all(values):
        codec = _CODECS[column.compression]
        try:
            first = min(offset for offset in (column.dictionary_page_offset, column.data_page_offset) if offset)
            with path.open("rb") as file:
                file.seek(first)
                chunk = file.read(min(column.total_compressed_size, os.fstat(file.fileno()).st_size))
            places = _locate(chunk, codec, list(dict.fromkeys(filter(None, values))))
            return ValueIndex(codec, np.array([places[value] for value in values]) + np.array([first, 0, 0, 0, 0]))
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
            OSError,
            pa.ArrowException,
        ):
            pass  # an unusual layout, which pyarrow still reads
    return ValueIndex(None, np.empty((0, 5), np.int64))


def _locate(chunk: bytes, codec: str | None, values: list[bytes]) -> dict[Any, tuple[int, ...]]:
    """The places of distinct `values`. Plain pages and dictionaries both hold them in the order of first use."""
    places: dict[Any, tuple[int, ...]] = {}
    for blocks in _pages(chunk, codec):
        page = b"".join(_unpack(chunk[b.start : b.stop], b.plain_size, codec if b.packed else None) for b in blocks)
        starts = np.cumsum([0, *(block.plain_size for block in blocks)])
        end = 0
        while len(places) < len(values):
            value = values[len(places)]
            start = end + _LENGTH_PREFIX
            if not page.startswith(value, start) and (start := page.find(value, end)) < 0:
                break
            end = start + len(value)
            low, high = (starts.searchsorted([start, end - 1], side="right") - 1).tolist()
            offset, plain_size = blocks[low].start, int(starts[high + 1] - starts[low])
            if not blocks[low].packed:
                places[value] = (offset + start, len(value), 0, 0, len(value))
            elif plain_size <= len(value) + _LARGEST_BLOCK:
                places[value] = (offset, blocks[high].stop - offset, plain_size, start - starts[low], len(value))
            else:
                raise ValueError("the pages are too large to read one for each value")
    return places


def _pages(chunk: bytes, codec: str | None) -> Iterator[list[_Block]]:
    stop = 0
    while stop < len(chunk):
        header, start = _read_struct(chunk, stop)
        if header[_STORED_SIZE] < 0:
            raise ValueError("a page has a negative size")
        stop = start + header[_STORED_SIZE]
        version_2 = header.get(_V2_HEADER, {})
        levels = sum(version_2.get(field, 0) for field in _V2_LEVEL_SIZES)  # these come first, and are never packed
        start, plain_size = start + levels, header[_PLAIN_SIZE] - levels
        if not (0 <= levels <= header[_STORED_SIZE] and 0 <= plain_size <= _LARGEST_PAGE and stop <= len(chunk)):
            raise ValueError("a page has impossible sizes")
        packed = codec is not None and version_2.get(_V2_IS_COMPRESSED, True)
        if plain_size and packed and codec == "snappy":
            yield _snappy_blocks(chunk, start, stop)
        elif plain_size:
            yield [_Block(start, stop, plain_size, packed)]


def _snappy_blocks(data: bytes, start: int, stop: int) -> list[_Block]:
    """Cut a snappy stream wherever its output reaches a whole block, by adding up its elements' lengths."""
    _, position = _read_varint(data, start)
    blocks, start, produced = [], position, 0
    while position < stop:
        tag = data[position]
        kind, length = tag & 3, tag >> 2
        if kind == 0:  # a literal; a long one has its length in the next bytes
            extra = max(length - 59, 0)
            if extra:
                length = int.from_bytes(data[position + 1 : position + 1 + extra], "little")
            position += 2 + extra + length
            produced += length + 1
        elif kind == 1:
            position += 2
            produced += (length & 7) + 4
        else:
            position += 3 if kind == 2 else 5
            produced += length + 1
        if position > stop:
            raise ValueError("a snappy element runs past its page")
        if produced >= _SNAPPY_BLOCK or position >= stop:
            blocks.append(_Block(start, position, produced, packed=True))
            start, produced = position, 0
    return blocks


def _unpack(stored: bytes, plain_size: int, codec: str | None) -> bytes:
    if codec is None:
        return stored
    if codec == "snappy":
        stored = _varint(plain_size) + stored  # a snappy stream starts with its unpacked size
    return pa.decompress(stored, plain_size, codec, asbytes=True)


def _read_struct(data: bytes, position: int) -> tuple[dict[int, Any], int]:
    """The integers, flags and inner structs of a Thrift struct by field number, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := data[position]:
        kind, position = byte & 15, position + 1
        if not byte >> 4:
            raise ValueError("page headers have no gaps in their field numbers this long")
        number += byte >> 4
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            zigzag, position = _read_varint(data, position)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind == _BINARY:
            size, position = _read_varint(data, position)
            position += size
        elif kind == _STRUCT:
            fields[number], position = _read_struct(data, position)
        else:
            raise ValueError(f"page headers have no fields of type {kind}")
    return fields, position + 1


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        value, shift, position = value | (byte & 127) << shift, shift + 7, position + 1
        if byte < 128:
            return value, position
        if shift > 63:
            raise ValueError("a number is too long")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes([*encoded, value])
