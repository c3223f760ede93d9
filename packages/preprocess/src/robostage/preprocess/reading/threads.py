"""Many producers on threads, one consumer, and a bound on what waits between them."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any


class _Abandoned(BaseException):
    """Unwinds a producer whose consumer has gone."""


@dataclass(frozen=True)
class _Exit:
    error: BaseException | None


def merge[Item, Piece](
    produce: Callable[[Item, Callable[[Piece], None]], None], items: Iterable[Item], *, workers: int, ahead: int
) -> Generator[Piece]:
    """Run `produce(item, emit)` for each item on `workers` threads, and yield what they emit as it comes.

    One item's pieces keep their order. `emit` waits while `ahead` pieces do, so memory does not grow with an item's
    size, as it would in a map. Closing the generator stops the threads and waits for them.
    """
    pieces: queue.Queue[Any] = queue.Queue(ahead)
    remaining: queue.SimpleQueue[Item] = queue.SimpleQueue()
    for item in items:
        remaining.put(item)
    closed = threading.Event()

    def emit(piece: Piece) -> None:
        if closed.is_set():
            raise _Abandoned
        pieces.put(piece)

    def work() -> None:
        error = None
        try:
            while not closed.is_set():
                try:
                    item = remaining.get_nowait()
                except queue.Empty:
                    break
                produce(item, emit)
        except BaseException as caught:
            error = caught
        pieces.put(_Exit(error))

    for _ in range(workers):
        threading.Thread(target=work, name="robostage-reader", daemon=True).start()
    running = workers
    try:
        while running:
            piece = pieces.get()
            if not isinstance(piece, _Exit):
                yield piece
                continue
            running -= 1
            if piece.error is not None:
                raise piece.error
    finally:
        closed.set()
        while running:
            running -= isinstance(pieces.get(), _Exit)
