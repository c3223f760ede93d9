"""What a run keeps in memory, and the search for the largest micro-batch that fits beside it."""

import math
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch

from robostage.core.devices import host_memory
from robostage.core.distributed import local_world_size
from robostage.core.errors import RobostageError, SettingsError
from robostage.train.configs import TrainConfig
from robostage.train.configs.options import RunOptions
from robostage.train.objectives import objective_class

_USABLE_SHARE = 0.92  # the rest is for communication buffers and fragmentation
# A step that takes less than this share of the memory leaves room to try one that takes much more.
_ROOMY_SHARE = 0.75
# Smaller micro-batches leave a GPU idle, which costs more than checkpointing's second forward pass.
_SMALLEST_EFFICIENT_MICRO_BATCH = 4
_WAYS_TO_SHRINK = "any of --trainable lora, --precision bfloat16 and --ema-decay 0"


@dataclass(frozen=True)
class StepPlan:
    """How a rank works through its share of a batch. No choice here changes the update, but for rounding."""

    micro_batch: int
    checkpointing: bool = False
    gather_once: bool = False
    """Whether FSDP keeps whole weights and gradients through a step, and so gathers and reduces them only once."""


@dataclass(frozen=True)
class Trial:
    """Bytes of a device that a trial step took at its peak, and that it still held with its gradients at the end."""

    peak: float
    held: float = 0.0


