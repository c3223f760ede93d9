"""Which of a GPU's attention kernels can be trusted at PI0.5's sizes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from robostage.train.model.fast_paths import agrees, tolerance_for
from robostage.train.model.pi05.attention import flash_attention, sequence_starts
from robostage.train.model.pi05.config import Pi05Config

# cuDNN's attention is said to give NaN for key lengths of 64 mod 128 (pytorch issue 196678, unconfirmed).
_SUSPECT_KEY_LENGTHS = (192, 576)


def choose_attention(config: Pi05Config, device: torch.device, precision: str, prefix_lengths: Sequence[int]) -> bool:
    """Keep only the attention kernels that agree with plain maths. Return whether the prefix can take the flash one.

    `prefix_lengths` are the numbers of prefix tokens that the model will see.
    """
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    suffix, group = config.expert_tokens, config.heads // config.kv_heads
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
