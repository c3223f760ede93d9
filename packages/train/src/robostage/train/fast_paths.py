"""Speed-ups for a GPU. Each is compared with the plain computation before it is used.

One that raises or disagrees is dropped with a message, so a fault in a driver, a compiler or a kernel costs speed and
never the result.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from robostage.core.cache import cache_folder
from robostage.core.progress import say
from robostage.train.model import Pi05
from robostage.train.model.attention import flash_attention, sequence_starts
from robostage.train.model.layers import Layer, LayeredModel

type Results = Sequence[Tensor | None]

# The largest relative error, by norm. Two correct bf16 computations of a layer's gradients differ by about 1%.
BF16_TOLERANCE, FLOAT32_TOLERANCE = 0.05, 5e-3

_COMPILED_CODE = "TORCHINDUCTOR_CACHE_DIR"
_BUCKET_STEP = 32
_BUCKET_QUANTILES = (0.5, 0.95, 1.0)
# cuDNN's attention is said to give NaN for key lengths of 64 mod 128 (pytorch issue 196678, unconfirmed).
_SUSPECT_KEY_LENGTHS = (192, 576)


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
    return tuple(sorted({-(-length // _BUCKET_STEP) * _BUCKET_STEP for length in chosen}))


def pin_copies(model: Pi05) -> bool:
    sample = torch.arange(4096.0)
    model.pinned_copies = True
    model.pinned_copies = agrees("pinned memory", lambda: [model.to_device(sample).cpu()], [sample], 0)
    return model.pinned_copies


def choose_attention(model: Pi05, precision: str, prefix_lengths: Sequence[int], *, chunks: int = 1) -> bool:
    """Keep only the attention kernels that agree with plain maths. Return whether the prefix can take the flash one.

    `prefix_lengths` are the numbers of prefix tokens that the model will see, and `chunks` share each prefix.
    """
    config, device = model.config, model.device
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    suffix, group = chunks * config.expert_tokens, config.heads // config.kv_heads
    lengths = sorted({*_SUSPECT_KEY_LENGTHS, *(length + extra for length in prefix_lengths for extra in (0, suffix))})

    def masked(queries: Tensor, keys: Tensor, values: Tensor, present: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values, attn_mask=present[:, None, None])

    def flash(queries: Tensor, keys: Tensor, values: Tensor, present: Tensor) -> Tensor:
        return flash_attention(queries, keys, values, sequence_starts(present))

    def unmasked(queries: Tensor, keys: Tensor, values: Tensor, _: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values)

    def gemma(attend: Callable[..., Tensor]) -> list[Tensor]:
        shapes = [(config.kv_heads, length, config.head_dim) for length in lengths]
        return [result for shape in shapes for result in _attention_trial(attend, shape, group, device, dtype)]

    def everything() -> list[Tensor]:
        vision = config.vision
        shape = (vision.heads, vision.tokens_per_image, vision.width // vision.heads)
        return gemma(masked) + _attention_trial(unmasked, shape, 1, device, dtype)

    with sdpa_kernel(SDPBackend.MATH):
        expected = everything()
    backends, tolerance = torch.backends.cuda, tolerance_for(precision)
    # These switches hold for the whole process. The least tried kernel goes first.
    for name, enable in (
        ("cuDNN attention", backends.enable_cudnn_sdp),
        ("flash attention", backends.enable_flash_sdp),
        ("memory-efficient attention", backends.enable_mem_efficient_sdp),
    ):
        if agrees(name, everything, expected, tolerance):
            break
        enable(False)
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and agrees("flash attention in the prefix", lambda: gemma(flash), expected[: 2 * len(lengths)], tolerance)
    )


@torch.enable_grad()
def _attention_trial(
    attend: Callable[..., Tensor], shape: tuple[int, int, int], group: int, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """The output and the gradients for two samples of (heads, length, head size), with `group` queries a key."""
    (heads, length, size), generator = shape, torch.Generator().manual_seed(0)
    direction, *inputs = (
        torch.randn(2, heads, rows * length, size, generator=generator).to(device, dtype).requires_grad_()
        for rows in (group, group, 1, 1)
    )
    # One sample has padding, as a shorter prompt does. Nothing reads what its padded tokens attend to.
    present = (torch.arange(length) < torch.tensor([[length], [length - min(9, length - 1)]])).to(device)
    output = attend(*inputs, present) * present.repeat_interleave(group, dim=1)[:, None, :, None]
    return [output.detach(), torch.cat(torch.autograd.grad(output, inputs, direction), dim=2)]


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
def compiling(model: LayeredModel, mode: str, precision: str) -> Iterator[None]:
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
def no_recompiling(model: LayeredModel) -> Iterator[None]:
    """Within the block, a shape that was not compiled runs eagerly, and never stalls the work for a new compilation."""
    if not model.is_compiled:
        yield
        return
    with torch.compiler.set_stance("eager_on_recompile"):
        yield
