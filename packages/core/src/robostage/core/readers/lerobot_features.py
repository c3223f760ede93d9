"""The features in a LeRobot dataset's info.json, checked against what its files really store."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core.episodes import ColumnSpec
from robostage.core.errors import DatasetError
from robostage.core.pictures import is_depth, picture_shape
from robostage.core.readers.lerobot_tables import whole_number
from robostage.core.readers.parquet import as_numbers, reading
from robostage.core.video import probe_video

_INTEGER_TYPES = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_NUMBER_TYPES = {"bool", "int", "float", "float16", "float32", "float64", *_INTEGER_TYPES}
_NOT_NUMBERS = ("string", "binary", "language", "audio")
_FIRST_BYTES = 1 << 16


@dataclass(frozen=True)
class Stored:
    """How one episode stores a feature: "image", "video" or a type of number, and its shape if that could be read."""

    dtype: str
    shape: tuple[int, ...] | None


@dataclass
class Features:
    columns: dict[str, ColumnSpec] = field(default_factory=dict)
    cameras: dict[str, tuple[int, int]] = field(default_factory=dict)
    videos: set[str] = field(default_factory=set)
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    corrections: list[str] = field(default_factory=list)


def stored_features(data_file: str, video_of: Callable[[str], str], names: Sequence[str]) -> dict[str, Stored]:
    """What the first row of a data file, and the videos that go with it, hold. Unreadable files are skipped."""
    found = {}
    with (
        contextlib.suppress(DatasetError, StopIteration),
        reading(data_file),
        pq.ParquetFile(data_file, buffer_size=_FIRST_BYTES, pre_buffer=False) as file,
    ):
        present = [name for name in names if name in file.schema_arrow.names]
        for name in present if file.num_row_groups else ():
            values = next(file.iter_batches(1, [0], [name], use_threads=False)).column(name)
            if (numbers := as_numbers(values)) is not None:
                found[name] = Stored(numbers.dtype.name, numbers.shape[1:])
            elif pa.types.is_struct(values.type) and "bytes" in values.type.names:
                shape = picture_shape(values.field("bytes")[0].as_py() or b"")
                found[name] = Stored("image", shape and shape[:2])
    for name in set(names) - set(found):
        with contextlib.suppress(DatasetError):
            if os.path.isfile(video := video_of(name)):
                found[name] = Stored("video", None)
                found[name] = Stored("video", probe_video(video).size)
    return found


def settle_features(info: Path, declared: Mapping[str, Any], evidence: Sequence[Mapping[str, Stored]]) -> Features:
    """Each feature as declared, unless all the episodes in `evidence` that hold it agree on something else."""
    features = Features()
    for name, feature in declared.items():
        feature = feature if isinstance(feature, dict) else {}
        seen = [each[name] for each in evidence if name in each]
        stored = seen[0] if len(set(seen)) == 1 else None
        dtype, shape = str(feature.get("dtype")).strip().lower(), _declared_shape(feature)
        wrong = f"In {info}, {name!r} has the"
        is_known = dtype in _NUMBER_TYPES or dtype in ("image", "video")
        if stored and dtype != stored.dtype and not {dtype, stored.dtype} <= _NUMBER_TYPES:
            features.corrections.append(f"{wrong} dtype {feature.get('dtype')!r}, but is stored as {stored.dtype}.")
            dtype, is_known = stored.dtype, True
        if not is_known:
            if not dtype.startswith(_NOT_NUMBERS) and ("image" in name or len(shape or ()) == 3):
                raise DatasetError(
                    f"{wrong} dtype {feature.get('dtype')!r}, and no file shows how it is stored.",
                    'Set it to "video" or "image", or remove the feature.',
                )
            continue
        is_camera = dtype in ("image", "video")
        if is_camera and _holds_depth(name, feature, shape):
            continue
        size = _picture_size(shape) if is_camera else shape
        if stored and stored.shape and (size != stored.shape if is_camera else _width(size) != stored.shape[0]):
            found = "frames are {1}x{0}".format(*stored.shape) if is_camera else f"rows hold {stored.shape[0]} numbers"
            features.corrections.append(f"{wrong} shape {feature.get('shape')}, but its {found}.")
            size = stored.shape
        if size is None:
            raise DatasetError(f"{wrong} shape {feature.get('shape')}, and no file shows the right one.", "Correct it.")
        if is_camera:
            features.cameras[name] = (size[0], size[1])
            features.videos |= {name} if dtype == "video" else set()
        else:
            features.columns[name] = ColumnSpec(() if size == (1,) else size, dtype)
            if len(names := _flat_names(feature.get("names"))) == _width(size):
                features.names[name] = names
    return features


def rate_of(timestamps: np.ndarray | None) -> float | None:
    period = float(np.median(np.diff(timestamps))) if timestamps is not None and len(timestamps) > 1 else 0
    return round(1 / period, 2) if period > 0 else None


def _declared_shape(feature: Mapping[str, Any]) -> tuple[int, ...] | None:
    shape = feature.get("shape")
    sizes = [whole_number(size) for size in (shape if isinstance(shape, list) else [shape])]
    return None if None in sizes else tuple(size or 0 for size in sizes)


def _width(shape: tuple[int, ...] | None) -> int | None:
    return None if shape is None else math.prod(shape)


def _picture_size(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if shape is None or len(shape) < 2:
        return None
    return shape[1:3] if len(shape) > 2 and shape[0] <= 4 < shape[-1] else shape[:2]


def _holds_depth(name: str, feature: Mapping[str, Any], shape: tuple[int, ...] | None) -> bool:
    details = [each for key in ("info", "video_info") if isinstance(each := feature.get(key), dict)]
    if any(each.get("is_depth_map") or each.get("video.is_depth_map") for each in details):
        return True
    return is_depth(name) and shape is not None and (len(shape) == 2 or 1 in shape)


def _flat_names(names: Any) -> tuple[str, ...]:
    """Names come as a list, a list of lists, or a map such as {"motors": [...]} or {"x": 0, "y": 1}."""
    if isinstance(names, dict):
        by_place = all(type(place) is int for place in names.values())
        names = sorted(names, key=names.__getitem__) if by_place else list(names.values())
    if isinstance(names, list):
        return tuple(name for part in names for name in _flat_names(part))
    return (names,) if isinstance(names, str) else ()
