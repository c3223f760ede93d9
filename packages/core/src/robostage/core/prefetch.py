"""Computing the next items of a sequence on threads while the current one is in use."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, workers: int = 1, ahead: int = 2
) -> Generator[Result, None, None]:
    """`map(function, items)` on threads, in order, with at most `ahead` results beyond the one in use.

    An exception from `function` is raised where its result would have been.
    """
    pool = ThreadPoolExecutor(max(1, workers))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
