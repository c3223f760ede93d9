"""What a run will cost, measured here with random weights: speed, memory, hours, and the time for a chunk."""

import functools
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from robostage.core.distributed import local_world_size
from robostage.core.errors import SettingsError
from robostage.train.configs import TrainConfig
from robostage.train.configs.options import RunOptions
from robostage.train.data import Batch, Demonstrations, Loader, Transforms
from robostage.train.data.assets import compute_statistics
from robostage.train.data.loader import made_ahead
from robostage.train.model import Chunks, FlowNoise, Model, Observation, Targets, fast_paths, pad_tokens
from robostage.train.objectives import objective_class
from robostage.train.policy.sampler import Sampler, inference_model
from robostage.train.tokenizer import load_tokenizer
from robostage.train.training.memory import explained_out_of_memory, gigabytes
from robostage.train.training.preflight import check_batch, training_device
from robostage.train.training.ranks import Ranks, joined_ranks
from robostage.train.training.tuning import Tuned, check_fit, trainable_model, tune

_CAMERAS = ("main", "wrist")
# LIBERO's longest task with the speed's sentence, and the same with a state of 14 joints spelt out.
_PROMPT_TOKENS, _PROMPT_TOKENS_WITH_STATE = 32, 96
_CHUNKS_ON_A_GPU = 20


@dataclass(frozen=True)
class Estimate:
    """`hours` covers the run's steps, and leaves out its start, its saves and its held-out measurements.

    `first_step_seconds` runs from the empty model to the end of the first step, with every trial and compilation.
    """

    config: str
    device: str
    processes: int
    batch_size: int
    micro_batch: int
    activation_checkpointing: bool
    samples_per_second: float
    peak_memory_bytes: int
    steps: int
    hours: float
    chunk_ms: float | None
    training_fast_paths: tuple[str, ...]
    serving_fast_paths: tuple[str, ...]
    first_step_seconds: float
    flow_steps: int | None = None

    def describe(self) -> str:
        lines = [
            f"{self.config} on {self.processes} x {self.device}, at a batch of {self.batch_size}",
            f"Training: {self.samples_per_second:,.3g} samples a second",
            f"Time to the first step: {self.first_step_seconds:,.1f} s",
            f"Peak memory: {gigabytes(self.peak_memory_bytes)} on each device",
            f"The whole run of {self.steps:,} steps: {self.hours:,.3g} hours, or "
            f"{self.hours * self.processes:,.3g} device-hours, without its saves and held-out measurements",
        ]
        if self.chunk_ms is not None:
            lines.append(f"One chunk: {self.chunk_ms:,.1f} ms, in {self.flow_steps} flow steps")
        return "\n".join(lines)


