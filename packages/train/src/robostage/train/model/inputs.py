"""Batches that go into the model and come out of it.

Shapes: B samples, V speeds of one sample, T steps of a chunk, L text tokens. The V axis is there only when several
speeds share one prefix pass, which `modulation` allows; it is then on `speed`, the targets and the noise alike.
The noise, and so the losses, may have one more axis after those, for several noises that share the pass.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from robostage.train.model.config import ModelConfig

# Text is padded to a multiple of this, which suits a GPU's attention kernels.
TOKEN_BUCKET = 8

_EARLIEST_TIME = 0.001


@dataclass(frozen=True)
class _Batch:
    """A dataclass of tensors that share their first axis."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `function` applied to every tensor."""

        def apply(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: function(tensor) for name, tensor in value.items()}
            return None if value is None else function(value)

        return type(self)(**{part.name: apply(getattr(self, part.name)) for part in dataclasses.fields(self)})

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu))

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[rows])


@dataclass(frozen=True)
class Observation(_Batch):
    """What the policy is told. The model moves it to its own device; one left on the CPU spares a GPU a wait."""

    images: dict[str, Tensor]
    """By camera, in the prefix's order: (B, size, size, 3), as uint8 or as floats in -1..1."""
    tokens: Tensor
    """(B, L) int64, padded on the right."""
    token_mask: Tensor
    """(B, L) bool, false for padding."""
    speed: Tensor
    """(B,) or (B, V) float32. Only `soft_prompt` and `modulation` read it."""
    image_masks: dict[str, Tensor] = field(default_factory=dict)
    """By camera: (B,) bool, false where the view is absent. A camera that is not listed is always there."""
    state: Tensor | None = None
    """(B, width), normalised. PI0.5 reads the state from the tokens instead."""

    def trimmed(self, buckets: Sequence[int] = ()) -> "Observation":
        """Without the cameras that no sample has, and with the text cut or padded to the shortest bucket that holds it.

        Where none of `buckets` does, the length is the next multiple of `TOKEN_BUCKET`.
        """
        used = self.token_mask.any(dim=0).nonzero()
        longest = int(used[-1]) + 1 if len(used) else 1
        length = min((bucket for bucket in buckets if bucket >= longest), default=0)
        padding = (0, (length or min(_bucketed(longest), self.tokens.shape[1])) - self.tokens.shape[1])
        images = {
            camera: image
            for camera, image in self.images.items()
            if camera not in self.image_masks or self.image_masks[camera].any()
        }
        return dataclasses.replace(
            self,
            images=images,
            image_masks={name: mask for name, mask in self.image_masks.items() if name in images and not mask.all()},
            tokens=functional.pad(self.tokens, padding),
            token_mask=functional.pad(self.token_mask, padding),
        )


@dataclass(frozen=True)
class Targets(_Batch):
    """Normalised float32 chunks. Masked entries are out of the loss, but the model sees them, so keep them finite."""

    actions: Tensor
    """(B, [V,] T, action_dim)."""
    action_mask: Tensor
    """(B, [V,] T) bool, false past the episode's end."""
    tracks: Tensor | None = None
    """(B, [V,] T, track_head_dim)."""
    track_mask: Tensor | None = None
    """Bool, shaped as `tracks`: false for padded steps and lost points."""


@dataclass(frozen=True)
class FlowNoise(_Batch):
    """The random part of one training step, in float32. Sampling reads only its actions and tracks."""

    time: Tensor
    """(B, [V]): 1 is pure noise and 0 is the data."""
    actions: Tensor
    tracks: Tensor | None = None
    delay: Tensor | None = None
    """Shaped as `time`: how many of a chunk's first actions stay clean, in a model that learns real-time chunking."""

    @classmethod
    def draw(
        cls, config: ModelConfig, shape: Sequence[int], generator: torch.Generator | None = None, *, copies: int = 1
    ) -> Self:
        """Noise for `shape`, which is (B,) or (B, V). It is drawn on the CPU, so a seed means the same everywhere.

        Several `copies` of each chunk's noise add an axis after those.
        """
        shape = (*shape, copies) if copies > 1 else tuple(shape)
        # Each copy's time comes from its own equal share of the distribution, so together they cover it evenly.
        uniform = (torch.rand(shape, generator=generator) + torch.arange(copies)) / copies
        # A power of a uniform number follows Beta(alpha, 1), and unlike torch's Beta it takes a generator.
        time = uniform ** (1 / config.time_alpha)
        chunk = (*shape, config.action_horizon)
        return cls(
            time=_EARLIEST_TIME + (1 - _EARLIEST_TIME) * time,
            actions=torch.randn(*chunk, config.action_dim, generator=generator),
            tracks=torch.randn(*chunk, config.track_head_dim, generator=generator) if config.track_head_dim else None,
            delay=torch.randint(config.max_delay + 1, shape, generator=generator) if config.max_delay else None,
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*([getattr(part, each.name) for each in dataclasses.fields(cls)] for part in parts), strict=True)
        return cls(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Guidance(_Batch):
    """The old chunk that real-time chunking joins a new one to. With no weights and no delay it changes nothing."""

    actions: Tensor
    """(B, T, action_dim), normalised and padded."""
    weights: Tensor
    """(B, T), from 0 to 1."""
    max_weight: Tensor
    """(B,): the limit on the pull, which grows without bound towards both ends of the flow."""
    delay: Tensor
    """(B,) int64: how many first steps are set to the old chunk's. Only a model with a `max_delay` reads it."""

    @classmethod
    def none(cls, noise: FlowNoise) -> Self:
        actions, time = torch.zeros_like(noise.actions), torch.ones_like(noise.time)
        return cls(actions, torch.zeros_like(actions[..., 0]), time, torch.zeros_like(time, dtype=torch.int64))

    def steer(self, chunk: Tensor, velocity: Tensor, time: float, steps: int) -> Tensor:
        """`velocity`, turned so that the clean chunk that it points at comes nearer to the old one.

        As in lerobot, the model's Jacobian is taken to be the identity, so no backward pass is needed.
        """
        error = (self.actions - (chunk - time * velocity)) * self.weights[..., None]
        wanted = (time**2 + (1 - time) ** 2) / (time * (1 - time)) if time < 1 else math.inf
        # A pull of `steps` removes the whole error in one Euler step, and a stronger one would overshoot.
        return velocity - self.max_weight.clamp(max=min(wanted, steps))[..., None, None] * error


class Losses(NamedTuple):
    """Each chunk's mean error over its valid entries, as (B, [V]) float32.

    Chunks count equally, so the mean over a batch does not depend on how the batch is split between processes.
    """

    actions: Tensor
    tracks: Tensor | None


class Chunks(NamedTuple):
    """Sampled chunks, still normalised and padded: (B, [V,] T, width) float32."""

    actions: Tensor
    tracks: Tensor | None


def pad_tokens(prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """`Observation.tokens` and `Observation.token_mask` for encoded prompts of any lengths."""
    lengths = [len(prompt) for prompt in prompts]
    width = _bucketed(max(*lengths, 1))
    tokens = torch.tensor([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts], dtype=torch.int64)
    return tokens, torch.arange(width) < torch.tensor(lengths)[:, None]


def _bucketed(length: int) -> int:
    return -(-length // TOKEN_BUCKET) * TOKEN_BUCKET
