"""Commands that are killed together with everything that they started."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_SECONDS_TO_DIE = 15
ROOT = Path(__file__).parents[2]
# `robostage train`, which finds its commands through entry points, and so only where the packages are installed.
TRAIN = (sys.executable, "-c", "from robostage.train.commands import group; group(prog_name='robostage train')")


@contextmanager
def started(command: Sequence[object], log: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` from the repository's root. What is left of it when the block ends gets SIGKILL."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            _kill_family(psutil.Process(process.pid))
        process.wait()


def _kill_family(parent: psutil.Process) -> None:
    """torchrun gives each worker a session of its own, so a signal to the process group would miss the trainer."""
    family = [parent]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.suspend()  # or it could start another child, or save when it sees its parent die
            family += process.children()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    # Whatever runs next needs their memory and their locks.
    deadline = time.monotonic() + _SECONDS_TO_DIE
    for process in family:
        with suppress(psutil.NoSuchProcess):
            while time.monotonic() < deadline and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(0.02)


def largest_resident_bytes(process: subprocess.Popen[bytes]) -> int:
    """The memory that the largest of `process` and its descendants holds now."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return max(each.memory_info().rss for each in (parent, *parent.children(recursive=True)))
    return 0