class RandomLoader:
    """Stands in for `Loader` where there is no dataset: one batch of random pixels and tokens, again and again."""

    def __init__(self, config: TrainConfig, prompt_tokens: int | None = None) -> None:
        self._config, model = config, config.model
        usual = _PROMPT_TOKENS_WITH_STATE if model.state_input else _PROMPT_TOKENS
        self.prompt_lengths = [min(prompt_tokens or usual, model.max_tokens)]
        self._batch = functools.cache(self._draw)

    def batch(self, step: int, rank: int = 0, world: int = 1) -> Batch:
        return self._batch(self._config.batch_size // world)

    def _draw(self, rows: int) -> Batch:
        data, model, generator = self._config.data, self._config.model, torch.Generator().manual_seed(0)
        speed = torch.tensor(data.speeds).expand(rows, -1) if data.shared_prefix else torch.full([rows], data.speeds[0])
        size = (rows, model.image_size, model.image_size, 3)
        images = {name: torch.randint(256, size, dtype=torch.uint8, generator=generator) for name in data.cameras or ()}
        words = torch.randint(model.vocab_size, (rows, self.prompt_lengths[0]), generator=generator)
        clean = FlowNoise.draw(model, speed.shape, generator)
        targets = Targets(clean.actions, torch.ones(clean.actions.shape[:-1], dtype=torch.bool), clean.tracks)
        return Batch(Observation(images, *pad_tokens(words.tolist()), speed), targets, ())


def estimate_run(
    config: TrainConfig,
    options: RunOptions,
    demos: Demonstrations | None,
    *,
    steps: int,
    with_chunk: bool,
    flow_steps: int | None,
) -> Estimate | None:
    """Time `steps` training steps, and one chunk of sampling. Under torchrun every rank calls this; rank 0 gets it."""
    with joined_ranks(training_device(config, options)) as ranks, explained_out_of_memory():
        ranks.on_all(lambda: check_batch(config, ranks.world_size))
        config, loader = _open_loader(config, options, demos, ranks)
        estimate = time_training(config, options, ranks, loader, steps)[0]
        if not ranks.is_rank_0:
            return None
        chunk = _chunk_figures(config, options, ranks.device, loader, flow_steps) if with_chunk else {}
        return replace(estimate, **chunk)


def _open_loader(
    config: TrainConfig, options: RunOptions, demos: Demonstrations | None, ranks: Ranks
) -> tuple[TrainConfig, Loader]:
    if demos is None:
        if config.model.tokenizer == "none":
            raise SettingsError(f"{config.name} can be timed only on a dataset.", "Name one with --data.repo-id.")
        config = replace(config, data=replace(config.data, cameras=config.data.cameras or _CAMERAS))
        stand_in = RandomLoader(config)
        ranks.say(
            f"Data: random, with {len(config.data.cameras or ())} cameras and {stand_in.prompt_lengths[0]} tokens of "
            "text. --data.repo-id times a real dataset, with the time to load it."
        )
        return config, cast(Loader, stand_in)
    ranks.say(f"Data: {demos.describe()}")
    tokenizer = ranks.on_all(lambda: load_tokenizer(config.model, options.tokenizer))
    transforms = Transforms(demos.config, config.model, compute_statistics(demos), tokenizer)
    return replace(config, data=demos.config), Loader(demos, transforms, batch_size=config.batch_size, seed=config.seed)


def with_random_weights(model: Model, device: torch.device) -> Model:
    """Drawn on the device, since a CPU takes half a minute to draw a full-size model's."""
    gc.collect()  # frees the model that was timed before this one
    for weight in model.to_empty(device=device).state_dict().values():
        bound = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.3
        weight.uniform_(-bound, bound)
    return model


def seconds_of(device: torch.device, work: Callable[[], Any]) -> float:
    """The time that `work` takes, until `device` has finished it."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def time_training(
    config: TrainConfig, options: RunOptions, ranks: Ranks, loader: Loader, steps: int
) -> tuple[Estimate, Tuned]:
    """The estimate without a chunk's time, and the learner that was timed."""
    started = time.perf_counter()
    model, device, on_gpu = trainable_model(config), ranks.device, ranks.device.type == "cuda"
    ranks.say(check_fit(model, config, options, ranks).describe())
    objective = objective_class(config.objective_name)(config, loader)
    tuned = tune(with_random_weights(model, device), objective, options, ranks)
    ranks.say(tuned.describe(ranks))
    draw = functools.partial(objective.batch, rank=ranks.rank, world_size=ranks.world_size)
    workers = options.loader_workers(on_gpu=on_gpu, processes=local_world_size())
    with made_ahead(draw, range(1, steps + 2), workers) as batches, fast_paths.no_recompiling(model):
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        tuned.learner.train_step(next(batches), 1).cpu()
        first_step_seconds = time.perf_counter() - started
        seconds = seconds_of(device, lambda: [tuned.learner.train_step(batch, n) for n, batch in enumerate(batches, 2)])
    step_seconds = max(ranks.gather(seconds)) / steps
    estimate = Estimate(
        config=config.name,
        device=torch.cuda.get_device_name(device) if on_gpu else f"CPU ({torch.get_num_threads()} threads)",
        processes=ranks.world_size,
        batch_size=config.batch_size,
        micro_batch=tuned.learner.plan.micro_batch,
        activation_checkpointing=tuned.learner.plan.checkpointing,
        samples_per_second=config.batch_size / step_seconds,
        peak_memory_bytes=int(torch.cuda.max_memory_allocated(device) if on_gpu else tuned.peak),
        steps=config.num_train_steps,
        hours=config.num_train_steps * step_seconds / 3600,
        chunk_ms=None,
        training_fast_paths=tuned.fast_paths,
        serving_fast_paths=(),
        first_step_seconds=first_step_seconds,
    )
    return estimate, tuned


def chunk_milliseconds(model: Model, sample: Callable[[FlowNoise], Chunks]) -> float:
    """The median time from a request's tensors on the CPU to its actions there."""
    noise = FlowNoise.draw(model.config, (1,), torch.Generator().manual_seed(0))
    repeats = 1 + (_CHUNKS_ON_A_GPU if model.device.type == "cuda" else 1)
    times = [seconds_of(model.device, lambda: sample(noise).actions.cpu()) for _ in range(repeats)]
    return 1000 * statistics.median(times[1:])


def _chunk_figures(
    config: TrainConfig, options: RunOptions, device: torch.device, loader: Loader, flow_steps: int | None
) -> dict[str, Any]:
    first = loader.batch(0, 0, config.batch_size).observation
    observation, on_gpu = replace(first, speed=first.speed.flatten()[:1]), device.type == "cuda"
    precision = config.precision if on_gpu else "float32"
    model = with_random_weights(inference_model(config, precision), device)
    sampler, names = Sampler(model, precision, flow_steps), []
    if on_gpu and options.fast_paths:
        buckets = fast_paths.token_buckets([observation.tokens.shape[1]])
        mode = options.chosen_compile_mode(worth_it=config.model.is_large)
        names = sampler.tune(observation, buckets, compile_mode=mode)
    milliseconds = chunk_milliseconds(model, functools.partial(sampler, observation))
    return {"chunk_ms": milliseconds, "flow_steps": sampler.steps, "serving_fast_paths": tuple(names)}
