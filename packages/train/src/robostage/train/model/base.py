"""The interface through which the trainer, the objectives and the policy use a model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from robostage.core.errors import SettingsError, choices_hint
from robostage.train.model.config import ModelConfig, Trainable
from robostage.train.model.inputs import Chunks, FlowNoise, Guidance, Losses, Observation, Targets

# Layers of one kind share their compiled code. As a CUDA graph, that code would reuse its output's memory, and each
# prefix layer would overwrite the keys that the expert still needs from the layer before.
_WITHOUT_CUDA_GRAPHS: dict[str | None, str] = {
    "reduce-overhead": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
}


class Layer(nn.Module):
    """The unit of activation checkpointing, of compilation and of sharding, nested in that order."""

    checkpointing = False
    compiled: Callable[..., Any] | None = None

    def forward(self, *inputs: Tensor) -> Any:
        return (self.compiled or self.eager)(*inputs)

    def eager(self, *inputs: Tensor) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(self._compute, *inputs, use_reentrant=False)
        return self._compute(*inputs)

    def _compute(self, *inputs: Any, **named: Any) -> Any:
        raise NotImplementedError


class FileLayout(NamedTuple):
    """How a file of weights names a model's tensors."""

    library: str
    keys: Mapping[str, str]
    """The file's key for each of the model's names. Its other keys stand under themselves."""
    spelling: Callable[[str], str | None] = str
    """The key that such a file would have for one of the model's names."""
    unread: Mapping[str, tuple[int, ...]] = {}
    """The shapes of tensors that such a file must have, although the model does not use them."""


