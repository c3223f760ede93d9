"""Stable Video Diffusion's VAE, from a folder or the Hub, and the small stand-in for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from robostage.core.errors import RobostageError
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.preprocess.encoding.vae_files import REMEDY, SHRINK, WEIGHT_FILES, find_vae
from robostage.preprocess.settings import STAND_IN

STAND_IN_NOTICE = "the stand-in VAE, whose latents are for trial runs and are of no use to Ctrl-World"

_FRAMES_AT_ONCE = 64


@dataclass(frozen=True)
class Vae:
    model: Any  # diffusers' AutoencoderKLTemporalDecoder, in float32
    name: str  # the --svd-path that loads it
    fingerprint: str

    @property
    def stand_in(self) -> bool:
        return self.name == STAND_IN

    @property
    def scaling_factor(self) -> float:
        return float(self.model.config.scaling_factor)


def load_vae(svd_path: str | Path | None = None) -> Vae:
    """The VAE in a folder, under a Hub name, or the stand-in if and only if `svd_path` is "stand-in"."""
    name, file = find_vae(svd_path)
    if file is None:
        return Vae(_build_stand_in(), STAND_IN, "stand-in, version 1")
    model = _read_model(file)
    weights = {**model.encoder.state_dict(), **model.quant_conv.state_dict()}
    digest = bytes_fingerprint(*(weights[key].contiguous().numpy().data for key in sorted(weights)))
    return Vae(model, name, fingerprint([digest, model.config.scaling_factor]))


def split_moments(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The posterior's mean and standard deviation from the encoder's (N, 8, h, w), clamped as diffusers does."""
    mean, log_variance = np.split(moments, 2, axis=1)
    return mean, np.exp(0.5 * np.clip(log_variance, -30, 20))


def sample_latents(moments: Any, scaling_factor: float, seed: int, episode_id: str, view: int) -> np.ndarray:
    """A scaled sample of the posterior. The noise depends on the seed, id and view, never on the device or rank.

    `moments` is an array, or anything else that gives one for a slice of frames.
    """
    generator = np.random.default_rng(int(fingerprint([seed, episode_id, view]), 16))
    latents = generator.standard_normal((len(moments), *split_moments(moments[:1])[0].shape[1:]), np.float32)
    for start in range(0, len(latents), _FRAMES_AT_ONCE):
        frames = slice(start, start + _FRAMES_AT_ONCE)
        mean, deviation = split_moments(moments[frames])
        latents[frames] *= deviation
        latents[frames] += mean
    latents *= np.float32(scaling_factor)
    return latents


def _read_model(file: Path) -> Any:
    from diffusers import AutoencoderKLTemporalDecoder

    try:
        model, report = AutoencoderKLTemporalDecoder.from_pretrained(
            file.parent, variant=WEIGHT_FILES[file.name], use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise RobostageError(f"{file} is damaged, or does not fit its config.json.", REMEDY) from error
    if missing := sorted(report["missing_keys"]):
        raise RobostageError(f"{file} lacks {len(missing)} of the VAE's tensors, such as {missing[0]}.", REMEDY)
    return model.float().eval().requires_grad_(False)


def _build_stand_in() -> Any:
    """The real VAE's class with one narrow block, which works on frames averaged down to the latents' size."""
    from diffusers import AutoencoderKLTemporalDecoder

    with torch.random.fork_rng(devices=[]):
        model = AutoencoderKLTemporalDecoder(block_out_channels=(32,), layers_per_block=1).eval().requires_grad_(False)
    model.encoder.mid_block.attentions[0] = None  # most of the cost at this width
    # Contiguous, since norms of one channel a group are several times slower channels-last.
    model.encoder.register_forward_pre_hook(lambda _, inputs: functional.avg_pool2d(inputs[0], SHRINK).contiguous())
    model.decoder.register_forward_hook(lambda _, __, image: functional.interpolate(image, scale_factor=SHRINK))

    # Small seeded weights around a path that carries the three colours through, so that a preview shows the scene.
    generator = np.random.default_rng(0)
    for _, parameter in sorted(model.named_parameters()):
        parameter.copy_(torch.from_numpy(generator.normal(0, 0.002, parameter.shape)))
    for half in (model.encoder, model.decoder):
        for convolution in (half.conv_in, half.conv_out):
            convolution.weight += nn.init.dirac_(torch.empty_like(convolution.weight))
        # SiLU is nearly a straight line around 3, where its value is 2.86.
        half.conv_norm_out.weight[:4] = 0.4
        half.conv_norm_out.bias[:4] = 3
        half.conv_out.bias[:4] = -2.86
    for convolution in (model.quant_conv, model.decoder.time_conv_out):
        nn.init.dirac_(convolution.weight)
    model.quant_conv.bias[4:] = -8  # the log-variance: a narrow posterior
    return model
