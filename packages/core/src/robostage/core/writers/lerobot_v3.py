"""The files of a LeRobot v3.0 dataset. A shard is one data file, with one video a camera and one file of episodes."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core.files import atomic_file, write_json
from robostage.core.readers.parquet import as_numbers, reading

CHUNK_FILES = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
PICTURE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NUMBERS_FOR_QUANTILES = 1 << 24


def shard_place(shard: int) -> dict[str, int]:
    return {"chunk_index": shard // CHUNK_FILES, "file_index": shard % CHUNK_FILES}


def column_array(values: np.ndarray) -> pa.Array:
    """One number a row for a width of 1, and otherwise lists, nested as deep as a step has dimensions."""
    array, shape = pa.array(values.ravel()), values.shape[1:]
    if len(shape) == 1 and shape != (1,):
        return pa.FixedSizeListArray.from_arrays(array, shape[0])
    for size in reversed(shape if len(shape) > 1 else ()):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def write_table(path: Path, table: pa.Table) -> None:
    with atomic_file(path) as partial:
        pq.write_table(table, partial)


def write_tasks(root: Path, tasks: Sequence[str]) -> None:
    """lerobot reads this with pandas, and needs the texts as its index."""
    table = pa.table({"task_index": pa.array(range(len(tasks)), pa.int64()), "task": pa.array(tasks, pa.string())})
    kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, (kind, dtype) in kinds.items()
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    write_table(root / "meta/tasks.parquet", table.replace_schema_metadata({"pandas": json.dumps(pandas)}))


def write_statistics(
    root: Path, shards: int, frames: int, features: Mapping[str, Any], pixels: Mapping[str, np.ndarray]
) -> None:
    """meta/stats.json, by which lerobot's policies normalise. `pixels` has a sample, as (N, 3), of each camera."""
    files = [root / DATA_PATH.format(**shard_place(shard)) for shard in range(shards)]
    found = {}
    for name, feature in features.items():
        if name in pixels:
            found[name] = picture_statistics(pixels[name])
        else:
            stride = 1 + frames * math.prod(feature["shape"]) // _NUMBERS_FOR_QUANTILES
            found[name] = statistics(_column_blocks(files, name), stride, feature["shape"])
    write_json(root / "meta/stats.json", found)


def _column_blocks(files: Sequence[Path], name: str) -> Iterable[np.ndarray]:
    for path in files:
        with reading(path), pq.ParquetFile(path) as file:
            for batch in file.iter_batches(4096, columns=[name], use_threads=False):
                if (numbers := as_numbers(batch.column(name))) is not None:
                    yield numbers


def picture_statistics(pixels: np.ndarray) -> dict[str, Any]:
    return statistics([pixels / 255], 1, (3, 1, 1))


def statistics(blocks: Iterable[np.ndarray], stride: int, shape: Sequence[int]) -> dict[str, Any]:
    """Of the finite values in blocks of rows. They are exact, but for the quantiles, of every `stride`th row."""
    rows, width = 0, math.prod(shape)
    sample: list[np.ndarray] = []
    low, high, origin = np.full((3, width), np.nan)
    count, total, squares = np.zeros((3, width))
    for block in blocks:
        values = block.reshape(len(block), width).astype(np.float64)
        values[~np.isfinite(values)] = np.nan
        sample.append(values[-rows % stride :: stride].copy())
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
        origin = np.where(np.isnan(origin), low, origin)  # summing differences from it keeps the precision
        count, rows = count + np.isfinite(values).sum(axis=0), rows + len(values)
        total, squares = total + np.nansum(values - origin, 0), squares + np.nansum((values - origin) ** 2, 0)
    shift, kept = total / count.clip(min=1), np.concatenate(sample)
    found = {"min": low, "max": high, "mean": origin + shift}
    found["std"] = np.sqrt(np.maximum(squares / count.clip(min=1) - shift**2, 0))
    kept[:, np.isnan(kept).all(axis=0)] = 0
    quantile = np.nanquantile if np.isnan(kept).any() else np.quantile  # which is far quicker on a wide column
    found |= zip(_QUANTILES, quantile(kept, list(_QUANTILES.values()), axis=0), strict=True)
    return {name: np.nan_to_num(values).reshape(shape).tolist() for name, values in found.items()} | {"count": [rows]}
