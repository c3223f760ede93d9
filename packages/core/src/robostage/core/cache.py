"""Caches: one in memory, bounded in bytes, and one on disk that processes and later runs share."""

import contextlib
import os
import threading
import time
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.files import atomic_file

FOLDER_VARIABLE = "ROBOSTAGE_CACHE"
_DAYS_KEPT = 30


class BoundedCache:
    """Keeps the most recently used values, each with an `nbytes`, up to `limit` bytes and always the latest.

    Make these at module level: each process then has its own, and none travels in a pickle.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # another thread may have held the lock

    def _reset(self) -> None:
        self._values: OrderedDict[Hashable, tuple[Any, int, Hashable]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get[Value](self, key: Hashable, load: Callable[[], Value], family: Hashable = None) -> Value:
        """Values of one `family` are read in turn, so they never evict each other: that would make every read miss."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key][0]
        value: Any = load()
        with self._lock:
            if key not in self._values:
                self._values[key] = (value, size := value.nbytes, family)
                self._bytes += size
            while self._bytes > self._limit:
                others = (old for old, kept in self._values.items() if family is None or kept[2] != family)
                if (oldest := next(others, key)) == key:
                    break
                self._bytes -= self._values.pop(oldest)[1]
        return value


def cache_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "robostage")
    return Path(os.environ.get(FOLDER_VARIABLE) or usual, name)


@contextlib.contextmanager
def in_turn(lock: Path) -> Iterator[None]:
    """One process at a time. With no cache folder, or no locks on its disk, each goes ahead by itself."""
    import filelock

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(lock))
        yield


def load_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """What `save_arrays` wrote, or None if it is absent or fails the archive's checksums."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return arrays


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """A cache that cannot be written, as on a full or read-only disk, costs only time."""
    with contextlib.suppress(OSError), atomic_file(path, durable=False) as partial:
        np.savez(partial, allow_pickle=False, **arrays)


def drop_unused(folder: Path, keep: int | None = None, pattern: str = "*.npz") -> None:
    """Delete the cached files that have not been used for a month, and all but the `keep` latest."""
    with contextlib.suppress(OSError):
        by_age = sorted(((file.stat().st_mtime, file) for file in folder.glob(pattern)), reverse=True)
        for place, (used, file) in enumerate(by_age):
            if used < time.time() - _DAYS_KEPT * 86400 or (keep is not None and place >= keep):
                file.unlink()
