"""From an empty model to a learner that is ready to step, with its micro-batch found and its fast paths checked."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from robostage.train.configs import TrainConfig
from robostage.train.configs.options import RunOptions
from robostage.train.model import BaseWeights, Model, fast_paths
from robostage.train.model.weights import empty_model
from robostage.train.objectives.base import Objective, Rows
from robostage.train.training import memory
from robostage.train.training.learner import Learner
from robostage.train.training.memory import Footprint, StepPlan, Trial, gigabytes
from robostage.train.training.optimizer import Optimizer
from robostage.train.training.ranks import Ranks


@dataclass(frozen=True)
class Tuned:
    """`peak` and `capacity` are bytes of each device. `fast_paths` names those that passed their checks."""

    learner: Learner
    peak: float
    capacity: int
    fast_paths: tuple[str, ...]

    def describe(self, ranks: Ranks) -> str:
        plan, shards = self.learner.plan, self.learner.shards
        layout = f"FSDP over {shards}" if shards > 1 else "DDP" if ranks.world_size > 1 else "one process"
        count = math.ceil(self.learner.objective.config.batch_size / ranks.world_size / plan.micro_batch)
        lines = [
            f"Each step: {ranks.world_size} x {ranks.device.type} ({layout}), {count} x {plan.micro_batch} samples "
            f"each, activation checkpointing {'on' if plan.checkpointing else 'off'}",
            f"Peak memory, from a trial step: {gigabytes(self.peak)} of each device's {gigabytes(self.capacity)}",
        ]
        return "\n".join([*lines, f"Fast paths: {', '.join(self.fast_paths)}"] if self.fast_paths else lines)


def trainable_model(config: TrainConfig, resumed: BaseWeights | None = None) -> Model:
    """An empty model with its adapters, what it trains, and the dtype in which it holds each weight."""
    model = empty_model(config.model)
    if config.trainable == "lora":
        model.add_lora(config.lora.rank, config.lora.expert_rank)
    model.set_trainable(config.trainable, image_encoder=config.lora.image_encoder)
    if config.precision != "float32":
        model.cast(torch.bfloat16, only_frozen=config.precision == "mixed")
    for name, weight in model.named_parameters():
        if resumed and not weight.requires_grad:
            weight.data = weight.data.to(resumed.dtype(name))  # as the run has held it so far
    return model


def check_fit(model: Model, config: TrainConfig, options: RunOptions, ranks: Ranks) -> Footprint:
    """What can be checked while `model` is still empty."""
    footprint, capacity = Footprint.of(model, config), min(ranks.gather(memory.device_memory(ranks.device)))
    shards = memory.shard_count(config, options, ranks.device, ranks.world_size)
    ranks.on_rank_0(
        lambda: memory.micro_batch_sizes(config.batch_size // ranks.world_size, options.gradient_accumulation)
    )
    ranks.on_rank_0(lambda: memory.require_room(footprint, ranks.device, capacity, shards))
    return footprint


def tune(model: Model, objective: Objective[Any], options: RunOptions, ranks: Ranks) -> Tuned:
    """Every rank calls this. The trial steps make no update, so training starts from the weights that `model` has."""
    config, device, on_gpu = objective.config, ranks.device, ranks.device.type == "cuda"
    footprint, names = Footprint.of(model, config), []
    compile_mode = options.chosen_compile_mode(worth_it=on_gpu and config.model.is_large)
    buckets = fast_paths.token_buckets(objective.loader.prompt_lengths)
    if on_gpu:
        cameras = len(config.data.cameras or ())
        names += model.choose_kernels(config.precision, cameras, buckets, fast=options.fast_paths)
        if options.fast_paths and fast_paths.pin_copies(model):
            names.append("pinned copies")
    fused = options.fast_paths and all(ranks.gather(_fused_update_agrees(config, device)))
    if fused and on_gpu:
        names.append("fused AdamW and EMA")

    shards = memory.shard_count(config, options, device, ranks.world_size)
    learner = Learner(model, objective, ranks, shards=shards, fused=fused)
    batch = ranks.on_all(lambda: objective.batch(1, ranks.rank, ranks.world_size))
    capacity = min(ranks.gather(memory.device_memory(device)))
    with _buffers_restored(model):
        model.token_buckets = buckets[-1:]  # memory must suffice for the longest prompts
        gathered = footprint.gathered if shards > 1 and options.fast_paths else None
        plan, used = _choose_plan(learner, batch, options, ranks, capacity, gathered)
        if plan.gather_once and not all(ranks.gather(_gathering_once_agrees(learner, plan, batch))):
            plan = replace(plan, gather_once=False)
        learner.follow(plan)
        if compile_mode:
            ranks.say("Compiling the layers takes minutes the first time. --model.pytorch-compile-mode None skips it.")
            before = fast_paths.compilations()
            _compile(model, learner, batch, buckets, compile_mode)
            graphs = fast_paths.compilations() - before
            ranks.say(f"Compiled {graphs['compiled']} graphs, and reused {graphs['reused']} from an earlier launch.")
    model.token_buckets = buckets if model.is_compiled else ()
    if plan.gather_once:
        names.append("one gather and one reduction a step")
    if model.is_compiled:
        names.append(f"compiled layers (text padded to {' or '.join(map(str, buckets))} tokens)")
    # On a CPU, a save's copy of the trained state shares the memory with the next step.
    saving = 0 if on_gpu else footprint.weights_file + footprint.state_file
    return Tuned(learner, used.peak + saving, capacity, tuple(names))


def _choose_plan(
    learner: Learner, batch: Rows, options: RunOptions, ranks: Ranks, capacity: int, gathered: int | None
) -> tuple[StepPlan, Trial]:
    sizes, alone = memory.micro_batch_sizes(len(batch), options.gradient_accumulation), ranks.world_size == 1

    def trial(plan: StepPlan) -> Trial:
        learner.follow(plan)
        try:
            # The second micro-batch runs beside the first one's gradients, and later ones need no more.
            used = memory.measure_memory(ranks.device, lambda: learner.backward(batch[: 2 * plan.micro_batch]))
        except torch.OutOfMemoryError:
            if not alone:
                raise
            used = Trial(math.inf)
        learner.optimizer.clear_gradients()
        return max(ranks.gather(used), key=lambda each: each.peak)

    checkpointing = options.activation_checkpointing
    if ranks.device.type == "cuda":
        return memory.find_plan(
            trial, sizes, capacity, checkpointing=checkpointing, gathered=gathered, can_overflow=alone
        )
    # A CPU that runs out of memory kills the process, and one sample of a large model already keeps it busy. A fixed
    # rule also keeps a resumed run bit-identical.
    size = sizes[0] if learner.model.config.is_large else sizes[-1]
    plan = StepPlan(size, bool(checkpointing), gather_once=gathered is not None and 2 * gathered < capacity)
    return plan, trial(plan)


def _loss_and_norm(learner: Learner, batch: Rows) -> list[Tensor]:
    learner.optimizer.clear_gradients()
    torch.manual_seed(0)
    results = [learner.backward(batch)[0], learner.gradient_norm()]
    learner.optimizer.clear_gradients()
    return results


def _gathering_once_agrees(learner: Learner, plan: StepPlan, batch: Rows) -> bool:
    step = functools.partial(_loss_and_norm, learner, batch[: 2 * plan.micro_batch])
    learner.follow(replace(plan, gather_once=False))
    expected = step()
    learner.follow(plan)
    tolerance = fast_paths.tolerance_for(learner.objective.config.precision)
    return fast_paths.agrees("one gather a step", step, expected, tolerance)


def _compile(model: Model, learner: Learner, batch: Rows, buckets: Sequence[int], mode: str) -> None:
    """Compile for every shape that training will meet: each bucket, at the micro-batch and at what is left over."""
    size, precision = learner.plan.micro_batch, learner.objective.config.precision
    rows = batch[: size + len(batch) % size]

    def step_at_each_length() -> list[Tensor]:
        results = []
        for bucket in buckets:
            model.token_buckets, model.cuts_long_prompts = (bucket,), True
            results += _loss_and_norm(learner, rows)
        model.cuts_long_prompts = False
        return results

    expected = step_at_each_length()
    with fast_paths.compiling(model, mode, precision):
        passed = fast_paths.agrees(
            "compiled layers", step_at_each_length, expected, fast_paths.tolerance_for(precision)
        )
    if not passed:
        model.uncompile()


def _fused_update_agrees(config: TrainConfig, device: torch.device) -> bool:
    def updated(fused: bool) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        weights = {name: torch.randn(37, 5, generator=generator).to(device).requires_grad_() for name in "ab"}
        optimizer = Optimizer(weights, config, fused=fused)
        for step in (1, 2):
            for weight in weights.values():
                weight.grad = torch.randn(37, 5, generator=generator).to(device)
            optimizer.update(step, 0.1, torch.ones((), device=device))
        return [*weights.values(), *optimizer.ema.values()]

    return fast_paths.agrees("the fused AdamW and EMA", lambda: updated(True), updated(False), 1e-4)


@contextmanager
def _buffers_restored(model: torch.nn.Module) -> Iterator[None]:
    """A forward pass can change buffers, such as running statistics, and a trial must leave no trace."""
    saved = [buffer.clone() for buffer in model.buffers()]
    yield
    for buffer, value in zip(model.buffers(), saved, strict=True):
        buffer.copy_(value)
