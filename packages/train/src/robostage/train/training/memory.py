"""What a run needs of each device's memory, and the cheapest way to make it fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from robostage.core.errors import RobostageError, SettingsError
from robostage.train.configs import TrainConfig
from robostage.train.model import Pi05, Pi05Config
from robostage.train.training.options import RunOptions

_USABLE_SHARE = 0.92  # the rest is for the driver, communication buffers and fragmentation
_ESTIMATE_MARGIN = 1.2
# Smaller pieces leave a GPU idle, which costs more than checkpointing's second forward pass.
_SMALLEST_EFFICIENT_PIECE = 4
_WAYS_TO_SHRINK = "any of --trainable expert, --precision bfloat16 and --ema-decay 0"


@dataclass(frozen=True)
class Devices:
    """`count` processes, `per_node` of them on a node, each with `memory` bytes of a "cpu" or "cuda" device."""

    kind: str
    memory: int
    count: int = 1
    per_node: int = 1


@dataclass(frozen=True)
class SampleShape:
    cameras: int
    text_tokens: int
    speeds: int = 1


@dataclass(frozen=True)
class MemoryPlan:
    """`parts` are bytes on each device. `shards` is 1 unless FSDP splits the model."""

    devices: Devices
    shards: int
    piece_size: int
    pieces: int
    checkpointing: bool
    parameters: int
    trained_parameters: int
    parts: dict[str, int]
    weights_file_bytes: int
    state_file_bytes: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def describe(self) -> str:
        layout = f"FSDP over {self.shards}" if self.shards > 1 else "DDP" if self.devices.count > 1 else "one process"
        parts = ", ".join(f"{name} {_size(size)}" for name, size in self.parts.items() if size)
        return (
            f"Model: {self.parameters:,} parameters, {self.trained_parameters:,} of them trained\n"
            f"Each step: {self.devices.count} x {self.devices.kind} ({layout}), {self.pieces} x {self.piece_size} "
            f"samples each, activation checkpointing {'on' if self.checkpointing else 'off'}\n"
            f"Memory plan: about {_size(self.total)} of each device's {_size(self.devices.memory)} ({parts})\n"
            f"Each save: {_size(self.weights_file_bytes)} of weights, and {_size(self.state_file_bytes)} of training "
            "state that only the newest keeps"
        )


def host_memory() -> int:
    """The machine's memory, or the container's limit where that is lower."""
    total = psutil.virtual_memory().total
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no such file, or the limit is "max"
        return total


def require_room_to_save(plan: MemoryPlan, memory: int) -> None:
    """A save is copied to the lead's host memory. Without room there, the first one would kill the run."""
    if (needed := plan.weights_file_bytes + plan.state_file_bytes) > memory:
        raise SettingsError(
            f"A save passes through {_size(needed)} of host memory, and this machine has {_size(memory)}.",
            f"Ask for more memory, or use {_WAYS_TO_SHRINK}.",
        )


