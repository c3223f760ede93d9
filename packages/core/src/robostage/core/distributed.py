"""The ranks of one run, under torchrun or `accelerate launch`, and how they agree on a result or an error."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from robostage.core.devices import choose_device
from robostage.core.errors import RobostageError, SettingsError
from robostage.core.progress import say


def local_world_size() -> int:
    """The number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class DistributedContext:
    """This process's place among the ranks. With no launcher it is rank 0 of 1, and needs no process group.

    Every rank must call `gather`, `on_all` and `on_rank_0` in the same order.

    Args:
        device: "auto", "cpu", "cuda" or, for a single process, "cuda:N".
        timeout: How long a rank may wait for the others, if this has to create the process group.
        exit_on_error: Among several ranks, print a shared error once on each node and exit, in place of raising it.
    """

    def __init__(self, device: str, timeout: timedelta, *, exit_on_error: bool = False) -> None:
        self.device = choose_device(device)
        self.rank, self.local_rank, self.world_size = 0, 0, 1
        self._exit_on_error = exit_on_error
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self._join(timeout)
        elif self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # otherwise pinning memory would take some of GPU 0

    def _join(self, timeout: timedelta) -> None:
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        if self.device.type == "cuda":
            if self.device.index is not None or local_world_size() > torch.cuda.device_count():
                raise SettingsError(
                    f"{local_world_size()} processes cannot each have a GPU of their own with --device {self.device} "
                    f"and {torch.cuda.device_count()} GPUs.",
                    "Start one process for each GPU, and choose GPUs with CUDA_VISIBLE_DEVICES.",
                )
            self.device = torch.device("cuda", self.local_rank)
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=timeout)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    @property
    def is_rank_0(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        """Print `message` on rank 0 only."""
        if self.is_rank_0:
            say(message)

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_all[Value](self, work: Callable[[], Value]) -> Value:
        """Run `work` on every rank. A user's error on any rank is raised on all, so that none is left waiting."""
        error: Exception | None = None
        try:
            result = work()
        except (RobostageError, OSError) as caught:
            error = caught
        failures = [(rank, failure) for rank, failure in enumerate(self.gather(error)) if failure is not None]
        if not failures:
            return result
        rank, failure = failures[0]
        if self.world_size == 1 or not self._exit_on_error:
            raise error if error and rank == self.rank else failure
        if self.local_rank == 0:
            say(f"Error{f' on rank {rank}' if rank else ''}: {failure}")
        self.gather(None)  # torchrun kills all ranks once one exits, so none may exit before the message is out
        raise SystemExit(1)

    def on_rank_0[Value](self, work: Callable[[], Value]) -> Value:
        """Run `work` on rank 0 alone, and give its result or its error to every rank."""
        result: Any = self.on_all(lambda: work() if self.is_rank_0 else None)
        return self.gather(result)[0]


def leave_process_group() -> bool:
    """Destroy the process group, if there is one, and return whether this process was rank 0."""
    if not (dist.is_available() and dist.is_initialized()):
        return True
    is_rank_0 = dist.get_rank() == 0
    dist.destroy_process_group()
    return is_rank_0
