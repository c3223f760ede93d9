"""Images, text, the speed and the flow time, each turned into vectors."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from robostage.train.model.config import LEVELS_PER_UNIT, NUMBER_LEVELS
from robostage.train.model.linear import Float32Linear, without_autocast
from robostage.train.model.pi05.config import Pi05Config
from robostage.train.model.pi05.layers import NORM_EPSILON, VisionLayer

_SHORTEST_PERIOD, _LONGEST_PERIOD = 4e-3, 4.0


class Keypoints(nn.Module):
    """One vector from the centres of mass of learned feature maps, in the manner of a spatial softmax.

    The mass is a map's square above its mean. Unlike a softmax's, that moves smoothly between the cells of a coarse
    map, and finds a small object before anything has been learned.
    """

    def __init__(self, channels: int, count: int, width: int) -> None:
        super().__init__()
        self.maps = nn.Conv2d(channels, count, 3, padding=1, bias=False)
        self.output = nn.Linear(2 * count, width)

    def forward(self, x_BCHW: Tensor) -> Tensor:
        maps_BPK = self.maps(x_BCHW).permute(0, 2, 3, 1).flatten(1, 2)
        mass_BPK = functional.relu(maps_BPK - maps_BPK.mean(dim=1, keepdim=True)).square()
        side = torch.linspace(-2, 2, x_BCHW.shape[-1], dtype=mass_BPK.dtype, device=mass_BPK.device)
        centres_B2K = torch.cartesian_prod(side, side).T @ mass_BPK / (mass_BPK.sum(dim=1, keepdim=True) + NORM_EPSILON)
        return self.output(centres_B2K.flatten(1))[..., None, None]


class VisionEncoder(nn.Module):
    """SigLIP, then a projection to the prefix's width."""

    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        vision = config.vision
        channels = (3, *vision.stem_widths)
        self.stem = nn.ModuleList(nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in itertools.pairwise(channels))
        patch_size = vision.patch_size // 2 ** len(self.stem)
        self.patches = (
            Keypoints(channels[-1], vision.keypoints, vision.width)
            if vision.keypoints
            else nn.Conv2d(channels[-1], vision.width, patch_size, stride=patch_size)
        )
        self.positions = nn.Parameter(torch.zeros(vision.tokens_per_image, vision.width))
        self.numbers = nn.Linear(config.number_slots, vision.width) if vision.reads_numbers else None
        self.layers = nn.ModuleList(VisionLayer(vision) for _ in range(vision.depth))
        self.norm = nn.LayerNorm(vision.width, eps=NORM_EPSILON)
        self.projection = nn.Linear(vision.width, config.prefix_width)

    def forward(self, images_BHW3: Tensor, numbers_BN: Tensor | None = None) -> Tensor:
        if images_BHW3.dtype == torch.uint8:
            images_BHW3 = images_BHW3.float() / 127.5 - 1
        x = images_BHW3.to(self.positions.dtype).permute(0, 3, 1, 2)
        with without_autocast(x):
            for convolution in self.stem:
                x = functional.relu(convolution(x))
            x = self.patches(x).flatten(2).transpose(1, 2) + self.positions
            if self.numbers is not None and numbers_BN is not None:
                x = x + self.numbers(numbers_BN.to(self.positions.dtype))[:, None]
        x = x.to(self.norm.weight.dtype)
        for layer in self.layers:
            x = layer(x)
        return self.projection(self.norm(x))


class TokenEmbedding(nn.Module):
    """A table of words. A number token is instead a point on its slot's own line, so unseen values make sense."""

    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        self.words = nn.Embedding(config.vocab_size, config.prefix_width)
        self.numbers = nn.Embedding(config.number_slots, 2 * config.prefix_width) if config.number_slots else None

    def forward(self, tokens_BL: Tensor) -> Tensor:
        scale = math.sqrt(self.words.embedding_dim)
        if self.numbers is None:
            return self.words(tokens_BL) * scale
        is_number, slot, value = self._decode(tokens_BL)
        origin, direction = self.numbers(slot).chunk(2, dim=-1)
        numbers = origin + value[..., None].to(origin.dtype) * direction
        return torch.where(is_number[..., None], numbers, self.words(tokens_BL.masked_fill(is_number, 0))) * scale

    def values_by_slot(self, tokens_BL: Tensor, slots: int) -> Tensor:
        """The numbers that each prompt spells out, and 0 in a slot that it does not use."""
        is_number, slot, value = self._decode(tokens_BL)
        return value.new_zeros(len(value), slots).scatter_add(1, slot, value * is_number)

    def _decode(self, tokens_BL: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        code = tokens_BL - self.words.num_embeddings
        value = (code % NUMBER_LEVELS - NUMBER_LEVELS // 2) / LEVELS_PER_UNIT
        return code >= 0, code.clamp(min=0) // NUMBER_LEVELS, value


class SoftPrompt(nn.Module):
    """Learned prefix tokens for each listed speed, blended linearly for a speed between two of them."""

    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        self.speeds = config.soft_prompt_speeds
        self.tokens = nn.Parameter(torch.zeros(len(self.speeds), config.soft_prompt_p, config.prefix_width))

    def forward(self, speed_B: Tensor) -> Tensor:
        place = torch.zeros_like(speed_B)
        for slower, faster in itertools.pairwise(self.speeds):
            place = place + ((speed_B - slower) / (faster - slower)).clamp(0, 1)
        shares = (1 - (place[:, None] - torch.arange(len(self.speeds), device=place.device)).abs()).clamp(min=0)
        blended = (shares[:, :, None, None] * self.tokens).sum(dim=1)
        return (blended * math.sqrt(self.tokens.shape[-1])).to(self.tokens.dtype)


class SpeedModulation(nn.Module):
    """What the speed adds to the expert's time embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = Float32Linear(1, width)
        self.output = Float32Linear(width, width)

    def forward(self, speed: Tensor) -> Tensor:
        # The logarithm puts half speed and double speed equally far from 1.
        return self.output(functional.silu(self.hidden(speed.log2()[..., None])))


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = Float32Linear(width, width)
        self.output = Float32Linear(width, width)

    def forward(self, time: Tensor) -> Tensor:
        # Angles reach 1,571 radians, where float32 is off by 1e-4. Apple's GPUs have nothing better.
        precise = torch.float32 if time.is_mps else torch.float64
        fractions = torch.linspace(0, 1, self.hidden.in_features // 2, dtype=precise, device=time.device)
        periods = _SHORTEST_PERIOD * (_LONGEST_PERIOD / _SHORTEST_PERIOD) ** fractions
        angles = time[..., None].to(precise) * (2 * math.pi / periods)
        waves = torch.cat([angles.sin(), angles.cos()], dim=-1)
        return functional.silu(self.output(functional.silu(self.hidden(waves))))
