"""A pool of simulator processes that share one policy, and that may die without stopping the others.

A job in a worker sends its requests for the policy to the parent, which answers all waiting workers in one batch.
`concurrent.futures` has no such channel, and abandons every job when one process dies.
"""

import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

from robostage.core.errors import RobostageError

type Infer = Callable[[Any], Any]
type InferBatch = Callable[[list[Any]], Sequence[Any]]

_SECONDS_TO_EXIT = 5
_MAX_CRASHES_IN_A_ROW = 20


class EnvCache:
    """Keeps the last environment for the next job. One is enough, as jobs are ordered by task."""

    def __init__(self) -> None:
        self._open: dict[Any, Any] = {}

    def get(self, task: Any) -> Any:
        if task not in self._open:
            self.close()
            self._open[task] = task.open()
        return self._open[task]

    def close(self) -> None:
        if self._open:
            self._open.popitem()[1].close()


def is_physics_failure(error: Exception) -> bool:
    sim = sys.modules.get("robostage.sim")  # it is optional, and whoever raises its error has imported it
    return sim is not None and isinstance(error, sim.SimulatorError)


class Job(Protocol):
    def run(self, envs: EnvCache, infer: Infer) -> Any: ...


@dataclass(frozen=True)
class Crash:
    """A job's result when the simulator failed, which is neither a success nor a failure of the task."""

    cause: str


def run_jobs[J: Job](jobs: Sequence[J], workers: int, infer_batch: InferBatch = list) -> Generator[tuple[J, Any]]:
    """Each job with its result or `Crash`, as it finishes. With 0 workers they run in this process."""
    in_a_row = 0
    with closing(_run_in_workers(jobs, workers, infer_batch) if workers else _run_here(jobs, infer_batch)) as finished:
        for job, result in finished:
            yield job, result
            in_a_row = in_a_row + 1 if isinstance(result, Crash) else 0
            if in_a_row == _MAX_CRASHES_IN_A_ROW:
                raise RobostageError(
                    f"The simulator crashed in {in_a_row} episodes in a row. The last time: {result.cause}",
                    "Finished episodes are saved. Put that right, then run the same command again.",
                )


def _run_here[J: Job](jobs: Sequence[J], infer_batch: InferBatch) -> Generator[tuple[J, Any]]:
    with closing(EnvCache()) as envs:
        for job in jobs:
            yield job, _run_job(job, envs, lambda request: infer_batch([request])[0])


def _run_in_workers[J: Job](jobs: Sequence[J], workers: int, infer_batch: InferBatch) -> Generator[tuple[J, Any]]:
    waiting = deque(jobs)
    busy: dict[Any, _Worker] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                worker = _Worker(waiting.popleft())
                busy[worker.pipe] = worker
            requests = {}
            for worker in [busy[pipe] for pipe in wait(list(busy))]:
                kind, message = worker.receive()
                if kind == "request":
                    requests[worker] = message
                elif kind != "ready":
                    job = worker.job
                    if kind == "result" and waiting:
                        worker.job = waiting.popleft()
                        worker.send(worker.job)
                    else:
                        busy.pop(worker.pipe).stop()
                    yield job, message
            if requests:
                for worker, reply in zip(requests, infer_batch(list(requests.values())), strict=True):
                    worker.send(reply)
    finally:
        for worker in busy.values():
            worker.stop(timeout=0)


class _Worker:
    def __init__(self, job: Any) -> None:
        context = multiprocessing.get_context("spawn")  # neither OpenGL nor CUDA survives a fork
        self.pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_work, args=(child_pipe,), daemon=True)
        self._process.start()
        child_pipe.close()
        self.job, self._started = job, False

    def send(self, message: Any) -> None:
        with suppress(OSError):  # the process has died, which the next `receive` reports
            self.pipe.send(message)

    def receive(self) -> tuple[str, Any]:
        try:
            kind, message = self.pipe.recv()
        except (EOFError, OSError):
            return "death", self._death()
        if kind == "error":
            raise message
        if kind == "ready":
            self._started = True
            self.send(self.job)
        return kind, message

    def stop(self, timeout: float = _SECONDS_TO_EXIT) -> None:
        self.pipe.close()
        self._process.join(timeout)
        self._process.kill()
        self._process.join()

    def _death(self) -> Crash:
        self._process.join(_SECONDS_TO_EXIT)
        code = self._process.exitcode or 0
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        if not self._started:
            raise RobostageError(
                f"A simulator process {how} before it could start work.",
                'In a script, call robostage under `if __name__ == "__main__":`. Or use no workers (--workers 0).',
            )
        return Crash(f"The simulator's process {how}.")


def _work(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C

    def infer(request: Any) -> Any:
        pipe.send(("request", request))
        return pipe.recv()

    # The pipe closes when the parent has finished or died.
    with suppress(EOFError, ConnectionError), closing(EnvCache()) as envs:
        pipe.send(("ready", None))
        while True:
            job = pipe.recv()
            try:
                pipe.send(("result", _run_job(job, envs, infer)))
            except (RobostageError, OSError) as error:
                pipe.send(("error", error))


def _run_job(job: Job, envs: EnvCache, infer: Infer) -> Any:
    """The job's result, or a `Crash`. The policy's errors and the user's would spoil every job, so are raised."""
    in_policy = False

    def watched_infer(request: Any) -> Any:
        nonlocal in_policy
        in_policy = True
        reply = infer(request)
        in_policy = False
        return reply

    try:
        return job.run(envs, watched_infer)
    except Exception as error:
        if is_physics_failure(error):
            return Crash(str(error))
        if in_policy or isinstance(error, RobostageError | OSError):
            raise
        envs.close()
        return Crash(f"{type(error).__name__}: {error}")
