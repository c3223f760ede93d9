"""A cache whose memory is bounded in bytes."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any


class BoundedCache:
    """Keeps the most recently used values, each with an `nbytes`, up to `limit` bytes and always the latest.

    Make these at module level: each process then has its own, and none travels in a pickle.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # another thread may have held the lock

    def _reset(self) -> None:
        self._values: OrderedDict[Hashable, Any] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get[Value](self, key: Hashable, load: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value: Any = load()
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._bytes += value.nbytes
            while self._bytes > self._limit and len(self._values) > 1:
                self._bytes -= self._values.popitem(last=False)[1].nbytes
        return value
