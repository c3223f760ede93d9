"""LoRA (Hu et al., 2021) on the attention and MLP of Gemma and of the action expert.

As in openpi, alpha equals the rank, so an adapter's product is added unscaled.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

ADAPTER_PARAMETERS = ("lora_a", "lora_b")


class LoraLinear(nn.Module):
    """A linear map plus a low-rank one. `weight` keeps its name, so base weights load as they would without it."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight = base.weight
        self.lora_a = nn.Parameter(base.weight.new_zeros(rank, base.in_features))
        self.lora_b = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight) + functional.linear(functional.linear(x, self.lora_a), self.lora_b)


def add_adapters(layers: Iterable[nn.Module], rank: int) -> None:
    """Adapt every attention and MLP projection of `layers`. The adapters are zero until the weights are filled."""
    for layer in layers:
        for name, module in list(layer.named_modules()):
            if name.endswith("_proj") and isinstance(module, nn.Linear):
                layer.set_submodule(name, LoraLinear(module, rank))


def is_adapter(name: str) -> bool:
    return name.endswith(ADAPTER_PARAMETERS)


def adapter_names(weight_name: str) -> list[str]:
    return [weight_name.removesuffix("weight") + part for part in ADAPTER_PARAMETERS]


def merged_weight(weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """The one matrix that an adapted layer applies. It is float32, since bf16 would round a small change away."""
    return torch.addmm(weight.float(), lora_b.float(), lora_a.float())
