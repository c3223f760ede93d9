"""The two tables in a LeRobot dataset's meta folder: its episodes and its tasks."""

import itertools
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core import limits
from robostage.core.errors import DatasetError
from robostage.core.files import read_json_lines
from robostage.core.readers.parquet import reading

_MEND = "Download or export that folder again, or correct the entry."


def whole_number(value: Any) -> int | None:
    """A count or an index, which pandas turns into a float where a column has a null. None for anything else."""
    if type(value) is int:
        return value if value >= 0 else None
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() else None
    return int(value) if isinstance(value, float) and value.is_integer() and value >= 0 else None


class EpisodeTable:
    """Kept by column, and each column is converted on first use, so that 100,000 episodes open in a moment."""

    def __init__(self, meta: Path, version: str) -> None:
        self._columns: dict[str, list[Any]] = {}
        self._tables: list[pa.Table] = []
        self._lines: list[dict[str, Any]] = []
        self._files = sorted(meta.glob("episodes/*/[!.]*.parquet")) if version == "v3.0" else []
        self.path = meta / ("episodes" if version == "v3.0" else "episodes.jsonl")
        for file in self._files:
            with reading(file), pq.ParquetFile(file) as parquet:
                count = sum(map(len, self._tables)) + parquet.metadata.num_rows
                limits.require_within(limits.EPISODES, count, "episodes", self.path)
                names = [name for name in parquet.schema_arrow.names if not name.startswith("stats/")]
                self._tables.append(parquet.read(names, use_threads=False))
        if version != "v3.0" and self.path.exists():
            self._lines = read_json_lines(self.path)
            if not all(type(line) is dict for line in self._lines):
                raise DatasetError(f"{self.path} has a line that is not a JSON object.", _MEND)
        numbers = [whole_number(value) for value in self.column("episode_index")]
        if None in numbers:
            raise DatasetError(f"Entry {numbers.index(None) + 1} of {self.path} has no valid episode_index.", _MEND)
        self.rows: dict[int, int] = dict(zip(numbers, itertools.count()))  # type: ignore[arg-type]
        if len(self.rows) < len(numbers):
            twice = next(number for row, number in enumerate(numbers) if self.rows[number or 0] != row)
            raise DatasetError(f"{self.path} lists episode {twice} more than once.", _MEND)

    def column(self, key: str) -> list[Any]:
        """A value for each entry, which is None where it has no such key."""
        if key not in self._columns:
            values = [line.get(key) for line in self._lines]
            for table in self._tables:
                column = table.column(key) if key in table.column_names else pa.chunked_array([pa.nulls(len(table))])
                is_plain = pa.types.is_primitive(column.type) and not column.null_count
                values += column.to_numpy().tolist() if is_plain else column.to_pylist()
            self._columns[key] = values
        return self._columns[key]

    def entry(self, row: int) -> dict[str, Any]:
        if self._lines:
            return self._lines[row]
        keys = dict.fromkeys(key for table in self._tables for key in table.column_names if "/" not in key)
        return {key: self.column(key)[row] for key in keys}

    def fault(self, episode: int, key: str, problem: str = "") -> DatasetError:
        """The error for a missing or wrong value that cannot be worked out from the data."""
        row, path = self.rows[episode], self.path
        if self._files:
            ends = itertools.accumulate(map(len, self._tables))
            path = next(file for file, end in zip(self._files, ends, strict=True) if row < end)
        value = self.column(key)[row]
        problem = problem or ("is null or absent" if value is None or value != value else f"is {value!r}")
        return DatasetError(
            f"In {path}, {key!r} of episode {episode} {problem}.", "Correct that entry, or leave the episode out."
        )


def read_tasks(meta: Path) -> tuple[Path, dict[int, str]]:
    """The task table's file, and its texts by `task_index`. There are none if the file is absent."""
    path, pairs = meta / "tasks.parquet", []
    if path.exists():
        with reading(path), pq.ParquetFile(path) as file:
            columns = file.read(use_threads=False).to_pydict()
        # The texts are pandas' index, which older versions of lerobot left unnamed.
        texts = [values for key, values in columns.items() if any(isinstance(value, str) for value in values)]
        chosen = columns["task"] if columns.get("task") in texts else texts[0] if texts else []
        pairs = list(zip(columns.get("task_index") or range(len(chosen)), chosen, strict=False))
    elif (meta / "tasks.jsonl").exists():
        path = meta / "tasks.jsonl"
        lines = [line for line in read_json_lines(path) if isinstance(line, dict)]
        pairs = [(line.get("task_index"), line.get("task")) for line in lines]
    tasks: dict[int, str] = {}
    for value, text in pairs:
        number = whole_number(value)
        if number is not None and isinstance(text, str) and tasks.setdefault(number, text) != text:
            raise DatasetError(f"{path} gives task_index {number} two texts: {tasks[number]!r}, {text!r}.", _MEND)
    return path, tasks
