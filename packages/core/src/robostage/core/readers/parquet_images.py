"""Pictures that LeRobot stores encoded inside parquet rows."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.cache import BoundedCache, cache_folder, drop_unused, load_arrays, save_arrays
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import fingerprint
from robostage.core.readers.parquet import ParquetRows, reading
from robostage.core.readers.parquet_pages import ValueIndex, index_values

_ROW_GROUPS = BoundedCache(64 << 20)
_INDEXES = BoundedCache(256 << 20)  # 40 bytes a picture
_INDEX_VERSION = 1
_PICTURES_WORTH_A_ROW_GROUP = 8  # fewer than this are read one by one, through an index of their pages
_BYTES_WORTH_SAVING = 1 << 20  # a smaller row group is indexed about as fast as its saved index is loaded
_drop_unused_once = cache(drop_unused)


def encoded_images(file: ParquetRows, name: str, rows: Iterable[int], root: Path) -> Iterator[bytes | memoryview]:
    """The bytes of each row's picture, for increasing `rows`. A row may instead name a file under `root`."""
    rows = list(rows)
    for group, in_group in itertools.groupby(rows, file.group_of):
        start, key = file.group_starts[group], (file.name, file.version, name, group)
        places = [int(row - start) for row in in_group]
        # Streaming starts at the group's first row, so it pays only if many of the rows on its way are wanted.
        if len(rows) >= _PICTURES_WORTH_A_ROW_GROUP and places[-1] < 32 * len(places):
            wanted, stream = set(places), itertools.islice(file.stream_group(name, group), places[-1] + 1)
            cells: Iterable[Any] = (cell for place, cell in enumerate(stream) if place in wanted)
        elif index := _INDEXES.get(key, partial(_index, file, name, group)):
            for place in places:
                with reading(file.path):
                    encoded = index.read(file.path, place)
                yield encoded
            continue
        else:
            cells = _cells(file, name, group, places)
        for place, cell in itertools.zip_longest(places, cells):
            yield _picture(cell, root) or _no_picture(file, name, start + place)


def require_pictures(file: ParquetRows, name: str, rows: range) -> None:
    """Raise if one of `rows` has an empty cell. That shows in the cells' file names, so no picture is read."""
    file.require(name)
    for row in file.empty_rows(name, "path"):
        if row in rows:
            _no_picture(file, name, row)


def _cells(file: ParquetRows, name: str, group: int, places: Iterable[int]) -> Iterator[Any]:
    key = (file.name, file.version, group)
    values = _ROW_GROUPS.get((key, name), partial(file.read_group, name, group), family=key)
    for place in places:
        with reading(file.path):
            cell = values[place].as_py()
        yield cell


def _picture(cell: Any, root: Path) -> bytes | None:
    if not isinstance(cell, dict):
        return cell if isinstance(cell, bytes) else None
    if not cell.get("bytes") and cell.get("path"):
        with contextlib.suppress(OSError, ValueError):
            return (root / cell["path"]).read_bytes()
    return cell.get("bytes")


def _no_picture(file: ParquetRows, name: str, row: int) -> bytes:
    raise DatasetError(f"Row {row} of {file.path} has no picture for {name!r}.", "Export the dataset again.")


def _index(file: ParquetRows, name: str, group: int) -> ValueIndex:
    """Built once and saved, so that other ranks, workers and later runs only load it."""
    key = fingerprint([_INDEX_VERSION, file.path.resolve(), file.version, name, group])
    saved = cache_folder("picture-indexes") / f"{key}.npz"
    _drop_unused_once(saved.parent)
    if arrays := load_arrays(saved):
        return ValueIndex(str(arrays["codec"]) or None, arrays["places"])
    with reading(file.path):
        cells = file.read_group(name, group).to_pylist()
        pictures = [cell.get("bytes") if isinstance(cell, dict) else None for cell in cells]
        # This must follow the read above, which raises on a damaged footer. Calling `column` on one aborts the process.
        number = file.leaf_number(name, "bytes")
        column = None if number is None else file.metadata.row_group(group).column(number)
        index = index_values(file.path, column, pictures)
    if sum(len(picture or b"") for picture in pictures) >= _BYTES_WORTH_SAVING:
        save_arrays(saved, {"codec": np.array(index.codec or ""), "places": index.places})
    return index
