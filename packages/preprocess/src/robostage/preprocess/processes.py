"""The processes of one run: one, or as many as `accelerate launch` started."""

import os
from collections.abc import Callable
from datetime import timedelta

import torch

from robostage.core.devices import choose_device, usable_cores
from robostage.core.errors import RobostageError, SettingsError

# Processes meet only at the start and the end, and one may finish hours before another.
_PATIENCE = timedelta(days=7)
_MAX_READERS = 8


class Processes:
    def __init__(self, device: str) -> None:
        self.device = choose_device(device)
        self.rank, self.count = 0, 1
        self._on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._join(device)
        elif self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # or pinning memory would claim some of GPU 0

    def _join(self, device: str) -> None:
        from accelerate import PartialState

        on_gpus = self.device.type == "cuda"
        if on_gpus and (":" in device or self._on_this_node > torch.cuda.device_count()):
            raise SettingsError(
                f"{self._on_this_node} processes cannot each have a GPU of their own with --device {device} and "
                f"{torch.cuda.device_count()} GPUs.",
                "Start one process for each GPU, and choose GPUs with CUDA_VISIBLE_DEVICES.",
            )
        state = PartialState(cpu=not on_gpus, timeout=_PATIENCE)
        self.rank, self.count = state.process_index, state.num_processes
        self.device = state.device if on_gpus else self.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def readers(self) -> int:
        """How many threads this process should decode on."""
        return max(1, min(_MAX_READERS, usable_cores() // self._on_this_node))

    def gather[Value](self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        from accelerate.utils import gather_object

        return gather_object([value])

    def each[Value](self, step: Callable[[], Value]) -> Value:
        """Run `step` in every process. If it fails in any, it fails in all, so none is left waiting."""
        try:
            value = step()
        except (RobostageError, OSError) as error:
            self.gather(error)
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure
        return value

    def on_main[Value](self, step: Callable[[], Value]) -> Value:
        """Run `step` in the first process, and give its result or its error to all."""
        return self.gather(self.each(step if self.is_main else lambda: None))[0]  # type: ignore[return-value]


def leave_group() -> bool:
    """End this process's part in an orderly way, and say whether it is the one to speak for all."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return True
    is_main = torch.distributed.get_rank() == 0
    torch.distributed.destroy_process_group()
    return is_main
