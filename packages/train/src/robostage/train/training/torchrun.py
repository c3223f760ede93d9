"""torchrun, with time for the workers to save: `python -m robostage.train.training.torchrun [torchrun's flags]`.

torchrun kills its workers 30 s after it is told to stop, and a full-size save takes longer. So this takes the stop
signals itself, passes them to the workers, and lets torchrun shut down only once they have exited or
ROBOSTAGE_SAVE_SECONDS have passed.
"""

import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from typing import NoReturn

import psutil
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from robostage.core.progress import say
from robostage.train.training.signals import PARENT_VARIABLE, STOP_SIGNALS

_DEFAULT_SAVE_SECONDS = 900
_POLL_SECONDS = 0.1


def _stop_once_saved(seconds: int, number: int, frame: object) -> NoReturn:
    # A scheduler signals every process and a parent passes it on, so one request arrives several times.
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    workers, deadline = psutil.Process().children(), time.monotonic() + seconds
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.send_signal(number)
    for worker in workers:
        # `wait` would take the exit status, which torchrun has yet to read.
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    raise SignalException(f"Stopped by signal {number}", signal.Signals(number))


def _stop_without(parent: int) -> None:
    """A sweep that is killed can pass on no signal, and its training would otherwise run on unseen."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    seconds = os.environ.get("ROBOSTAGE_SAVE_SECONDS") or str(_DEFAULT_SAVE_SECONDS)
    if not seconds.isdecimal():
        say(f"Error: ROBOSTAGE_SAVE_SECONDS is {seconds!r}. It must be a whole number of seconds.")
        return 2
    for number in STOP_SIGNALS:
        signal.signal(number, functools.partial(_stop_once_saved, int(seconds)))
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        threading.Thread(target=_stop_without, args=(int(parent),), daemon=True).start()
    # The workers say what went wrong. torchrun's account of the same event is pages of traceback.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        run.main(["--signals-to-handle=SIGQUIT", *sys.argv[1:]])
    except SignalException as stop:
        return 128 + stop.sigval
    except RendezvousError as error:
        say(
            f"Error: the nodes could not meet, or have parted ({type(error).__name__}). If another node has failed, "
            "its log says why. Otherwise check that MASTER_ADDR, PORT and WORKER_NUM are the same on all nodes."
        )
        return 1
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            hint = " The system does that when memory runs out." if failure.exitcode == -signal.SIGKILL else ""
            say(f"Rank {rank} was ended by {failure.signal_name()}.{hint}")
        return max(failure.exitcode, 1)
    return 0


if __name__ == "__main__":
    sys.exit(main())
