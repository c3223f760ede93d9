"""What the GPU tests share. They need no dataset and no download, and ROBOSTAGE_TEST_DEVICE=cpu rehearses them."""

import os
from dataclasses import replace

import pytest
import torch

from robostage.train import get_config
from robostage.train.model import Pi05Config, VisionConfig
from robostage.train.model.weights import fill_weights
from robostage.train.training.bench import RandomLoader

DEVICE = os.environ.get("ROBOSTAGE_TEST_DEVICE", "cuda")
needs_device = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")

# The published head sizes, which decide the attention kernels, around small layers.
SMALL = Pi05Config(
    vision=VisionConfig(image_size=56, width=144, depth=1, heads=2, mlp_width=128),
    depth=2,
    prefix_width=128,
    prefix_mlp_width=256,
    expert_width=64,
    expert_mlp_width=128,
    vocab_size=512,
    sampling_steps=3,
)
TOKENS = 64


def small_config(model=SMALL, **changes):
    preset = get_config("pi05")
    return replace(preset, model=model, batch_size=4, data=replace(preset.data, cameras=("a", "b")), **changes)


@torch.no_grad()
def scrambled(empty):
    """`empty` on the device with no weight left at zero, where adapters and modulations would hide their faults."""
    model, generator = fill_weights(empty, None, device=DEVICE), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        scale = 0.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight += scale * torch.randn(weight.shape, generator=generator).to(weight)
    return model


def uneven_batch(config):
    """Four observations and their targets. Each has its own speed and length of prompt, and one has no padding."""
    batch = RandomLoader(config, TOKENS).batch(0)
    mask = torch.arange(TOKENS) < torch.tensor([[40], [TOKENS], [3], [17]])
    return replace(batch.observation, token_mask=mask, speed=torch.tensor([0.5, 1, 1.5, 2])), batch.targets


def autocast(precision="mixed"):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "mixed", cache_enabled=False)
