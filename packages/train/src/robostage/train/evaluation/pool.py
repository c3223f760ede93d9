"""Simulator processes that may die without taking the evaluation with them.

A job runs in a worker. When it needs the policy it asks the parent, which answers all waiting workers together, so one
copy of the model serves them all and no worker loads it.
"""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

from robostage.core.errors import RobostageError
from robostage.train.evaluation.simulator import Simulator, sim_package

type Ask = Callable[[Any], Any]
type Answer = Callable[[list[Any]], Sequence[Any]]

_SECONDS_TO_EXIT = 5
_MOST_CRASHES_IN_A_ROW = 20


class Job(Protocol):
    def run(self, simulator: Simulator, ask: Ask) -> Any: ...


@dataclass(frozen=True)
class Crash:
    """What a job gives when the simulator failed, which says nothing about the task."""

    cause: str


def run_jobs[J: Job](jobs: Sequence[J], workers: int, answer: Answer = list) -> Iterator[tuple[J, Any]]:
    """Each job with its result or `Crash`, as it finishes. With 0 workers they run in this process."""
    in_a_row = 0
    with closing(_run_in_workers(jobs, workers, answer) if workers else _run_here(jobs, answer)) as finished:
        for job, result in finished:
            yield job, result
            in_a_row = in_a_row + 1 if isinstance(result, Crash) else 0
            if in_a_row == _MOST_CRASHES_IN_A_ROW:
                raise RobostageError(
                    f"The simulator crashed in {in_a_row} episodes in a row. The last time: {result.cause}",
                    "Finished episodes are saved. Put that right, then run the same command again.",
                )


def _run_here[J: Job](jobs: Sequence[J], answer: Answer) -> Generator[tuple[J, Any]]:
    with Simulator() as simulator:
        for job in jobs:
            yield job, _attempt(job, simulator, lambda question: answer([question])[0])


def _run_in_workers[J: Job](jobs: Sequence[J], workers: int, answer: Answer) -> Generator[tuple[J, Any]]:
    waiting = deque(jobs)
    busy: dict[Connection, _Worker] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                worker = _Worker(waiting.popleft())
                busy[worker.pipe] = worker
            questions = {}
            for worker in [busy[pipe] for pipe in wait(list(busy))]:  # type: ignore[index]
                kind, message = worker.receive()
                if kind == "question":
                    questions[worker] = message
                elif kind != "ready":
                    job = worker.job
                    if kind == "result" and waiting:
                        worker.assign(waiting.popleft())
                    else:
                        busy.pop(worker.pipe).dismiss()
                    yield job, message
            if questions:
                for worker, reply in zip(questions, answer(list(questions.values())), strict=True):
                    worker.send(reply)
    finally:
        for worker in busy.values():
            worker.dismiss(patience=0)


class _Worker:
    def __init__(self, job: Any) -> None:
        # Neither OpenGL nor CUDA survives a fork.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()
        self.job = job
        self._started = False

    def assign(self, job: Any) -> None:
        self.job = job
        self.send(job)

    def send(self, message: Any) -> None:
        try:
            self.pipe.send(message)
        except OSError:
            return  # it has died, which the next `receive` reports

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

    def dismiss(self, patience: float = _SECONDS_TO_EXIT) -> None:
        self.pipe.close()
        self._process.join(patience)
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


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def ask(question: Any) -> Any:
        pipe.send(("question", question))
        return pipe.recv()

    try:
        with Simulator() as simulator:
            pipe.send(("ready", None))
            while True:
                job = pipe.recv()
                try:
                    pipe.send(("result", _attempt(job, simulator, ask)))
                except (RobostageError, OSError) as error:
                    pipe.send(("error", error))
    except (EOFError, ConnectionError):
        return  # the parent has finished, or died


class _NotTheSimulator(BaseException):
    """Carries a fault of the policy, or of the line to it, past the handler for the simulator's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _attempt(job: Job, simulator: Simulator, ask: Ask) -> Any:
    def ask_apart(question: Any) -> Any:
        try:
            return ask(question)
        except Exception as error:
            raise _NotTheSimulator(error) from None

    try:
        return job.run(simulator, ask_apart)
    except _NotTheSimulator as carrier:
        raise carrier.error from None
    except sim_package().SimulatorError as error:
        return Crash(str(error))
    except (RobostageError, OSError):
        raise  # the user's to put right, and the same for every job
    except Exception as error:
        simulator.close()
        return Crash(f"{type(error).__name__}: {error}")
