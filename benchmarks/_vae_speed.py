"""Frames a second through the SVD VAE's encoder alone, with random weights: one part of `gpu_check`."""

import time
from pathlib import Path

import click
import numpy as np
import torch
from diffusers import AutoencoderKLTemporalDecoder

from robostage.core.files import write_json
from robostage.preprocess.encoding.encoder import Encoder, Speedups
from robostage.preprocess.encoding.vae import Vae, load_vae

_BATCHES = 8


def full_size_vae() -> Vae:
    torch.manual_seed(0)
    model = AutoencoderKLTemporalDecoder(
        down_block_types=("DownEncoderBlock2D",) * 4, block_out_channels=(128, 256, 512, 512), layers_per_block=2
    )
    return Vae(model.eval().requires_grad_(False), "random weights", "random weights")


@click.command()
@click.option("--device", type=torch.device, default="cuda")
@click.option("--fast-paths/--no-fast-paths", default=True)
@click.option("--json", "json_file", type=Path, required=True)
def main(device: torch.device, fast_paths: bool, json_file: Path) -> None:
    on_gpu = device.type == "cuda"
    vae, size, fast = full_size_vae() if on_gpu else load_vae("stand-in"), 32 if on_gpu else 2, fast_paths and on_gpu
    encoder = Encoder(vae, device, size, Speedups(half=fast, compile=fast))
    frames = np.random.default_rng(0).integers(0, 256, (size, 192, 320, 3), np.uint8)
    encoder.encode(frames)  # the first batch compiles, and checks the speed-ups
    started = time.perf_counter()
    for _ in range(_BATCHES):
        encoder.encode(frames)
    rate = size * _BATCHES / (time.perf_counter() - started)
    write_json(json_file, {"frames_per_second": rate, "half": encoder.half, "compiled": encoder.compiled})


if __name__ == "__main__":
    main()
