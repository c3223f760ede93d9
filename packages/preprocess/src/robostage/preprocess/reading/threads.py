"""Decoding episodes on several threads for one consumer, in bounded memory."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any


class _Abandoned(BaseException):
    """Raised in a producer to stop it, once the generator has been closed."""


@dataclass(frozen=True)
class _Exit:
    error: BaseException | None


def interleave[Item, Chunk](
    produce: Callable[[Item, Callable[[Chunk], None]], None], items: Sequence[Item], *, workers: int, ahead: int
) -> Generator[Chunk]:
    """Run `produce(item, emit)` for each item on `workers` threads, and yield what they emit as it comes.

    One item's chunks keep their order. `emit` blocks while `ahead` chunks are waiting, so memory does not grow with the
    length of an episode. Closing the generator stops the threads and waits for them.
    """
    chunks: queue.Queue[Any] = queue.Queue(ahead)
    remaining = iter(items)  # shared by the threads, each of which takes the next item
    closed = threading.Event()

    def emit(chunk: Chunk) -> None:
        if closed.is_set():
            raise _Abandoned
        chunks.put(chunk)

    def work() -> None:
        error = None
        try:
            for item in remaining:
                produce(item, emit)
        except BaseException as caught:
            error = caught
        chunks.put(_Exit(error))

    for _ in range(workers):
        threading.Thread(target=work, name="robostage-reader", daemon=True).start()
    running = workers
    try:
        while running:
            chunk = chunks.get()
            if not isinstance(chunk, _Exit):
                yield chunk
                continue
            running -= 1
            if chunk.error is not None:
                raise chunk.error
    finally:
        closed.set()
        while running:
            if isinstance(chunks.get(), _Exit):
                running -= 1
