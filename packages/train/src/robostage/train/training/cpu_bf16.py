"""bf16 arithmetic at float32's speed on a CPU.

Most CPUs have no bf16 instructions, and torch's fallback multiplies matrices up to 300 times more slowly than in
float32. Rounding a float32 product of bf16 inputs gives what a GPU's bf16 kernels give, since they also add in float32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ATEN = torch.ops.aten
_ATTENTION = _ATEN._scaled_dot_product_flash_attention_for_cpu
_PRODUCTS = {
    _ATEN.mm,
    _ATEN.addmm,
    _ATEN.bmm,
    _ATEN.convolution,
    _ATEN.convolution_backward,
    _ATTENTION,
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward,
}


def _is_bf16(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16


def _widened(value: Any) -> Any:
    return value.float() if _is_bf16(value) else value


class Float32Products(TorchDispatchMode):
    """It works below autograd, so the backward pass keeps the bf16 weights and not their float32 copies."""

    def __torch_dispatch__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.overloadpacket not in _PRODUCTS or not _is_bf16(args[0]):
            return function(*args, **kwargs)
        result = function(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})
        if function.overloadpacket is _ATTENTION:
            return result[0].bfloat16(), result[1]  # the log-sum-exp is float32 for bf16 inputs too
        if isinstance(result, tuple):
            return tuple(None if part is None else part.bfloat16() for part in result)
        return result.bfloat16()
