"""Starting values, for a model trained from scratch and for the parts that base weights do not have."""

import math
import zlib

import torch
from torch import Tensor

from robostage.train.model.pi05.config import Pi05Config

_BRANCH_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "fc2.weight")


def initial_value(config: Pi05Config, name: str, shape: torch.Size, seed: int) -> Tensor:
    """The parameter `name` before training.

    Each parameter has a random stream of its own, so models that differ in one part start alike in the others.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))

    def normal(deviation: float, size: tuple[int, ...] = shape) -> Tensor:
        return torch.empty(size).normal_(std=deviation, generator=generator)

    if name.endswith("lora_a"):
        return torch.empty(shape).uniform_(-1, 1, generator=generator) / math.sqrt(shape[1])
    if name.endswith("lora_b"):
        return torch.zeros(shape)  # so that the adapted model starts out equal to its base
    if name == "soft_prompt.tokens":
        # The speeds start in order along a line, so a blend of two already means the speed between them.
        origin, direction = normal(config.prefix_width**-0.5, (2, *shape[1:]))
        return origin + torch.tensor(config.soft_prompt_speeds).log2()[:, None, None] * direction
    if name.startswith("text."):
        return normal(config.prefix_width**-0.5)
    if name == "vision.positions":
        return normal(0.2)
    if name.endswith("dense.bias"):
        # The gates start open. Closed ones would keep every gradient from the prefix until they had grown.
        return torch.tensor([0.0, 0.0, 1.0]).repeat_interleave(shape[0] // 3)
    if name == "speed_modulation.hidden.bias":
        return normal(1.0)
    if name.startswith("vision.") and name.endswith("norm.weight"):
        return torch.ones(shape)
    if len(shape) == 1 or name.endswith("dense.weight") or name == "speed_modulation.output.weight":
        return torch.zeros(shape)
    weight = normal(_gain(config, name) / math.sqrt(math.prod(shape[1:])))
    return _colour_first(weight) if name == "vision.stem.0.weight" and config.vision.colour_first else weight


def _colour_first(filters_OCHW: Tensor) -> Tensor:
    """Turn random filters towards patches of colour, and away from brightness.

    Texture and shading vary far more than hue. Through plain filters they drown a small object, and thousands of
    steps pass before the model finds it.
    """
    brightness = filters_OCHW.mean(dim=1, keepdim=True)
    colour = filters_OCHW - brightness
    return brightness / 4 + 2 * colour + 6 * colour.mean(dim=(2, 3), keepdim=True)


def _gain(config: Pi05Config, name: str) -> float:
    if name.startswith("vision.stem."):
        return math.sqrt(2)
    if name.endswith("head.output.weight"):
        return 0.1
    if name.endswith(_BRANCH_OUTPUTS):
        return 1 / math.sqrt(2 * (config.vision.depth if name.startswith("vision.") else config.depth))
    return 1.0
