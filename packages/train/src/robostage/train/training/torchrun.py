"""torchrun, with time for the workers to save: `python -m robostage.train.training.torchrun [torchrun's flags]`.

torchrun kills its workers 30 s after it is told to stop, has no flag to change that, and a full-size save takes
longer. This waits up to ROBOSTAGE_SAVE_SECONDS. After a worker has died, the others still get torchrun's own 30 s:
they have nothing to save, and waiting would only delay the restart.
"""

import logging
import os
import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from robostage.core.progress import say
from robostage.train.training.signals import STOP_SIGNALS

_DEFAULT_SAVE_SECONDS = 900


def _wait_for_saves(seconds: int) -> None:
    close = PContext.close

    def close_patiently(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        if isinstance(sys.exception(), SignalException):
            timeout = seconds
            # A scheduler signals every process and a parent passes it on, so one request arrives several times.
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
        close(self, death_sig, timeout)

    PContext.close = close_patiently  # type: ignore[method-assign]


def main() -> int:
    seconds = os.environ.get("ROBOSTAGE_SAVE_SECONDS") or str(_DEFAULT_SAVE_SECONDS)
    if not seconds.isdecimal():
        say(f"Error: ROBOSTAGE_SAVE_SECONDS is {seconds!r}. It must be a whole number of seconds.")
        return 2
    _wait_for_saves(int(seconds))
    # The workers say what went wrong. torchrun's account of the same event is pages of traceback.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        run.main()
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