class Model(nn.Module):
    """A subclass names the `kind` of its settings, and gives `losses` and `denoise`. The rest has defaults."""

    kind: ClassVar[str]
    classes: ClassVar[dict[str, type["Model"]]] = {}

    token_buckets: tuple[int, ...] = ()
    """The text lengths to pad to, so that compiled layers and CUDA graphs meet only a few shapes."""
    cuts_long_prompts = False
    """For warming up only: force every batch into the one bucket, even if that cuts its prompts short."""
    pinned_copies = False
    """Whether inputs go to the GPU through pinned memory, which lets the CPU run on during the copy."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Model.classes[cls.kind] = cls

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def losses(self, observation: Observation, targets: Targets, noise: FlowNoise) -> Losses:
        """Each chunk's loss, shaped as `noise.time`. The inputs are on the model's device."""
        raise NotImplementedError

    def errors(self, observation: Observation, targets: Targets, noise: FlowNoise) -> Losses:
        """As `losses`, but `actions` has each entry's error, and 0 where it is not valid. This gives all their mean."""
        means = self.losses(observation, targets, noise).actions[..., None, None]
        return Losses((means * targets.action_mask[..., None]).expand_as(noise.actions), None)

    def denoise(
        self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None, *, steps: int | None = None
    ) -> Chunks:
        """Chunks that follow `guidance`, from inputs on the device. So that a CUDA graph can capture it, it never
        copies to or from the CPU."""
        raise NotImplementedError

    def for_sampling(self, steps: int) -> "Model":
        """A model whose `denoise` is quicker, if this one can be rearranged once its weights are final."""
        return self

    def choose_kernels(self, precision: str, cameras: int, buckets: Sequence[int], *, fast: bool) -> list[str]:
        """On a GPU, check the kernels for prompts of these lengths. Return the names of the fast paths taken."""
        return []

    def fresh_weights(self, names: Sequence[str], seed: int) -> Iterator[tuple[str, Tensor]]:
        """The starting values of these parameters and buffers."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            fresh = type(self)(self.config)
        values = fresh.state_dict() | dict(fresh.named_buffers())
        return ((name, values[name]) for name in names)

    def may_start_fresh(self, name: str) -> bool:
        """Whether base weights may lack this parameter, or have it where this model does not."""
        return False

    def layout_of(self, keys: Sequence[str]) -> FileLayout:
        return FileLayout("robostage", {key: key for key in keys})

    def float32_parameters(self) -> set[nn.Parameter]:
        """The parameters that are held and used in float32 at every precision."""
        return set()

    def add_lora(self, rank: int, expert_rank: int) -> None:
        raise SettingsError(f"The model {self.config.kind!r} takes no adapters.", "Use --trainable all.")

    def set_trainable(self, part: Trainable, *, image_encoder: bool = False) -> None:
        """Freeze all but `part`, and any `image_encoder`."""
        if part != "all":
            parts = get_args(Trainable.__value__)
            remedy = "Use --trainable all." if part in parts else choices_hint(part, parts)
            raise SettingsError(f"Unknown part to train: {part!r}.", remedy)
        self.requires_grad_(True)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, observation: Observation, targets: Targets, noise: FlowNoise, by_entry: bool = False) -> Losses:
        """`losses`, or with `by_entry` `errors`, for a batch on any device.

        With several noises for a chunk, the targets get an axis for them.
        """
        shape = observation.speed.shape
        self._check_chunks(observation, targets, shape)
        self._check_chunks(observation, noise, shape + noise.time.shape[len(shape) :])
        targets = targets.map(self.to_device)
        if noise.time.ndim > len(shape):
            targets = targets.map(lambda tensor: tensor.unsqueeze(len(shape)))
        compute = self.errors if by_entry else self.losses
        return compute(self.prepare(observation), targets, noise.map(self.to_device))

    @torch.no_grad()
    def sample(
        self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None, *, steps: int | None = None
    ) -> Chunks:
        """Actions, and tracks if there is a track head, by Euler steps from `noise`."""
        self._check_chunks(observation, noise, observation.speed.shape)
        guidance = None if guidance is None else guidance.map(self.to_device)
        return self.denoise(self.prepare(observation), noise.map(self.to_device), guidance, steps=steps)

    def prepare(self, observation: Observation) -> Observation:
        """`observation` trimmed and on the model's device. The image masks stay where they can be read for free."""
        if self.cuts_long_prompts:
            kept = torch.arange(observation.tokens.shape[1]) < self.token_buckets[0]
            observation = dataclasses.replace(observation, token_mask=observation.token_mask & kept)
        trimmed = observation.trimmed(self.token_buckets)
        moved = dataclasses.replace(trimmed, image_masks={}).map(self.to_device)
        return dataclasses.replace(moved, image_masks=trimmed.image_masks)

    def to_device(self, tensor: Tensor) -> Tensor:
        if self.pinned_copies and tensor.is_cpu:
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def sample_actions(self, observation: Observation, noise: FlowNoise, *, steps: int | None = None) -> Tensor:
        return self.sample(observation, noise, steps=steps).actions

    def _check_chunks(self, observation: Observation, chunks: Targets | FlowNoise, shape: torch.Size) -> None:
        config, name = self.config, type(chunks).__name__
        if observation.speed.ndim > 1 and config.speed_integration != "modulation":
            raise SettingsError(
                f"Several speeds cannot share a prefix with speed integration {config.speed_integration!r}.",
                "Use --data.speed-integration modulation.",
            )
        for part, width in (("actions", config.action_dim), ("tracks", config.track_head_dim)):
            tensor = getattr(chunks, part)
            expected = (*shape, config.action_horizon, width) if width else None
            actual = None if tensor is None else tuple(tensor.shape)
            if actual != expected:
                raise SettingsError(f"{name}.{part} has shape {actual}, but this model expects {expected}.")
            if tensor is not None and tensor.dtype != torch.float32:
                raise SettingsError(
                    f"{name}.{part} is {tensor.dtype}, but the model's inputs must stay float32.",
                    "Under FSDP, set cast_forward_inputs=False.",
                )

    def layers(self) -> list[Layer]:
        """Every transformer layer, in the order in which they run."""
        return [module for module in self.modules() if isinstance(module, Layer)]

    def set_checkpointing(self, enabled: bool) -> None:
        """Keep only each layer's input, and compute the layer again for the backward pass."""
        for layer in self.layers():
            layer.checkpointing = enabled

    def compile_layers(self, mode: str | None = None, *, dynamic: bool | None = None) -> None:
        """Compile by layer, without CUDA graphs. Layers of a kind share their code, and parameters keep their names."""
        # Every kind of layer goes through `Layer.eager`, so all their shapes count against that one function's limit.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        # DDP would split each graph to overlap communication, which already happens between layers.
        torch._dynamo.config.optimize_ddp = False
        for layer in self.layers():
            layer.compiled = torch.compile(layer.eager, mode=_WITHOUT_CUDA_GRAPHS.get(mode, mode), dynamic=dynamic)

    def uncompile(self) -> None:
        for layer in self.layers():
            layer.compiled = None

    @property
    def is_compiled(self) -> bool:
        return any(layer.compiled is not None for layer in self.layers())

    def cast(self, dtype: torch.dtype, *, only_frozen: bool = False) -> Self:
        """Hold the weights in `dtype`, but for `float32_parameters`."""
        kept = self.float32_parameters()
        for weight in self.parameters():
            if weight not in kept and not (only_frozen and weight.requires_grad):
                weight.data = weight.data.to(dtype)
        return self
