"""Rotary attention in which several query heads share each key head, and the kernels that can compute it.

A group's heads are laid out as more queries of their one key head, so no key is copied and every kernel applies.

Shapes: B batch, S tokens, W width, H query heads, K key heads, D head size, Q queries of one key head.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from robostage.train.model.linear import Projections
from robostage.train.model.pi05.config import Pi05Config

_ROTARY_BASE = 10_000.0


def rotary_angles(positions_BS: Tensor, head_dim: int) -> Tensor:
    """Cosines and signed sines for `_rotate`, for each half of a head: (2, B, S, 1, 2, D / 2)."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions_BS.device) / head_dim
    angles = positions_BS[:, :, None, None].float() * (1 / _ROTARY_BASE**exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cos, cos], dim=-2), torch.stack([-sin, sin], dim=-2)])


def _rotate(x_BSHD: Tensor, rotary: Tensor) -> Tensor:
    # Swapping the halves, in place of joining two results, lets the compiler make this one kernel.
    (cos, sin), halves = rotary, x_BSHD.unflatten(-1, (2, -1))
    return (halves * cos + halves.flip(-2) * sin).flatten(-2).to(x_BSHD.dtype)


def sequence_starts(present_BS: Tensor) -> Tensor:
    """What `flash_attention` takes in place of a mask. Each row must have its padding at the end.

    The flash kernel takes no mask, but it does take sequences of unequal lengths laid end to end. Each row becomes two
    of them, its tokens and its padding. No shape then depends on the data, so the CPU never waits to learn one.
    """
    lengths_B = present_BS.sum(dim=1)
    ends = torch.stack([lengths_B, present_BS.shape[1] - lengths_B], dim=1).flatten().cumsum(dim=0)
    return functional.pad(ends, (1, 0)).int()


def flash_attention(queries_BKQD: Tensor, keys_BKSD: Tensor, values_BKSD: Tensor, starts: Tensor) -> Tensor:
    """Self-attention within each sequence of `starts`. It needs CUDA and 16-bit floats."""
    (count, _, queries, _), keys = queries_BKQD.shape, keys_BKSD.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (queries_BKQD, keys_BKSD, values_BKSD))
    mixed = varlen_attn(q, k, v, starts * (queries // keys), starts, queries, keys)
    assert isinstance(mixed, Tensor)
    return mixed.unflatten(0, (count, queries)).transpose(1, 2)


def product_attention(queries_BKQD: Tensor, keys_BKSD: Tensor, values_BKSD: Tensor, mask: Tensor) -> Tensor:
    """Attention as two matrix products and a softmax.

    One chunk has a few hundred queries of one key head. A fused kernel gives those to a handful of a GPU's
    multiprocessors, and plain products are spread over all of them.
    """
    scores = (queries_BKQD @ keys_BKSD.mT).float() * queries_BKQD.shape[-1] ** -0.5
    return scores.where(mask, -torch.inf).softmax(dim=-1).to(values_BKSD.dtype) @ values_BKSD


class GroupedAttention(Projections):
    """The projections on both sides of the attention itself, which the layers choose."""

    def __init__(self, config: Pi05Config, width: int, *, has_queries: bool = True) -> None:
        super().__init__(("k_proj", "v_proj", "q_proj") if has_queries else ("k_proj", "v_proj"))
        self.kv_heads, self.head_dim = config.kv_heads, config.head_dim
        self.k_proj = nn.Linear(width, config.kv_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(width, config.kv_heads * config.head_dim, bias=False)
        if has_queries:
            self.q_proj = nn.Linear(width, config.heads * config.head_dim, bias=False)
            self.o_proj = nn.Linear(config.heads * config.head_dim, width, bias=False)

    def forward(self, x_BSW: Tensor, rotary: Tensor) -> list[Tensor]:
        """The keys and the values as (B, K, S, D), and then any queries as (B, K, Q, D)."""
        keys, values, *queries = (part.unflatten(-1, (-1, self.head_dim)) for part in self.project(x_BSW))
        grouped = [_rotate(x, rotary).unflatten(2, (self.kv_heads, -1)).transpose(1, 2).flatten(2, 3) for x in queries]
        return [_rotate(keys, rotary).transpose(1, 2), values.transpose(1, 2), *grouped]

    def output(self, mixed_BKQD: Tensor, tokens: int) -> Tensor:
        return self.o_proj(mixed_BKQD.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2))
