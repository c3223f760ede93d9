"""Requests to stop, kept until the work reaches a point where nothing is lost."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# Holds the id of the process that started torchrun. If that process ends, even by a kill, torchrun stops too.
PARENT_VARIABLE = "ROBOSTAGE_PARENT"


@dataclass
class StopRequest:
    """`number` is the first signal that arrived, or 0."""

    number: int = 0


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Within the block, a signal to stop is only recorded. A second Ctrl-C does interrupt."""
    request = StopRequest()

    def record(number: int, frame: object) -> None:
        if number == request.number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = request.number or number

    # Only the main thread may set handlers. What `nohup` or a shell's `&` ignores stays ignored.
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in STOP_SIGNALS if on_main_thread and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
