"""One pass over a dataset before work is paid for: some columns of every episode, and a check of every camera.

It decodes no video. A large dataset is shared among processes, and its result is cached until one of its files changes.
"""

import contextlib
import gc
import itertools
import json
import multiprocessing
import sys
import warnings
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from robostage.core.cache import cache_folder, drop_unused, in_turn, load_arrays, save_arrays
from robostage.core.devices import usable_cores
from robostage.core.episodes import EpisodeSource, Note
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import fingerprint
from robostage.core.progress import Progress
from robostage.core.robot.recording import find_gaps, time_columns

_CACHE_VERSION = 2
_SCANS_KEPT = 4  # each holds all of a dataset's states and actions
_LARGE = 1000  # episodes; fewer are read in about a second
_BATCH = 500
_MOST_PROCESSES = 16


@dataclass
class Scan:
    """The episodes that could be read and have steps, in order. Each column is float32 (all their steps, width)."""

    numbers: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    pictures: list[int] = field(default_factory=list)  # a checksum of each episode's cameras
    gaps: list[Sequence[int]] = field(default_factory=list)  # each episode's rows that come after lost ones
    columns: list[np.ndarray] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # the other episodes, and what is wrong with each

    def as_arrays(self) -> dict[str, np.ndarray]:
        record = json.dumps([self.numbers, self.lengths, self.tasks, self.pictures, self.gaps, self.notes]).encode()
        return {"record": np.frombuffer(record, np.uint8), **{str(n): values for n, values in enumerate(self.columns)}}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        numbers, lengths, tasks, pictures, gaps, notes = json.loads(arrays.pop("record").tobytes())
        return cls(numbers, lengths, tasks, pictures, gaps, list(arrays.values()), [Note(*note) for note in notes])


def scan_dataset(source: EpisodeSource, columns: Sequence[str], cameras: Sequence[str]) -> Scan:
    source.expect_columns([*columns, *time_columns(source)])
    stamp = source.stamp() if len(source) >= _LARGE else None
    if stamp is None:
        scan = _scan(source, columns, cameras)
    else:
        name = fingerprint([_CACHE_VERSION, source.path, stamp, list(source.indices), columns, cameras])
        saved = cache_folder("scans") / f"{name}.npz"
        # Of the ranks that start together, one scans, and the others wait for its result.
        with contextlib.nullcontext() if saved.exists() else in_turn(saved.with_suffix(".lock")):
            arrays = load_arrays(saved)
            scan = Scan.from_arrays(arrays) if arrays else _scan(source, columns, cameras)
            if not arrays and not scan.faults:
                save_arrays(saved, scan.as_arrays())
                drop_unused(saved.parent, _SCANS_KEPT)
    for note in scan.notes:
        source.note(*note)
    source.expect_columns(())
    source.expect_lengths(dict(zip(scan.numbers, scan.lengths, strict=True)))
    return scan


def _scan(source: EpisodeSource, columns: Sequence[str], cameras: Sequence[str]) -> Scan:
    whole, pieces = Scan(), []
    with Progress("Checking", len(source), "episodes", enabled=len(source) >= _LARGE) as progress:
        batches = [range(start, min(start + _BATCH, len(source))) for start in range(0, len(source), _BATCH)]
        for batch, part in zip(batches, _scanned(_Job(source, columns, cameras), batches), strict=True):
            for name in ("numbers", "lengths", "tasks", "pictures", "gaps", "notes"):
                getattr(whole, name).extend(getattr(part, name))
            whole.faults |= part.faults
            pieces.append(part.columns)
            progress.advance(len(batch))
    whole.notes = list(dict.fromkeys(whole.notes))
    for _ in columns:  # one at a time, so that no more than one is in memory twice
        whole.columns.append(np.concatenate([piece.pop(0) for piece in pieces]))
    return whole


@dataclass(frozen=True)
class _Job:
    source: EpisodeSource
    columns: Sequence[str]
    cameras: Sequence[str]

    def __call__(self, positions: range) -> Scan:
        source, part = self.source, Scan()
        values: list[list[np.ndarray]] = [[np.empty((0, source.width(name)), np.float32)] for name in self.columns]
        for position in positions:
            episode = source[position]
            try:
                if not (length := episode.length):
                    continue
                own = [episode.column(name).reshape(length, -1) for name in self.columns]
                task, checksums = episode.task, [episode.probe_camera(camera) for camera in self.cameras]
                gaps = find_gaps(episode)
            except DatasetError as error:
                part.faults[episode.index] = error.problem
                continue
            part.numbers.append(episode.index)
            part.lengths.append(length)
            part.tasks.append(task)
            part.gaps.append(list(gaps))
            part.pictures.append(zlib.crc32(str(checksums).encode()))
            for pieces, piece in zip(values, own, strict=True):
                pieces.append(piece)
        with np.errstate(over="ignore"):
            part.columns = [np.concatenate(pieces, dtype=np.float32, casting="unsafe") for pieces in values]
        part.notes = list(itertools.chain(*source.notes.values()))
        return part


_inherited: list[_Job] = []  # a forked process has the open source already, which is slow to pickle


def _inherit(job: _Job) -> None:
    gc.freeze()  # otherwise each garbage collection would touch, and so copy, all of the parent's objects
    job.source.quiet = True
    _inherited.append(job)


def _in_process(positions: range) -> Scan:
    return _inherited[0](positions)


def _scanned(job: _Job, batches: Sequence[range]) -> Iterator[Scan]:
    processes = min(usable_cores(), _MOST_PROCESSES, len(batches) // 2)
    # Most of the time goes in Python, so threads would not help. Forking is safe only on Linux.
    if processes < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(job, batches)
        return
    first = job(batches[0])  # so that what the source loads on first use is loaded once, and inherited
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # the children use none of our threads
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(processes, context, initializer=_inherit, initargs=(job,))
        results = pool.map(_in_process, batches[1:])
    try:
        yield first
        yield from results
    finally:
        pool.shutdown(cancel_futures=True)
