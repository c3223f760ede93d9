"""Pictures that LeRobot stores encoded inside parquet rows."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.readers.cache import BoundedCache
from robostage.core.readers.parquet import ParquetRows

_ROW_GROUPS = BoundedCache(128 << 20)


def encoded_images(file: ParquetRows, name: str, rows: Iterable[int], root: Path) -> Iterator[bytes | memoryview]:
    """The bytes of each row's picture. A row may instead name a file under `root`."""
    for row in rows:
        group = file.group_of(row)
        cells = _ROW_GROUPS.get((file.path, file.version, name, group), partial(file.read_group, name, group))
        cell = cells[int(row - file.group_starts[group])].as_py() or {}
        if cell.get("bytes"):
            yield cell["bytes"]
        elif cell.get("path") and (root / cell["path"]).is_file():
            yield (root / cell["path"]).read_bytes()
        else:
            raise DatasetError(f"Row {row} of {file.path} has no picture for {name!r}.", "Export the dataset again.")


def decode_image(encoded: bytes | memoryview, where: str) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise DatasetError(f"{where} is not a picture that can be decoded.", "Download or export that file again.")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)
