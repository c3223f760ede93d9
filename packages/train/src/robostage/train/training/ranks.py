"""The ranks of a training run: sums across them, and what they know of the launcher that started them."""

import gc
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from robostage.core.devices import usable_cores
from robostage.core.distributed import DistributedContext, leave_process_group

# The other ranks wait in a collective while rank 0 finishes a save, which is slow on a busy network disk.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_CONNECT_TIMEOUT = timedelta(minutes=1)


class Ranks(DistributedContext):
    def __init__(self, device: str) -> None:
        super().__init__(device, _COLLECTIVE_TIMEOUT, exit_on_error=True)
        self._launcher = os.getppid() if dist.is_torchelastic_launched() else None
        self._cpu_group = self._join_on_cpus() if self.world_size > 1 and self.device.type == "cuda" else None

    def _join_on_cpus(self) -> dist.ProcessGroup | None:
        """A gloo group beside NCCL's, through which the ranks agree on stopping without waiting for their GPUs."""
        group = None
        try:
            group = dist.new_group(backend="gloo", timeout=_CONNECT_TIMEOUT)
        except RuntimeError:  # gloo finds the nodes by host name, which some clusters resolve to loopback
            self.say("Warning: gloo cannot connect the ranks, so each step waits for the GPU. Set GLOO_SOCKET_IFNAME.")
        return group if all(self.gather(group is not None)) else None

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.world_size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one collective."""
        if tensors:
            joined = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(joined.div_(self.world_size))
            means = joined.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), [mean.view_as(x) for mean, x in zip(means, tensors, strict=True)])

    def largest(self, values: Sequence[int]) -> list[int]:
        """The maximum of each number over the ranks."""
        if self.world_size == 1:
            return list(values)
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, _COLLECTIVE_TIMEOUT  # type: ignore[assignment]
        tensor = torch.tensor(values, device="cpu" if self._cpu_group else self.device)
        (self._cpu_group or dist.group.WORLD).allreduce([tensor], options).wait()  # type: ignore[union-attr]
        return tensor.tolist()

    def launch_ids(self) -> list[str]:
        """A name for each node's launch, which stays the same when it restarts its workers. Empty with no launcher."""
        name = os.environ.get("ROBOSTAGE_LAUNCH_ID")
        if not name and self._launcher is not None:
            name = f"{socket.gethostname()}:{self._launcher}:{psutil.Process(self._launcher).create_time():.0f}"
        return sorted({name for name in self.gather(name) if name})

    def is_restart(self) -> bool:
        counts = [os.environ.get(name) or "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")]
        return any(self.gather(counts != ["0", "0"]))

    @property
    def orphaned(self) -> bool:
        """Whether torchrun has been killed. Its workers are in sessions of their own, so no signal tells them."""
        return self._launcher is not None and os.getppid() != self._launcher


@contextmanager
def joined_ranks(device: str) -> Iterator[Ranks]:
    """Join the processes that torchrun started, if it did, on "cpu" or "cuda"."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    callers_group = dist.is_initialized()
    ranks = Ranks(device)
    yield ranks
    if ranks.world_size > 1 and not callers_group:
        # DDP must be freed before the process group. As the group's last owner it would join gloo's threads while
        # holding the GIL, which one of them may be waiting for, and this process would never exit.
        gc.collect()
        leave_process_group()
