"""The speed of a step and of a chunk, and the kernels behind it. A CPU rehearses with `pi05_tiny`."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import cast

import torch

from benchmarks.gpu_check.job import Figures
from benchmarks.gpu_check.kernels import profile_kernels
from robostage.train import RunOptions, TrainConfig, get_config
from robostage.train.data import Loader
from robostage.train.model import Chunks, FlowNoise, fast_paths
from robostage.train.policy.sampler import Sampler, inference_model
from robostage.train.training.bench import RandomLoader, chunk_milliseconds, time_training, with_random_weights
from robostage.train.training.learner import Learner
from robostage.train.training.ranks import Ranks

_TIMED_STEPS = 5
_PROMPT_SLOTS = 200
# CUDA's own context and kernels lie outside torch's allocator, and must fit in the 12 GB too.
_SMALL_CARD_BYTES, _CONTEXT_BYTES = 12e9, 1e9


def _config(preset: str, device: str, cameras: int) -> TrainConfig:
    config = get_config(preset if device == "cuda" else "pi05_tiny")
    return replace(config, data=replace(config.data, cameras=tuple(f"camera_{n}" for n in range(cameras))))


def _timed(config: TrainConfig, device: str, plain: bool) -> tuple[Figures, Learner]:
    options, loader = RunOptions("check", fast_paths=not plain), cast(Loader, RandomLoader(config))
    estimate, tuned = time_training(config, options, Ranks(device), loader, _TIMED_STEPS)
    figures = {name: value for name, value in asdict(estimate).items() if value not in (None, ())}
    return figures | {"noises_per_prefix": config.noises_per_prefix}, tuned.learner


def training(device: str, plain: bool = False) -> Iterator[Figures]:
    """Full fine-tuning at LIBERO's shapes."""
    figures, learner = _timed(_config("pi05_libero", device, cameras=2), device, plain)
    yield figures
    step = _TIMED_STEPS + 2
    batch = learner.objective.batch(step, 0, 1)
    with fast_paths.no_recompiling(learner.model):
        yield profile_kernels(device, lambda: learner.train_step(batch, step))


def lora(device: str, plain: bool = False) -> Iterator[Figures]:
    """LoRA on a card cut down to 12 GB, since the search for a micro-batch fills whatever it is given."""
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(
            min((_SMALL_CARD_BYTES - _CONTEXT_BYTES) / torch.cuda.mem_get_info()[1], 1.0)
        )
    figures = _timed(replace(_config("pi05", device, cameras=2), trainable="lora"), device, plain)[0]
    peak = figures["peak_memory_bytes"]
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_reserved() + (total - free - torch.cuda.memory_reserved())
    yield figures | {"peak_gb": peak / 1e9}


def chunk(device: str) -> Iterator[Figures]:
    """One chunk from three views and a full prompt: from `Pi05.sample`, and then from the `Sampler`."""
    config = replace(_config("pi05", device, cameras=3), batch_size=1)
    model = with_random_weights(inference_model(config, config.precision), torch.device(device))
    observation = RandomLoader(config, _PROMPT_SLOTS).batch(0).observation
    noise = FlowNoise.draw(config.model, (1,), torch.Generator().manual_seed(0))

    def plain(noise: FlowNoise) -> Chunks:
        with torch.autocast(device, torch.bfloat16, enabled=config.precision == "mixed"):
            return model.sample(observation, noise)

    yield {"plain_chunk_ms": chunk_milliseconds(model, plain)}
    # The sampler takes its model over and merges its projections, so it gets a copy.
    sampler = Sampler(copy.deepcopy(model), config.precision)
    names = sampler.tune(observation, [_PROMPT_SLOTS], compile_mode="default") if device == "cuda" else []
    fast = functools.partial(sampler, observation)
    yield {"chunk_ms": chunk_milliseconds(model, fast), "flow_steps": sampler.steps, "fast_paths": names}
    moves = [sample(noise).actions.cpu() - noise.actions for sample in (fast, plain)]
    if (error := fast_paths.relative_error(moves[:1], moves[1:])) > fast_paths.tolerance_for(config.precision):
        raise RuntimeError(f"The sampler's chunk differs from the plain model's by {error:.1%}.")
    yield {"relative_error": error}
    # The profiler can slow the launches that follow it, so it comes after the timings.
    yield profile_kernels(device, lambda: plain(noise), prefix="plain_")
    yield profile_kernels(device, lambda: fast(noise))
