"""Linear maps that stay in float32, and groups of them that sampling merges into one product."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robostage.train.model.lora import LoraLinear


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


class Float32Linear(nn.Linear):
    """Computes in float32, whatever the precision of the rest of the model."""

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            return functional.linear(x.float(), self.weight.float(), self.bias.float())


def _stacked(parameters: Sequence[Tensor]) -> Tensor:
    """The parameters joined by rows. Each becomes a view of the result, so that their memory is held only once."""
    whole = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, rows in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        parameter.data = rows
    return whole


class MergedLinear(nn.Module):
    """Linear maps of one input as a single product, for a model whose weights and device no longer change.

    The first halves of LoRA's adapters join that product, and their second halves make one more.
    """

    weight: Tensor
    bias: Tensor | None
    lora_b: Tensor | None

    def __init__(self, maps: Sequence[Any]) -> None:
        super().__init__()
        self.widths = [len(each.weight) for each in maps]
        adapted = [each for each in maps if isinstance(each, LoraLinear)]
        tensors = {
            "weight": _stacked([*(each.weight for each in maps), *(each.lora_a for each in adapted)]),
            "bias": None if adapted or maps[0].bias is None else _stacked([each.bias for each in maps]),
            "lora_b": torch.block_diag(*(each.lora_b.detach() for each in adapted)) if adapted else None,
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        y = functional.linear(x, self.weight, self.bias)
        if self.lora_b is not None:
            y, low_rank = y.split(list(self.lora_b.shape), dim=-1)
            y = y + functional.linear(low_rank, self.lora_b)
        return y.split(self.widths, dim=-1)


class Projections(nn.Module):
    """A module whose linear maps called `names` all read the same input."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = tuple(names)
        self.merged: MergedLinear | None = None

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return [getattr(self, name)(x) for name in self.names] if self.merged is None else self.merged(x)

    def merge(self) -> None:
        """Make `project` one product. The maps no longer learn after this."""
        self.merged = MergedLinear([getattr(self, name) for name in self.names])
