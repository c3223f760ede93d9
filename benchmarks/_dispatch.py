"""What a training step and a sampled chunk ask of the device, counted on fake tensors, so with no GPU and no memory.

torch cannot run a backward pass on fake CUDA tensors without a driver. So forward passes and sampling are counted on
fake CUDA tensors, and whole steps, with their collectives, on fake CPU tensors. Reading a value from either raises.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from robostage.train import TrainConfig
from robostage.train.model import FlowNoise, Observation, Pi05
from robostage.train.model.base import Layer, Model
from robostage.train.model.inputs import Guidance
from robostage.train.model.pi05.inference import InferencePi05
from robostage.train.objectives import objective_class
from robostage.train.objectives.base import Objective
from robostage.train.policy.sampler import inference_model
from robostage.train.training import learner as learner_module
from robostage.train.training.bench import RandomLoader
from robostage.train.training.learner import Learner
from robostage.train.training.memory import StepPlan
from robostage.train.training.ranks import Ranks
from robostage.train.training.tuning import trainable_model

_ATEN = torch.ops.aten
_READS = {_ATEN._local_scalar_dense, _ATEN.nonzero, _ATEN.masked_select, _ATEN.equal, _ATEN.is_nonzero}
_PRODUCTS = {_ATEN.mm, _ATEN.addmm, _ATEN.bmm, _ATEN._scaled_dot_product_efficient_attention}
_INDEXING = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_}
_FREE = {_ATEN._unsafe_view, _ATEN.empty, _ATEN.empty_like, _ATEN.new_empty, _ATEN.empty_strided}
_WEIGHT_SIZE = 2**16  # a cast of fewer numbers than this is not counted as one of weights


def kind_of(layer: Layer) -> str:
    return f"{'last ' if getattr(layer, 'is_last', False) else ''}{type(layer).__name__}"


class Counts(TorchDispatchMode):
    """Counts operations, among them those that make the CPU wait for the device, and the collectives."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.of, self.layer_depth, self.paused = Counter[str](), 0, False
        for layer in model.layers():
            layer.register_forward_pre_hook(lambda *_: self._enter_layer(1))
            layer.register_forward_hook(lambda *_: self._enter_layer(-1), prepend=True)

    def _enter_layer(self, change: int) -> None:
        self.layer_depth += change

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as an operation on the shard
        if function.namespace != "prim" and not self.paused:
            self._count(function, args, kwargs, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
        return function(*args, **kwargs)

    def _count(self, function: Any, args: Sequence[Any], kwargs: Any, tensors: list[Tensor]) -> None:
        operation = function.overloadpacket
        if function.namespace == "c10d":
            self.of["collectives"] += 1
            self.of["collective bytes"] += max(tensor.nbytes for tensor in tensors)
            return
        self.of["operations"] += 1
        by_mask = operation in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.of["reads"] += operation in _READS or by_mask
        target = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu")).type
        self.of["kernels"] += target == "cuda" and not function.is_view and operation not in _FREE
        if operation is _ATEN._to_copy and target != args[0].device.type:
            self.of["reads"] += target == "cpu"
            self.of["blocking copies"] += target != "cpu" and not kwargs.get("non_blocking")
        elif operation is _ATEN._to_copy and isinstance(args[0], torch.nn.Parameter) and args[0].numel() > _WEIGHT_SIZE:
            self.of["weights cast"] += args[0].numel()
        if operation in _PRODUCTS and self.layer_depth:
            self.of[f"{tensors[1].dtype} products in layers"] += 1

    def during(self, work: Callable[[], object]) -> Counter[str]:
        self.of = Counter()
        with self:
            work()
        return self.of

    def as_if_compiled(self, layer: Layer) -> None:
        """Make the layer one call forward and one back, as its compiled code is to Python."""
        counts = self

        class Compiled(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, count: int, *tensors: Tensor) -> Any:
                context.tensors = tensors
                counts.of[kind_of(layer)] += 1
                return counts._one_call(lambda: layer.eager(*tensors[:count]))

            @staticmethod
            def backward(context: Any, *_: Tensor) -> Any:
                gradients = (torch.empty_like(x) if x.requires_grad else None for x in context.tensors)
                return counts._one_call(lambda: (None, *gradients))

        layer.compiled = lambda *inputs: Compiled.apply(len(inputs), *inputs, *layer.parameters())

    def _one_call(self, work: Callable[[], Any]) -> Any:
        self.of["compiled calls"] += 1
        with mock.patch.object(self, "paused", True):
            return work()


@contextmanager
def _fake_tensors() -> Iterator[None]:
    def for_real(method: Callable[..., Observation]) -> Callable[..., Observation]:
        """The loader's tensors are on the CPU, where cutting and reading them costs the device nothing."""

        def call(*arguments: Any) -> Observation:
            with _disable_current_modes():
                return method(*arguments)

        return call

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch.object(Observation, "trimmed", for_real(Observation.trimmed)),
        mock.patch.object(Observation, "__getitem__", for_real(Observation.__getitem__)),
        mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor),  # it needs a driver
    ):
        yield


