"""Chunks from a model as fast as its device allows: weights cast once, compiled layers, and CUDA graphs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from robostage.core.errors import SettingsError
from robostage.train.configs import TrainConfig
from robostage.train.model import Chunks, FlowNoise, Model, Observation, fast_paths
from robostage.train.model.config import MOST_FLOW_STEPS
from robostage.train.model.inputs import Guidance
from robostage.train.model.lora import LoraLinear
from robostage.train.model.weights import empty_model


def inference_model(config: TrainConfig, precision: str) -> Model:
    """An empty model whose weights have the dtypes in which training at `precision` computed with them."""
    model = empty_model(config.model)
    if config.trainable == "lora" and precision != "float32":
        # Merged into a bf16 weight, a change under half its last digit would round away. So the adapters stay apart.
        model.add_lora(config.lora.rank, config.lora.expert_rank)
    if precision != "float32":
        model.set_trainable(config.trainable, image_encoder=config.lora.image_encoder)
        model.cast(torch.bfloat16, only_frozen=precision == "mixed")
        # Autocast would cast these on every call.
        kept = model.float32_parameters()
        for module in model.modules():
            if isinstance(module, nn.Linear | LoraLinear) and module.weight not in kept:
                module.bfloat16()
    return model.requires_grad_(False).eval()


def capture_cuda_graph(function: Callable[[], Chunks]) -> Callable[[], Chunks]:
    """Record the kernels that `function` launches. The result launches them again, on the same memory, in one call."""
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        function()  # cuBLAS sets itself up on first use, which a graph cannot record
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    # torch's default stream for captures is on the first GPU that made one, and a failed capture leaves it current.
    restoring = torch.cuda.stream(torch.cuda.current_stream())
    with restoring, torch.cuda.graph(graph, stream=side_stream, capture_error_mode="thread_local"):
        chunks = function()

    def replay() -> Chunks:
        graph.replay()
        return chunks

    return replay


class Sampler:
    """Samples from `model`, which it takes over, in `steps` flow steps or else the model's own number.

    After `tune`, requests take the fast paths. A batch is then padded to a power of two, so that few shapes need them.
    """

    def __init__(self, model: Model, precision: str, steps: int | None = None) -> None:
        if steps is not None and not 1 <= steps <= MOST_FLOW_STEPS:
            raise SettingsError(f"--flow-steps is {steps}.", f"It must be from 1 to {MOST_FLOW_STEPS}.")
        self.model, self._precision = model, precision
        self.steps = steps or model.config.sampling_steps
        self._network = model.for_sampling(self.steps)
        self._denoise = torch.no_grad()(functools.partial(self._network.denoise, steps=self.steps))
        self._graphs: dict[object, tuple[list[Tensor], Callable[[], Chunks]]] = {}
        self._prepared: set[object] = set()
        self._compile_mode: str | None = None
        self._captures, self._largest_batch = False, 0

    def __call__(self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None) -> Chunks:
        """Chunks for an observation with one speed a row."""
        observation = observation.trimmed(self.model.token_buckets)
        rows, is_bucketed = len(noise.time), observation.tokens.shape[1] in self.model.token_buckets
        with self._on_device(), self._autocast():
            if rows > self._largest_batch or observation.image_masks or not is_bucketed:
                return self._run(observation, noise, guidance)
            # One graph serves both kinds of request, since guidance with no weight changes nothing.
            guidance = guidance or Guidance.none(noise)
            padded = torch.arange(min(2 ** (rows - 1).bit_length(), self._largest_batch)) % rows
            inputs = observation[padded], noise[padded], guidance[padded]
            values = _tensors(*inputs)
            if (shapes := _shapes(values)) not in self._prepared:
                self._prepared.add(shapes)
                self._prepare(*inputs)
            actions, tracks = _replay(*self._graphs[shapes], values) if shapes in self._graphs else self._run(*inputs)
        # The next replay overwrites these.
        return Chunks(actions[:rows].clone(), None if tracks is None else tracks[:rows].clone())

    def tune(
        self, observation: Observation, buckets: Sequence[int], *, compile_mode: str | None, largest_batch: int = 1
    ) -> list[str]:
        """Turn the fast paths on, and name those that passed their checks.

        Batches like `observation` are made ready now, at each length in `buckets`. Other batches, of up to
        `largest_batch` rows, are compiled and captured when they first come.
        """
        model, config = self.model, self.model.config
        kernels = model.choose_kernels(self._precision, len(observation.images), buckets, fast=True)
        passed = dict.fromkeys(kernels, True) | {"pinned copies": fast_paths.pin_copies(model)}
        self._compile_mode, self._captures, self._largest_batch = compile_mode, True, largest_batch
        noise = FlowNoise.draw(config, observation.speed.shape, torch.Generator().manual_seed(0))
        for bucket in buckets:
            model.token_buckets = (bucket,)
            self(observation, noise)
        model.token_buckets = tuple(buckets)
        passed |= {"compiled layers": self._network.is_compiled, "CUDA graphs": bool(self._graphs)}
        return [name for name, is_used in passed.items() if is_used]

    def _run(self, observation: Observation, noise: FlowNoise, guidance: Guidance | None) -> Chunks:
        to_device = self.model.to_device
        with fast_paths.no_recompiling(self._network):
            return self._denoise(
                self.model.prepare(observation), noise.map(to_device), guidance and guidance.map(to_device)
            )

    def _prepare(self, observation: Observation, noise: FlowNoise, guidance: Guidance) -> None:
        """Compile and capture for these shapes. A path that disagrees with the plain model is not tried again."""

        def own_copy(tensor: Tensor) -> Tensor:
            return tensor.to(self.model.device, copy=True)

        observation, noise, guidance = observation.map(own_copy), noise.map(own_copy), guidance.map(own_copy)
        # The checks use other inputs than the capture, since a graph that ignored its inputs would pass on the same.
        images = {camera: image.flip(1) for camera, image in observation.images.items()}
        other = (
            dataclasses.replace(observation, images=images, tokens=observation.tokens.roll(1, dims=1)),
            noise.map(torch.neg),
            Guidance(
                noise.actions.roll(1, -1), noise.actions[..., 0].sigmoid(), noise.time + 1, (guidance.delay == 0).long()
            ),
        )
        with torch.compiler.set_stance("force_eager"):
            expected = self._denoise(*other)
        tolerance = fast_paths.tolerance_for(self._precision)

        def capture_and_replay() -> Chunks:
            graph = capture_cuda_graph(functools.partial(self._denoise, observation, noise, guidance))
            self._graphs[_shapes(captured)] = (captured, graph)
            return _replay(captured, graph, _tensors(*other))

        if self._compile_mode:
            with fast_paths.compiling(self._network, self._compile_mode, self._precision):
                passed = fast_paths.agrees("compiled layers", lambda: self._denoise(*other), expected, tolerance)
            if not (passed and self._network.is_compiled):
                self._network.uncompile()
                self._compile_mode = None
        captured = _tensors(observation, noise, guidance)
        with fast_paths.no_recompiling(self._network):
            if self._captures and not fast_paths.agrees("CUDA graphs", capture_and_replay, expected, tolerance):
                self._graphs.clear()
                self._captures = False

    def _on_device(self) -> AbstractContextManager[object]:
        """Streams and graphs belong to a thread's current GPU, which is the first unless it is set."""
        return torch.cuda.device(self.model.device.index if self.model.device.type == "cuda" else -1)

    def _autocast(self) -> torch.autocast:
        # A cached cast would be freed after the capture, while the graph still reads it.
        enabled = self._precision == "mixed"
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def _tensors(observation: Observation, noise: FlowNoise, guidance: Guidance) -> list[Tensor]:
    parts = [observation.tokens, observation.token_mask, observation.speed, noise.time, noise.actions, noise.tracks]
    parts += [observation.state, guidance.actions, guidance.weights, guidance.max_weight, guidance.delay]
    return [*observation.images.values(), *(part for part in parts if part is not None)]


def _shapes(tensors: Sequence[Tensor]) -> object:
    return tuple((tensor.shape, tensor.dtype) for tensor in tensors)


def _replay(inputs: Sequence[Tensor], graph: Callable[[], Chunks], values: Sequence[Tensor]) -> Chunks:
    for target, value in zip(inputs, values, strict=True):
        target.copy_(value, non_blocking=True)
    return graph()
