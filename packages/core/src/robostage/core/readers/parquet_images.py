"""Pictures that LeRobot stores encoded inside parquet rows."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.readers.cache import BoundedCache
from robostage.core.readers.parquet import ParquetRows, reading
from robostage.core.readers.parquet_pages import ValueIndex, index_values

_ROW_GROUPS = BoundedCache(128 << 20)
_INDEXES = BoundedCache(256 << 20)  # 40 bytes a picture
_PICTURES_WORTH_A_ROW_GROUP = 8  # fewer than this are read one by one, through an index of their pages


def encoded_images(file: ParquetRows, name: str, rows: Iterable[int], root: Path) -> Iterator[bytes | memoryview]:
    """The bytes of each row's picture. A row may instead name a file under `root`."""
    rows = list(rows)
    for row in rows:
        group = file.group_of(row)
        key, place = (file.path, file.version, name, group), int(row - file.group_starts[group])
        if len(rows) < _PICTURES_WORTH_A_ROW_GROUP and (index := _INDEXES.get(key, partial(_index, file, name, group))):
            with reading(file.path):
                encoded = index.read(file.path, place)
            yield encoded
            continue
        cell = _ROW_GROUPS.get(key, partial(file.read_group, name, group))[place].as_py() or {}
        if cell.get("bytes"):
            yield cell["bytes"]
        elif cell.get("path") and (root / cell["path"]).is_file():
            yield (root / cell["path"]).read_bytes()
        else:
            raise DatasetError(f"Row {row} of {file.path} has no picture for {name!r}.", "Export the dataset again.")


def _index(file: ParquetRows, name: str, group: int) -> ValueIndex:
    pictures = [(cell or {}).get("bytes") for cell in file.read_group(name, group).to_pylist()]
    row_group = file.metadata.row_group(group)
    columns = (row_group.column(number) for number in range(row_group.num_columns))
    column = next((column for column in columns if column.path_in_schema == f"{name}.bytes"), None)
    with reading(file.path):
        return index_values(file.path, column, pictures)


def decode_image(encoded: bytes | memoryview, where: str) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise DatasetError(f"{where} is not a picture that can be decoded.", "Download or export that file again.")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)