@dataclass(frozen=True)
class Footprint:
    """The sizes that follow from the parameters alone. `trained` and `frozen` are bytes, before any sharding."""

    parameters: int
    trained_parameters: int
    trained: int
    frozen: int
    ema: int
    reference: int = 0

    @classmethod
    def of(cls, model: torch.nn.Module, config: TrainConfig) -> Self:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        count, size = sum(weight.numel() for weight in trained), sum(weight.nbytes for weight in trained)
        return cls(
            parameters=sum(weight.numel() for weight in model.parameters()),
            trained_parameters=count,
            trained=size,
            frozen=sum(weight.nbytes for weight in model.parameters()) - size,
            ema=0 if config.ema_decay is None else 4 * count,
            reference=size if objective_class(config.objective_name).needs_reference else 0,
        )

    @property
    def resident(self) -> int:
        """Weights, gradients, AdamW's two moments, the EMA and any starting values."""
        return self.frozen + 4 * self.trained + self.ema + self.reference

    @property
    def weights_file(self) -> int:
        return self.ema or self.trained

    @property
    def state_file(self) -> int:
        return self.trained * (3 if self.ema else 2) + self.reference

    @property
    def gathered(self) -> int:
        """The most that `StepPlan.gather_once` adds: whole weights, and whole float32 gradients."""
        return self.frozen + self.trained + 4 * self.trained_parameters

    def describe(self) -> str:
        once = f"; {gigabytes(self.frozen)} of frozen weights are saved once" if self.frozen else ""
        return (
            f"Model: {self.parameters:,} parameters, {self.trained_parameters:,} of them trained\n"
            f"Each save: {gigabytes(self.weights_file)} of weights, and {gigabytes(self.state_file)} of training state "
            f"that only the newest keeps{once}"
        )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def device_memory(device: torch.device) -> int:
    """What this process can use of `device`: on a GPU, what the driver and other processes have left."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return host_memory() // local_world_size()


def measure_memory(device: torch.device, work: Callable[[], object]) -> Trial:
    """On a CPU, the peak is that of the whole process so far."""
    if device.type != "cuda":
        work()
        return Trial(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return Trial(torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device))


def require_room(footprint: Footprint, device: torch.device, capacity: int, shards: int) -> None:
    """Refuse, before the model is loaded, a run that cannot fit whatever its micro-batch."""
    if footprint.resident // shards > capacity:
        raise SettingsError(
            f"This run does not fit: its weights, gradients, AdamW and EMA take "
            f"{gigabytes(footprint.resident / shards)} of each device, which has {gigabytes(capacity)}.",
            f"Use more GPUs, or {_WAYS_TO_SHRINK}.",
        )
    saved = footprint.weights_file + footprint.state_file + (0 if device.type == "cpu" else footprint.frozen)
    if saved > (memory := host_memory()):
        raise SettingsError(
            f"A save passes through {gigabytes(saved)} of host memory, and this machine has {gigabytes(memory)}.",
            f"Ask for more memory, or use {_WAYS_TO_SHRINK}.",
        )


@contextmanager
def explained_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RobostageError(
            f"The GPU ran out of memory. torch says: {error}\n",
            "Check that nothing else uses it, then raise --gradient-accumulation or add --activation-checkpointing. "
            "Neither changes the result, and the run resumes from what it saved. "
            f"For a new run, use {_WAYS_TO_SHRINK}.",
        ) from error


def shard_count(config: TrainConfig, options: RunOptions, device: torch.device, world_size: int) -> int:
    # With most weights frozen there is little state to shard, and DDP never has to gather them.
    worth_it = device.type == "cuda" and config.model.is_large and config.trainable == "all"
    if options.strategy == "ddp" or (options.strategy == "auto" and not worth_it):
        return 1
    # Shard within a node, where the links are fast, and keep a replica on each node.
    per_node = local_world_size()
    return per_node if per_node > 1 and world_size % per_node == 0 else world_size


def micro_batch_sizes(share: int, accumulation: int | None) -> list[int]:
    """The sizes to choose from, smallest first, for a rank that has `share` samples a step."""
    if (accumulation or 1) > share:
        raise SettingsError(
            f"--gradient-accumulation is {accumulation}, and each process has {share} samples a step.",
            "Lower it, or raise --batch-size.",
        )
    return sorted({math.ceil(share / count) for count in ([accumulation] if accumulation else range(1, share + 1))})


def find_plan(
    trial: Callable[[StepPlan], Trial],
    sizes: list[int],
    capacity: int,
    *,
    checkpointing: bool | None,
    gathered: int | None,
    can_overflow: bool,
) -> tuple[StepPlan, Trial]:
    """Try steps from the most frugal one up, and return the quickest that fits, with what it took.

    Args:
        checkpointing: None leaves the choice to the search.
        gathered: The bytes that `gather_once` would add, or None if it is not to be tried.
        can_overflow: Whether `trial` survives running out of memory. Among several ranks it cannot, since the others
            would wait for ever in a collective, so a step is tried only if the one before says that it will fit.
    """
    limit, roomy = _USABLE_SHARE * capacity, _ROOMY_SHARE * capacity
    plan = StepPlan(sizes[0], checkpointing is not False)
    used = trial(plan)
    if math.isinf(used.peak):
        raise torch.OutOfMemoryError(f"not even {sizes[0]} samples at a time fit in {gigabytes(capacity)}")

    def improved(candidate: StepPlan) -> bool:
        nonlocal plan, used
        if fits := (result := trial(candidate)).peak <= limit:
            plan, used = candidate, result
        return fits

    def grow() -> None:
        while True:
            # This counts what does not grow with the samples too, so it errs on the safe side.
            per_sample = (used.peak - used.held) / plan.micro_batch
            larger = [size for size in sizes if size > plan.micro_batch]
            safe = [size for size in larger if used.held + size * per_sample <= limit]
            if not (candidates := safe or (larger[:1] if can_overflow else [])):
                return
            if not improved(replace(plan, micro_batch=candidates[-1])):
                return

    if gathered is not None and used.peak + gathered <= roomy:
        improved(replace(plan, gather_once=True))
    frugal = plan, used
    if checkpointing is None and (can_overflow or used.peak <= roomy) and improved(replace(plan, checkpointing=False)):
        grow()
        if plan.micro_batch >= min(sizes[-1], _SMALLEST_EFFICIENT_MICRO_BATCH):
            return plan, used
        plan, used = frugal
    grow()
    return plan, used
