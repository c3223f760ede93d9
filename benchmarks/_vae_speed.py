"""Frames a second through the SVD VAE's encoder alone, with random weights: one part of `gpu_check`."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLTemporalDecoder

from robostage.preprocess.encoding.encoder import Encoder, Speedups
from robostage.preprocess.encoding.vae import Vae, load_vae

_BATCHES = 8


def full_size_vae() -> Vae:
    torch.manual_seed(0)
    model = AutoencoderKLTemporalDecoder(
        down_block_types=("DownEncoderBlock2D",) * 4, block_out_channels=(128, 256, 512, 512), layers_per_block=2
    )
    return Vae(model.eval().requires_grad_(False), "random weights", "random weights")


def measure(device: str) -> Iterator[dict[str, Any]]:
    """Float32 eager first, and then half precision with compilation. A CPU rehearses with the plain stand-in."""
    on_gpu = device == "cuda"
    vae, size = (full_size_vae(), 32) if on_gpu else (load_vae("stand-in"), 2)
    frames = np.random.default_rng(0).integers(0, 256, (size, 192, 320, 3), np.uint8)

    def frames_per_second(encoder: Encoder) -> float:
        encoder.encode(frames)  # the first batch compiles, and checks the speed-ups
        started = time.perf_counter()
        for _ in range(_BATCHES):
            encoder.encode(frames)
        return size * _BATCHES / (time.perf_counter() - started)

    yield {"plain_frames_per_second": frames_per_second(Encoder(vae, torch.device(device), size))}
    fast = Encoder(vae, torch.device(device), size, Speedups(half=on_gpu, compile=on_gpu))
    yield {"frames_per_second": frames_per_second(fast), "half": fast.half, "compiled": fast.compiled}
