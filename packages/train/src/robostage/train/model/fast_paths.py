"""Speed-ups for a GPU. Each is compared with the plain computation before it is used.

One that raises or disagrees is dropped with a message, so a fault in a driver, a compiler or a kernel costs speed and
never the result.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from robostage.core.cache import cache_folder
from robostage.core.progress import say
from robostage.train.model.base import Layer, Model

type Results = Sequence[Tensor | None]

# The largest relative error, by norm. Two correct bf16 computations of a layer's gradients differ by about 1%.
BF16_TOLERANCE, FLOAT32_TOLERANCE = 0.05, 5e-3

_COMPILED_CODE = "TORCHINDUCTOR_CACHE_DIR"
_BUCKET_STEP = 32
_BUCKET_QUANTILES = (0.5, 0.95, 1.0)


def tolerance_for(precision: str) -> float:
    return FLOAT32_TOLERANCE if precision == "float32" else BF16_TOLERANCE


def relative_error(results: Results, expected: Results) -> float:
    """The worst of the tensors' relative errors, by norm. A NaN or an infinity in `results` makes it infinite."""
    errors = [
        (ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-20)
        for ours, theirs in zip(results, expected, strict=True)
        if ours is not None and theirs is not None
    ]
    return torch.stack(errors).nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def agrees(name: str, fast: Callable[[], Results], expected: Results, tolerance: float) -> bool:
    """Whether `fast` gives `expected`. If not, this says why the path called `name` is not used."""
    try:
        error = relative_error(fast(), expected)
        fault = "" if error <= tolerance else f"its results differ from the plain ones by {error:.1%}"
    except Exception as failure:  # a missing compiler, an old GPU or a fault in a kernel can raise anything
        fault = f"{type(failure).__name__}: {str(failure).strip().partition('\n')[0]}"
    if fault:
        say(f"Warning: not using {name} ({fault}). The plain path gives the same result, more slowly.")
    return not fault


def token_buckets(prompt_lengths: Iterable[int]) -> tuple[int, ...]:
    """Up to three text lengths that hold all the prompts, so that a few long ones do not slow every batch."""
    lengths = sorted(prompt_lengths)
    chosen = (lengths[round(quantile * (len(lengths) - 1))] for quantile in _BUCKET_QUANTILES)
    return tuple(sorted({-(-max(length, 1) // _BUCKET_STEP) * _BUCKET_STEP for length in chosen}))


def pin_copies(model: Model) -> bool:
    sample = torch.arange(4096.0)
    model.pinned_copies = True
    model.pinned_copies = agrees("pinned memory", lambda: [model.to_device(sample).cpu()], [sample], 0)
    return model.pinned_copies


def _keep_compiled_code() -> None:
    """torch keeps compiled code in the temporary folder, which a requeued job no longer has. A user's choice stands."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch sets this variable to its own default as it is imported.
    if os.environ.get(_COMPILED_CODE, default_cache_dir()) == default_cache_dir():
        with suppress(OSError):  # with a read-only home, torch's own folder still serves
            (folder := cache_folder("compiled")).mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[_COMPILED_CODE] = str(folder)


def compilations() -> Counter[str]:
    """How many graphs this process has "compiled", and how many it has "reused" from an earlier one."""
    counts = torch._dynamo.utils.counters["inductor"]
    compiled = counts["fxgraph_cache_miss"] + counts["fxgraph_cache_bypass"]
    return Counter(compiled=compiled, reused=counts["fxgraph_cache_hit"])


@contextmanager
def compiling(model: Model, mode: str, precision: str) -> Iterator[None]:
    """Compile `model`'s layers for the shapes that they meet in the block, and check each against the eager layer.

    The check is inside the layer, where FSDP has gathered the weights and no collective runs, so one rank can fall back
    without the others. After a failure the whole model is eager again.
    """
    _keep_compiled_code()
    model.compile_layers(mode, dynamic=False)
    compiled = {layer: layer.compiled for layer in model.layers()}
    verdicts: dict[object, bool] = {}

    def checked_call(layer: Layer, fast: Callable[..., Any], *inputs: Tensor) -> Any:
        weights = tuple((weight.shape, weight.requires_grad) for weight in layer.parameters())
        variant = (type(layer), weights, *((x.shape, x.dtype, x.stride(), x.requires_grad) for x in inputs))
        if variant not in verdicts and all(verdicts.values()):
            verdicts[variant] = _layer_agrees(layer, fast, inputs, tolerance_for(precision))
        return (fast if all(verdicts.values()) else layer.eager)(*inputs)

    for layer, fast in compiled.items():
        assert fast is not None
        layer.compiled = functools.partial(checked_call, layer, fast)
    try:
        yield
    finally:
        for layer, fast in compiled.items():
            layer.compiled = fast if all(verdicts.values()) else None


def _layer_agrees(layer: Layer, fast: Callable[..., Any], inputs: Sequence[Tensor], tolerance: float) -> bool:
    """This must not raise: it runs in the middle of a forward pass, for which the other ranks are waiting."""
    try:
        expected = _outputs_and_gradients(layer, layer.eager, inputs)
    except torch.OutOfMemoryError:
        say("Warning: not using compiled layers (no memory is left to check them). Raise --gradient-accumulation.")
        return False
    return agrees("compiled layers", lambda: _outputs_and_gradients(layer, fast, inputs), expected, tolerance)


def _outputs_and_gradients(layer: Layer, function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    detached = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    result = function(*detached)
    outputs = [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]
    if not (differentiable := [x for x in outputs if x.requires_grad]):
        return outputs
    generator = torch.Generator().manual_seed(0)
    directions = [torch.randn(x.shape, generator=generator).to(x) for x in differentiable]
    of_inputs = [x for x in detached if x.requires_grad]
    of_weights = [weight for weight in layer.parameters() if weight.requires_grad]
    with torch.autocast(outputs[0].device.type, enabled=False):
        gradients = torch.autograd.grad(differentiable, [*of_inputs, *of_weights], directions)
    # The weights' gradients count as one, since that of a key's bias is zero but for rounding.
    joined = [torch.cat([x.flatten() for x in gradients[len(of_inputs) :]])] if of_weights else []
    return [*(x.detach() for x in outputs), *gradients[: len(of_inputs)], *joined]


@contextmanager
def no_recompiling(model: Model) -> Iterator[None]:
    """Within the block, a shape that was not compiled runs eagerly, and never stalls the work for a new compilation."""
    with torch.compiler.set_stance("eager_on_recompile") if model.is_compiled else nullcontext():
        yield
