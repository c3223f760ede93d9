"""The processes of one run, and the few things that they agree on."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object

from robostage.core.devices import usable_cores
from robostage.core.errors import RobostageError, SettingsError
from robostage.core.progress import say

# The others wait in a collective while the lead finishes a save, which is slow on a busy network disk.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class World:
    """One process's view of the run. Every process must call the methods below in the same order."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.rank: int = accelerator.process_index
        self.size: int = accelerator.num_processes
        self.is_lead = self.rank == 0
        self._launcher = os.getppid() if torch.distributed.is_torchelastic_launched() else None

    def say(self, message: str) -> None:
        if self.is_lead:
            say(message)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return self.accelerator.reduce(values.to(self.device), "sum")

    def gather[T](self, value: T) -> list[T]:
        return gather_object([value])

    def agree[T](self, work: Callable[[], T]) -> T:
        """Run `work` in every process. If it meets a user's error in any, all exit, with one message on each node."""
        error: Exception | None = None
        try:
            result = work()
        except (RobostageError, OSError) as caught:
            error = caught
        errors = [(rank, error) for rank, error in enumerate(self.gather(error)) if error is not None]
        if not errors:
            return result
        rank, error = errors[0]
        if self.size == 1:
            raise error
        # torchrun ends the others as soon as one exits, so the message has to be out before any does.
        if self.accelerator.is_local_main_process:
            say(f"Error{f' on rank {rank}' if rank else ''}: {error}")
        self.gather(None)
        raise SystemExit(1)

    def on_lead[T](self, work: Callable[[], T]) -> T:
        """Run `work` in the lead process alone, and give its result, or its failure, to all."""
        return self.gather(self.agree(lambda: work() if self.is_lead else None))[0]  # type: ignore[return-value]

    def launch_ids(self) -> list[str]:
        """A name for each node's launch that its restarts share; none, where nothing restarts this process."""
        name = os.environ.get("ROBOSTAGE_LAUNCH_ID")
        if not name and self._launcher is not None:
            name = f"{socket.gethostname()}:{self._launcher}:{psutil.Process(self._launcher).create_time():.0f}"
        return sorted({name for name in self.gather(name) if name})

    def is_restart(self) -> bool:
        counts = [os.environ.get(name) or "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")]
        return any(self.gather(counts != ["0", "0"]))

    @property
    def orphaned(self) -> bool:
        """Whether torchrun has been killed. Its workers have sessions of their own, so nothing else tells them."""
        return self._launcher is not None and os.getppid() != self._launcher


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextmanager
def joined_world(device: str) -> Iterator[World]:
    """Join the processes that torchrun started, if it did, on "cpu" or "cuda"."""
    if device == "cuda" and local_processes() > torch.cuda.device_count():
        raise SettingsError(
            f"{local_processes()} processes were started on a node that shows {torch.cuda.device_count()} GPUs.",
            "Lower --num-gpus or NGPU, or check CUDA_VISIBLE_DEVICES.",
        )
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if not several:
        # accelerate would take it for a distributed run, and wrap the only process in DDP.
        os.environ.pop("LOCAL_RANK", None)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    handlers = [DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)]
    if several:
        backend = "nccl" if device == "cuda" else "gloo"
        handlers.append(InitProcessGroupKwargs(backend=backend, timeout=_COLLECTIVE_TIMEOUT))
    callers_group = torch.distributed.is_initialized()
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="no", kwargs_handlers=handlers)
    try:
        yield World(accelerator)
        if several and not callers_group:
            # DDP must go before the process group. As the group's last owner it would join gloo's threads while
            # holding the GIL, which one of them may be waiting for, and this process would never exit.
            accelerator.free_memory()
            accelerator.end_training()
    finally:
        # accelerate keeps its device in a global, which would bind the next run in this process.
        AcceleratorState._reset_state(reset_partial_state=True)