@contextmanager
def explained_out_of_memory(plan: MemoryPlan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RobostageError(
            f"The GPU ran out of memory with {plan.piece_size} samples at a time. torch says: {error}\n",
            f"Check that nothing else uses it, then add --gradient-accumulation {2 * plan.pieces} or "
            "--activation-checkpointing. Neither changes the result, and the run resumes from what it saved.",
        ) from error


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def plan_memory(config: TrainConfig, options: RunOptions, devices: Devices, sample: SampleShape) -> MemoryPlan:
    """Choose whatever `options` leaves open: sharding, accumulation and checkpointing."""
    with torch.device("meta"):
        model = Pi05(config.model)
    model.set_trainable(config.trainable)
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    in_layers = sum(parameter.numel() for layer in model.layers() for parameter in layer.parameters())
    stored = 2 if config.precision == "bfloat16" else 4
    average = 0 if config.ema_decay is None else 4 * trained
    shards = _shards(config, options, devices)
    parts = {
        "weights": stored * total // shards,
        "gradients": stored * trained // shards,
        "AdamW": 2 * stored * trained // shards,
        "EMA": average // shards,
        # Mostly the token embedding, whose gradient is made whole before it is added or sharded.
        "working copies": stored * (total - in_layers) * ((shards > 1) + (config.trainable == "all")),
    }
    room = devices.memory * _USABLE_SHARE - sum(parts.values())
    # Autocast keeps the bf16 copy of each weight for the backward pass. FSDP and checkpointing make them anew.
    casts = 2 * (in_layers if config.trainable == "all" else trained) * (config.precision == "mixed" and shards == 1)
    per_sample = {on: activation_bytes(config, sample, checkpointing=on) for on in (False, True)}
    fitting = {on: int((room - casts * (not on)) // (per_sample[on] * _ESTIMATE_MARGIN)) for on in (False, True)}

    share = config.batch_size // devices.count
    if (options.gradient_accumulation or 1) > share:
        raise SettingsError(
            f"--gradient-accumulation is {options.gradient_accumulation}, and each process has {share} samples a step.",
            "Lower it, or raise --batch-size.",
        )
    asked = math.ceil(share / options.gradient_accumulation) if options.gradient_accumulation else None
    checkpointing = options.activation_checkpointing
    if checkpointing is None:
        checkpointing = fitting[False] < (asked or min(share, _SMALLEST_EFFICIENT_PIECE))
    piece_size = asked or math.ceil(share / math.ceil(share / max(fitting[checkpointing], 1)))
    parts["working copies"] += casts * (not checkpointing)
    parts["activations"] = piece_size * per_sample[checkpointing]
    plan = MemoryPlan(
        devices=devices,
        shards=shards,
        piece_size=piece_size,
        pieces=math.ceil(share / piece_size),
        checkpointing=checkpointing,
        parameters=total,
        trained_parameters=trained,
        parts=parts,
        weights_file_bytes=stored * (total - trained) + (average or stored * trained),
        state_file_bytes=stored * trained * (3 if average else 2),
    )
    # Activations are an estimate, so they alone never stop a run.
    if plan.total - parts["activations"] > devices.memory:
        raise SettingsError(
            f"This run does not fit its devices.\n{plan.describe()}\n",
            f"Use more GPUs, or {_WAYS_TO_SHRINK}.",
        )
    return plan


def _shards(config: TrainConfig, options: RunOptions, devices: Devices) -> int:
    worth_it = devices.kind == "cuda" and not config.model.is_tiny
    if options.strategy == "ddp" or (options.strategy == "auto" and not worth_it):
        return 1
    # Shard within a node, where the links are fast, and keep a replica on each node.
    return devices.per_node if devices.per_node > 1 and devices.count % devices.per_node == 0 else devices.count


def activation_bytes(config: TrainConfig, sample: SampleShape, *, checkpointing: bool) -> int:
    """An estimate of what one sample keeps for the backward pass, at its peak."""
    model = config.model
    stacks = _layer_stacks(model, sample, value=4 if config.precision == "float32" else 2)
    learns_in_prefix = config.trainable == "all" or (
        config.trainable == "expert" and model.speed_integration == "soft_prompt"
    )
    recorded = (config.trainable == "all", learns_in_prefix, True)
    kept = sum(
        depth * (inputs if checkpointing else inside)
        for (depth, inputs, inside), is_recorded in zip(stacks, recorded, strict=True)
        if is_recorded
    )
    return kept + 2 * max(inside for _, _, inside in stacks)  # one layer at work, and its gradients


def _layer_stacks(model: Pi05Config, sample: SampleShape, value: int) -> list[tuple[int, int, int]]:
    """For the vision, prefix and expert layers: how many, the bytes of one's input, and the bytes that one keeps."""
    vision = model.vision
    patches = sample.cameras * vision.tokens_per_image
    prefix = patches + sample.text_tokens + model.soft_prompt_p * (model.speed_integration == "soft_prompt")
    expert = sample.speeds * model.action_horizon * (2 if model.track_head_dim else 1)
    keys = 2 * model.kv_heads * model.head_dim * value

    def gemma(width: int, mlp_width: int) -> int:
        return 16 * width + value * (5 * width + 4 * mlp_width + 3 * model.heads * model.head_dim) + keys

    return [
        (
            vision.depth,
            patches * 4 * vision.width,
            patches * (8 * vision.width + value * (8 * vision.width + 2 * vision.mlp_width)),
        ),
        (
            model.depth,
            prefix * (4 * model.prefix_width + keys),
            prefix * gemma(model.prefix_width, model.prefix_mlp_width),
        ),
        (
            model.depth,
            expert * 4 * model.expert_width,
            expert * gemma(model.expert_width, model.expert_mlp_width) + prefix * (keys + expert * model.heads * value),
        ),
    ]
