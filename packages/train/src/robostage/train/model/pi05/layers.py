"""The three kinds of transformer layer: SigLIP's, Gemma's over the prefix, and the action expert's.

The prefix never attends to the expert's tokens, so it runs first and hands over only its keys and values. That one
path serves training, sampling, a frozen prefix, and several chunks from one prefix.

Shapes: B batch, S tokens, W width, V chunks that share a prefix, T tokens of one chunk.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from robostage.train.model.base import Layer
from robostage.train.model.linear import Float32Linear, Projections
from robostage.train.model.pi05.attention import GroupedAttention, flash_attention
from robostage.train.model.pi05.config import Pi05Config, VisionConfig

NORM_EPSILON = 1e-6


def _gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


class LayerNorm(nn.LayerNorm):
    """Takes float32 input with bf16 weights, as FSDP gathers them under mixed precision. On a CPU torch's does not."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class RMSNorm(nn.Module):
    """Gemma's norm, whose weight is stored less one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), NORM_EPSILON).to(x.dtype)


def modulate(x_TW: Tensor, modulation: Tensor, pinned_T: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`x_TW` normalised, scaled and shifted, and the gate of the branch that follows. Leading axes broadcast.

    `modulation` has a row for the chunk's flow time. With `pinned_T`, it has a second row for the tokens marked there.
    """
    if pinned_T is not None:
        modulation = modulation[..., 1:, :].where(pinned_T[..., None], modulation[..., :1, :])
    scale, shift, gate = modulation.chunk(3, dim=-1)
    return torch.addcmul(shift, functional.rms_norm(x_TW, x_TW.shape[-1:], eps=NORM_EPSILON), 1 + scale), gate


class AdaptiveRMSNorm(nn.Module):
    """A float32 norm whose scale and shift come from the flow time, with a gate for the branch that follows it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = Float32Linear(width, 3 * width)

    def forward(self, x_BVTW: Tensor, condition: Tensor, pinned_BVT: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return modulate(x_BVTW, self.dense(condition), pinned_BVT)


class GatedMLP(Projections):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__(("gate_proj", "up_proj"))
        self.gate_proj = nn.Linear(width, hidden_width, bias=False)
        self.up_proj = nn.Linear(width, hidden_width, bias=False)
        self.down_proj = nn.Linear(hidden_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x)
        return self.down_proj(_gelu(gate) * up)


class VisionAttention(Projections):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__(("q_proj", "k_proj", "v_proj"))
        self.heads = config.heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(config.width, config.width) for _ in range(4))

    def forward(self, x_BSW: Tensor) -> Tensor:
        queries, keys, values = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in self.project(x_BSW))
        return self.out_proj(functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))


class VisionLayer(Layer):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.attention_norm = LayerNorm(config.width, eps=NORM_EPSILON)
        self.attention = VisionAttention(config)
        self.mlp_norm = LayerNorm(config.width, eps=NORM_EPSILON)
        self.fc1 = nn.Linear(config.width, config.mlp_width)
        self.fc2 = nn.Linear(config.mlp_width, config.width)

    def _compute(self, x_BSW: Tensor) -> Tensor:
        x_BSW = x_BSW + self.attention(self.attention_norm(x_BSW))
        return x_BSW + self.fc2(_gelu(self.fc1(self.mlp_norm(x_BSW))))


class PrefixLayer(Layer):
    """Gives its output, keys and values. Nothing reads the last layer's output, so it has no weights to make one."""

    def __init__(self, config: Pi05Config, *, is_last: bool) -> None:
        super().__init__()
        self.is_last = is_last
        self.attention_norm = RMSNorm(config.prefix_width)
        self.attention = GroupedAttention(config, config.prefix_width, has_queries=not is_last)
        if not is_last:
            self.mlp_norm = RMSNorm(config.prefix_width)
            self.mlp = GatedMLP(config.prefix_width, config.prefix_mlp_width)

    def _compute(self, x_BSW: Tensor, rotary: Tensor, visible: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """`visible` is a mask of the keys, or the `sequence_starts` that ask for the flash kernel."""
        keys, values, *queries = self.attention(self.attention_norm(x_BSW), rotary)
        if self.is_last:
            return None, keys, values
        if visible.dtype == torch.bool:
            mixed = functional.scaled_dot_product_attention(queries[0], keys, values, attn_mask=visible)
        else:
            mixed = flash_attention(queries[0], keys, values, visible)
        x_BSW = x_BSW + self.attention.output(mixed, x_BSW.shape[1])
        return x_BSW + self.mlp(self.mlp_norm(x_BSW)), keys, values


class ExpertLayer(Layer):
    """Its input and output are float32 at every precision."""

    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        self.attention_norm = AdaptiveRMSNorm(config.expert_width)
        self.attention = GroupedAttention(config, config.expert_width)
        self.mlp_norm = AdaptiveRMSNorm(config.expert_width)
        self.mlp = GatedMLP(config.expert_width, config.expert_mlp_width)

    def _compute(
        self,
        x_BVTW: Tensor,
        condition: Tensor,
        rotary: Tensor,
        mask: Tensor,
        prefix_keys: Tensor,
        prefix_values: Tensor,
        pinned_BVT: Tensor | None = None,
    ) -> Tensor:
        dtype = self.mlp.down_proj.weight.dtype
        normed, gate = self.attention_norm(x_BVTW, condition, pinned_BVT)
        normed = normed.flatten(1, 2).to(dtype)
        keys, values, queries = self.attention(normed, rotary)
        keys, values = torch.cat([prefix_keys, keys], dim=2), torch.cat([prefix_values, values], dim=2)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        x_BVTW = x_BVTW + gate * self.attention.output(mixed, normed.shape[1]).view_as(x_BVTW)
        normed, gate = self.mlp_norm(x_BVTW, condition, pinned_BVT)
        return x_BVTW + gate * self.mlp(normed.to(dtype))