def _fused_attention(queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """With no driver to ask, torch would choose the attention that is made of many plain operations."""
    inputs = (x.to(torch.get_autocast_dtype("cuda")) for x in (queries, keys, values))
    return _ATEN._scaled_dot_product_efficient_attention(*inputs, None, False)[0]


@contextmanager
def _fake_cuda() -> Iterator[None]:
    with _fake_tensors(), mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention):
        # `torch.autocast` turns itself off when it finds no GPU.
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_cache_enabled(True)


@contextmanager
def _fake_process_group(world_size: int) -> Iterator[None]:
    """This process as rank 0 of `world_size`, whose collectives return at once."""
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        with mock.patch.dict("os.environ", WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)):
            yield
    finally:
        dist.destroy_process_group()


def random_objective(config: TrainConfig, rows: int) -> Objective[Any]:
    config = replace(config, batch_size=rows, data=replace(config.data, cameras=config.data.cameras or ("a", "b")))
    return objective_class(config.objective_name)(config, RandomLoader(config))


def count_forward(config: TrainConfig, *, tuned: bool) -> Counter[str]:
    objective, model = random_objective(config, 2), trainable_model(config)
    batch, counts, model.pinned_copies = objective.batch(1, 0, 1), Counts(model), tuned
    model.flash_attention = tuned
    with _fake_cuda():
        model.to_empty(device="cuda")
        return counts.during(lambda: objective.losses(model, batch))


def sampling_network(model: Pi05, *, rearranged: bool) -> tuple[Model, Callable[[Any], object]]:
    """The plain model or the sampler's, and a function that samples a batch from it as a CUDA graph would."""
    network = InferencePi05(model, model.config.sampling_steps) if rearranged else model

    def sample(batch: Any) -> object:
        noise = FlowNoise.draw(model.config, (1,)).map(model.to_device)
        return network.denoise(model.prepare(batch.observation), noise, Guidance.none(noise))

    return network, sample


def count_sampling(
    config: TrainConfig, *, cast_once: bool = True, rearranged: bool = True, compiled: bool = False
) -> Counter[str]:
    model, batch = (
        inference_model(config, "mixed" if cast_once else "float32"),
        random_objective(config, 1).batch(1, 0, 1),
    )
    model.pinned_copies, model.flash_attention = cast_once, rearranged
    with _fake_cuda():
        network, sample = sampling_network(model.to_empty(device="cuda"), rearranged=rearranged)
        counts = Counts(network)
        for layer in network.layers() if compiled else ():
            counts.as_if_compiled(layer)
        return counts.during(lambda: sample(batch))


def count_step(config: TrainConfig, *, tuned: bool, ranks: int = 1, micro_batches: int = 1) -> Counter[str]:
    """A whole step on rank 0: forward, backward, clipping, AdamW and the EMA. Several ranks shard with FSDP.

    AdamW is fused either way, since the plain one reads its own count of steps.
    """
    objective, model = random_objective(config, ranks * micro_batches), trainable_model(config)
    batch, counts = objective.batch(1, 0, ranks), Counts(model)
    for layer in model.layers() if tuned else ():
        counts.as_if_compiled(layer)
    with _fake_process_group(ranks):
        mesh = learner_module.init_device_mesh("cpu", (ranks,))  # a mesh reads its own ranks, so it cannot be fake
        with _fake_tensors(), mock.patch.object(learner_module, "init_device_mesh", return_value=mesh):
            learner = Learner(model.to_empty(device="cpu"), objective, Ranks("cpu"), shards=ranks)
            learner.follow(StepPlan(1, gather_once=tuned))
            return counts.during(lambda: learner.train_step(batch, 1))
