"""Copies a LeRobot dataset file by file, in its own version, with more columns in its data files."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file, write_json
from robostage.core.readers.lerobot import LeRobotEpisode, LeRobotSource
from robostage.core.readers.parquet import reading
from robostage.core.writers.lerobot_v3 import column_array

INFO_FILE = Path("meta/info.json")
_MAX_ROWS = 1000  # in a row group; a reader loads a whole one to get a row


def data_files(source: LeRobotSource) -> dict[Path, list[int]]:
    """Each data file, relative to the dataset, with the numbers of its episodes."""
    files: dict[Path, list[int]] = {}
    for index in source.indices:
        path = Path(os.path.relpath(LeRobotEpisode(source, index).data_file(), source.path))
        if ".." in path.parts:
            raise DatasetError(
                f"The data_path in {source.path / INFO_FILE} leads outside the dataset, so it cannot be copied.",
                "Move the data files into the dataset's folder, and correct data_path.",
            )
        files.setdefault(path, []).append(index)
    return files


def other_files(source: LeRobotSource, rewritten: set[Path]) -> list[Path]:
    """The files not in `rewritten`. It follows links, and skips hidden names such as .git and the Hub's .cache."""
    found = []
    for folder, subfolders, names in os.walk(source.path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(folder, name).relative_to(source.path) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path not in rewritten and (source.path / path).is_file())


def write_with_columns(
    source: LeRobotSource,
    indices: Sequence[int],
    target: Path,
    columns_of: Callable[[int], Mapping[str, np.ndarray]],
) -> None:
    """Write the data file of these episodes to `target`, with `columns_of(episode)` added, a row group at a time."""
    episodes = sorted((LeRobotEpisode(source, index) for index in indices), key=lambda episode: episode.rows.start)
    path = episodes[0].data_file()
    columns_of = functools.lru_cache(maxsize=1)(columns_of)
    with atomic_file(target) as partial, ExitStack() as stack:
        writer, first = None, 0
        for table in _tables(path):
            stop = first + len(table)
            spans = [
                (episode.index, slice(max(first - episode.rows.start, 0), stop - episode.rows.start))
                for episode in episodes
                if episode.rows.start < stop and first < episode.rows.stop
            ]
            parts = [{name: values[rows] for name, values in columns_of(index).items()} for index, rows in spans]
            if sum(len(next(iter(part.values()))) for part in parts) != len(table):
                raise DatasetError(
                    f"{path} has rows of episodes that the metadata does not list.", "Export the dataset again."
                )
            kept = [name for name in table.column_names if name not in parts[0]]
            table = table.select(kept)
            for name in parts[0]:
                table = table.append_column(name, column_array(np.concatenate([part[name] for part in parts])))
            writer = writer or stack.enter_context(
                pq.ParquetWriter(partial, table.schema, compression="zstd", use_dictionary=kept)
            )
            writer.write_table(table)
            first = stop


def write_info(source: LeRobotSource, out: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write info.json, without which no reader takes the folder for a dataset."""
    added = {
        name: {"dtype": values.dtype.name, "shape": list(values.shape[1:]), "names": None}
        for name, values in columns.items()
    }
    write_json(out / INFO_FILE, {**source.info, "features": {**source.info["features"], **added}})


def _tables(path: Path) -> Iterator[pa.Table]:
    with reading(path), pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_MAX_ROWS, row_groups=[group], use_threads=False):
                yield pa.Table.from_batches([batch])
