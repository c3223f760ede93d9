"""Chunks from a model as fast as its device allows: weights cast once, compiled layers, and CUDA graphs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from robostage.train import fast_paths
from robostage.train.configs import TrainConfig
from robostage.train.model import Chunks, FlowNoise, Observation, Pi05
from robostage.train.model.inputs import Guidance
from robostage.train.model.lora import LoraLinear
from robostage.train.model.weights import empty_model


def inference_model(config: TrainConfig, precision: str) -> Pi05:
    """An empty model whose weights have the dtypes in which training at `precision` computed with them."""
    model = empty_model(config.model)
    if config.trainable == "lora" and precision != "float32":
        # Merged into a bf16 weight, a change under half its last digit would round away. So the adapters stay apart.
        model.add_lora(config.lora.rank, config.lora.expert_rank)
    if precision == "bfloat16":
        model.bfloat16()
    elif precision == "mixed":
        model.set_trainable(config.trainable)
        model.cast_frozen(torch.bfloat16)
        # Autocast would cast these on every call. The heads stay float32, since they set the activations' dtype.
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d | LoraLinear) and "_head." not in name:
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
    """Calls `Pi05.sample`. After `tune`, inputs of the shapes that it was shown take the fast paths."""

    def __init__(self, model: Pi05, precision: str) -> None:
        self.model, self._precision = model, precision
        self._graphs: dict[object, tuple[list[Tensor], Callable[[], Chunks]]] = {}

    def __call__(self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None) -> Chunks:
        with self._on_device(), self._autocast(), fast_paths.no_recompiling(self.model):
            if self._graphs and not observation.image_masks:
                # One graph serves both kinds of request, since guidance with no weight changes nothing.
                pull = Guidance.none(noise) if guidance is None else guidance
                inputs = _tensors(observation.trimmed(self.model.token_buckets), noise, pull)
                if captured := self._graphs.get(_shapes(inputs)):
                    return _replay(*captured, inputs)
            return self.model.sample(observation, noise, guidance)

    def tune(self, observation: Observation, buckets: Sequence[int], *, compile_mode: str | None) -> list[str]:
        """Set up the fast paths for batches like `observation`, and name those that passed their checks."""
        model, config = self.model, self.model.config
        names = ["pinned copies"] if fast_paths.pin_copies(model) else []
        lengths = [config.prefix_length(len(observation.images), bucket) for bucket in buckets]
        fast_paths.choose_attention(config, model.device, self._precision, lengths)
        noise = FlowNoise.draw(config, observation.speed.shape, torch.Generator().manual_seed(0))
        cases = []
        for bucket in buckets:
            model.token_buckets = (bucket,)
            cases.append((model.prepare(observation), noise.map(model.to_device)))
        model.token_buckets = tuple(buckets)

        def sample_all() -> list[Tensor | None]:
            return [chunk for case in cases for chunk in model.denoise(*case)]

        with self._on_device(), self._autocast():
            if compile_mode:
                expected = sample_all()
                with fast_paths.compiling(model, compile_mode, self._precision):
                    passed = fast_paths.agrees("compiled layers", sample_all, expected, self._tolerance)
                if not passed:
                    model.uncompile()
            names += ["compiled layers"] * model.is_compiled
            with fast_paths.no_recompiling(model):
                if all(self._capture(*case) for case in cases):
                    return [*names, "CUDA graphs"]
        self._graphs.clear()
        return names

    def _capture(self, observation: Observation, noise: FlowNoise) -> bool:
        # The check uses other inputs than the capture, since a graph that ignored its inputs would pass on the same.
        other = dataclasses.replace(
            observation,
            images={camera: 255 - image for camera, image in observation.images.items()},
            tokens=observation.tokens.roll(1, dims=1),
        )
        other_noise = noise.map(torch.neg)
        other_guidance = Guidance(noise.actions.roll(1, dims=-1), noise.actions[..., 0].sigmoid(), noise.time + 1)
        expected = self.model.denoise(other, other_noise, other_guidance)
        captured = observation.map(torch.clone), noise.map(torch.clone), Guidance.none(noise)
        inputs = _tensors(*captured)

        def capture_and_replay() -> Chunks:
            graph = capture_cuda_graph(functools.partial(self.model.denoise, *captured))
            self._graphs[_shapes(inputs)] = (inputs, graph)
            return _replay(inputs, graph, _tensors(other, other_noise, other_guidance))

        return fast_paths.agrees("CUDA graphs", capture_and_replay, expected, self._tolerance)

    @property
    def _tolerance(self) -> float:
        return fast_paths.tolerance_for(self._precision)

    def _on_device(self) -> AbstractContextManager[object]:
        """Streams and graphs belong to a thread's current GPU, which is the first unless it is set."""
        return torch.cuda.device(self.model.device.index if self.model.device.type == "cuda" else -1)

    def _autocast(self) -> torch.autocast:
        # A cached cast would be freed after the capture, while the graph still reads it.
        enabled = self._precision == "mixed"
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def _tensors(observation: Observation, noise: FlowNoise, guidance: Guidance) -> list[Tensor]:
    parts = [observation.tokens, observation.token_mask, observation.speed, noise.time, noise.actions, noise.tracks]
    parts += [guidance.actions, guidance.weights, guidance.max_weight]
    return [*observation.images.values(), *(part for part in parts if part is not None)]


def _shapes(tensors: Sequence[Tensor]) -> object:
    return tuple((tensor.shape, tensor.dtype) for tensor in tensors)


def _replay(inputs: Sequence[Tensor], graph: Callable[[], Chunks], values: Sequence[Tensor]) -> Chunks:
    for target, value in zip(inputs, values, strict=True):
        target.copy_(value, non_blocking=True)
    actions, tracks = graph()
    return Chunks(actions.clone(), None if tracks is None else tracks.clone())  # the next replay overwrites them
