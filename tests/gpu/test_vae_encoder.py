"""preprocess's VAE encoder on a GPU, against float32 on the CPU."""

import numpy as np
import pytest
import torch

from robostage.preprocess.encoding.encoder import Encoder, Speedups, posterior_error
from robostage.preprocess.encoding.vae import Vae
from tests.gpu.support import DEVICE, needs_cuda, needs_device

pytestmark = needs_device
FRAMES = np.random.default_rng(0).integers(0, 256, (11, 6, 10, 3), np.uint8).repeat(32, axis=1).repeat(32, axis=2)


def narrow_vae():
    """It has the real one's four levels."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    levels = {"down_block_types": ("DownEncoderBlock2D",) * 4, "block_out_channels": (32,) * 4}
    return Vae(diffusers.AutoencoderKLTemporalDecoder(**levels).eval().requires_grad_(False), "narrow", "narrow")


def test_batches_that_overlap_give_the_cpus_latents():
    on_gpu = DEVICE == "cuda"
    expected = Encoder(narrow_vae(), torch.device("cpu"), 4).encode(FRAMES)
    encoder = Encoder(narrow_vae(), torch.device(DEVICE), 4, Speedups(half=on_gpu, compile=on_gpu))
    # As in a conversion, batches are queued before earlier ones are read, and the last is short.
    queued = [encoder.start([FRAMES[start : start + 1], FRAMES[start + 1 : start + 4]]) for start in (0, 4, 8)]
    assert posterior_error(np.concatenate([result() for result in queued]), expected) <= 0.01
    assert encoder.half == encoder.compiled == on_gpu


@needs_cuda
def test_cuda_recovers_from_running_out_of_memory():
    frames = np.tile(FRAMES[:8], (32, 1, 1, 1))
    encoder = Encoder(narrow_vae(), torch.device("cuda"), len(frames))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / torch.cuda.mem_get_info()[1])
    try:
        moments = encoder.encode(frames)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert encoder.batch_size < len(frames) and posterior_error(moments[-8:], moments[:8]) < 0.01
