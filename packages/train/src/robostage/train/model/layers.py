"""The three kinds of transformer layer: SigLIP's, Gemma's over the prefix, and the action expert's.

The prefix never attends to the expert's tokens, so it runs first and hands over only its keys and values. That one
path serves training, sampling, a frozen prefix, and several speeds from one prefix.

Shapes: B batch, S tokens, W width, K key heads, D head size, V speeds, T tokens of one speed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from robostage.train.model.config import Pi05Config, VisionConfig

NORM_EPSILON = 1e-6
_ROTARY_BASE = 10_000.0
# Layers of one kind share their compiled code. As a CUDA graph, that code would reuse its output's memory, and each
# prefix layer would overwrite the keys that the expert still needs from the layer before.
_WITHOUT_CUDA_GRAPHS: dict[str | None, str] = {
    "reduce-overhead": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
}


def rotary_angles(positions_BS: Tensor, head_dim: int) -> Tensor:
    """Cosines and sines for `_rotate`, as (2, B, S, 1, D / 2)."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions_BS.device) / head_dim
    angles = positions_BS[:, :, None, None].float() * (1 / _ROTARY_BASE**exponents)
    return torch.stack([angles.cos(), angles.sin()])


def _rotate(x_BSHD: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary
    first, second = x_BSHD.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x_BSHD.dtype)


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


class AdaptiveRMSNorm(nn.Module):
    """A norm whose scale and shift come from the flow time, with a gate for the branch that follows it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, x_BVTW: Tensor, condition_BVW: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, gate = self.dense(condition_BVW).unsqueeze(2).chunk(3, dim=-1)
        normed = functional.rms_norm(x_BVTW.float(), x_BVTW.shape[-1:], eps=NORM_EPSILON)
        return torch.addcmul(shift.float(), normed, 1 + scale.float()).to(x_BVTW.dtype), gate


class GatedMLP(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden_width, bias=False)
        self.up_proj = nn.Linear(width, hidden_width, bias=False)
        self.down_proj = nn.Linear(hidden_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(_gelu(self.gate_proj(x)) * self.up_proj(x))


class GroupedAttention(nn.Module):
    """Rotary attention in which several query heads share each key head."""

    def __init__(self, config: Pi05Config, width: int, *, has_queries: bool = True) -> None:
        super().__init__()
        self.kv_heads, self.head_dim = config.kv_heads, config.head_dim
        self.k_proj = nn.Linear(width, config.kv_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(width, config.kv_heads * config.head_dim, bias=False)
        if has_queries:
            self.q_proj = nn.Linear(width, config.heads * config.head_dim, bias=False)
            self.o_proj = nn.Linear(config.heads * config.head_dim, width, bias=False)

    def keys_and_values(self, x_BSW: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        keys = _rotate(self.k_proj(x_BSW).unflatten(-1, (-1, self.head_dim)), rotary)
        values = self.v_proj(x_BSW).unflatten(-1, (-1, self.head_dim))
        return keys.transpose(1, 2), values.transpose(1, 2)

    def forward(self, x_BSW: Tensor, rotary: Tensor, keys_BKSD: Tensor, values_BKSD: Tensor, mask: Tensor) -> Tensor:
        """`mask` has one row for all queries, or a row for each head of a group within each token."""
        queries = _rotate(self.q_proj(x_BSW).unflatten(-1, (-1, self.head_dim)), rotary)
        # A group's heads are laid out as more queries of their one key head. No key is copied, and every fused
        # kernel that takes a mask applies; with `enable_gqa` CUDA's memory-efficient one would not.
        queries = queries.unflatten(2, (self.kv_heads, -1)).transpose(1, 2).flatten(2, 3)
        mixed = functional.scaled_dot_product_attention(queries, keys_BKSD, values_BKSD, attn_mask=mask)
        return self.o_proj(mixed.unflatten(2, (x_BSW.shape[1], -1)).transpose(1, 2).flatten(2))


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


class LayeredModel(nn.Module):
    """A model whose heavy work is in `Layer`s. This is all that the learner knows of one."""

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

    def cast_frozen(self, dtype: torch.dtype) -> None:
        for weight in self.parameters():
            if not weight.requires_grad:
                weight.data = weight.data.to(dtype)


class VisionLayer(Layer):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.attention_norm = LayerNorm(config.width, eps=NORM_EPSILON)
        self.attention = nn.ModuleDict(
            {name: nn.Linear(config.width, config.width) for name in ("q_proj", "k_proj", "v_proj", "out_proj")}
        )
        self.mlp_norm = LayerNorm(config.width, eps=NORM_EPSILON)
        self.fc1 = nn.Linear(config.width, config.mlp_width)
        self.fc2 = nn.Linear(config.mlp_width, config.width)

    def _compute(self, x_BSW: Tensor) -> Tensor:
        normed = self.attention_norm(x_BSW)
        queries, keys, values = (
            self.attention[name](normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
        x_BSW = x_BSW + self.attention["out_proj"](mixed.transpose(1, 2).flatten(2))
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

    def _compute(self, x_BSW: Tensor, rotary: Tensor, mask: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        normed = self.attention_norm(x_BSW)
        keys, values = self.attention.keys_and_values(normed, rotary)
        if self.is_last:
            return None, keys, values
        x_BSW = x_BSW + self.attention(normed, rotary, keys, values, mask)
        return x_BSW + self.mlp(self.mlp_norm(x_BSW)), keys, values


class ExpertLayer(Layer):
    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        self.attention_norm = AdaptiveRMSNorm(config.expert_width)
        self.attention = GroupedAttention(config, config.expert_width)
        self.mlp_norm = AdaptiveRMSNorm(config.expert_width)
        self.mlp = GatedMLP(config.expert_width, config.expert_mlp_width)

    def _compute(
        self,
        x_BVTW: Tensor,
        condition_BVW: Tensor,
        rotary: Tensor,
        mask: Tensor,
        prefix_keys: Tensor,
        prefix_values: Tensor,
    ) -> Tensor:
        normed, gate = self.attention_norm(x_BVTW, condition_BVW)
        normed = normed.flatten(1, 2)
        keys, values = self.attention.keys_and_values(normed, rotary)
        keys, values = torch.cat([prefix_keys, keys], dim=2), torch.cat([prefix_values, values], dim=2)
        x_BVTW = x_BVTW + gate * self.attention(normed, rotary, keys, values, mask).view_as(x_BVTW)
        normed, gate = self.mlp_norm(x_BVTW, condition_BVW)
        return x_BVTW + gate * self.mlp(normed)
