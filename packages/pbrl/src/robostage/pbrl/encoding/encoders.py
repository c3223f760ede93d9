"""Pretrained image encoders, each with its own checkpoint layout and preprocessing."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import timm
import torch
from torch.nn import functional

from robostage.core.devices import choose_device
from robostage.core.errors import RobostageError, SettingsError
from robostage.core.progress import say
from robostage.pbrl.encoding.networks import create_network, projected
from robostage.pbrl.encoding.objects import ObjectEncoder
from robostage.pbrl.encoding.published import published_weights
from robostage.pbrl.encoding.weights import load_strictly, read_weights
from robostage.pbrl.scorers import SCORERS
from robostage.pbrl.settings import TIMM_PREFIX, VideoSettings

# Changing these or any preprocessing changes the features: raise cache.FEATURES_VERSION with them.
_PIXEL_GRID = 32
_DEEP_GRID, _SHALLOW_GRID, _CHANNELS = 8, 16, 64
_LARGEST_USEFUL_SIDE = 256


@dataclass(frozen=True)
class Preprocessing:
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    divisor: float = 255.0
    short_side: int | None = None
    crop: int | None = None
    fixed_size: tuple[int, int] | None = None
    only_shrink: bool = False
    antialias: bool = True

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """From floats in 0..255, as (frames, 3, height, width), to the network's input."""
        size = self._resized(*pixels.shape[-2:])
        if size != pixels.shape[-2:]:
            pixels = functional.interpolate(pixels, size, mode="bilinear", antialias=self.antialias)
        if self.crop:
            top, left = (round((side - self.crop) / 2) for side in size)
            pixels = pixels[..., top : top + self.crop, left : left + self.crop]
        mean, std = (pixels.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (pixels / self.divisor - mean) / std

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        short = min(height, width)
        if self.fixed_size:
            return self.fixed_size
        if not self.short_side or height == width == self.crop or (self.only_shrink and short <= self.short_side):
            return height, width
        return height * self.short_side // short, width * self.short_side // short


_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_CLIP_INPUT = Preprocessing(_CLIP_MEAN, _CLIP_STD, short_side=224, crop=224, antialias=False)
# The architecture, the outputs of its last linear layer (0 where the pooled map is the feature), and the input.
_NAMED = {
    "imagenet_resnet18": ("resnet18", 0, Preprocessing()),
    "r3m_resnet18": ("resnet18", 0, Preprocessing()),
    "vip_resnet50": ("resnet50", 1024, Preprocessing(short_side=256, crop=224)),
    "liv_resnet50": ("resnet50_clip", 1024, _CLIP_INPUT),
}


class Encoder:
    """From uint8 frames (N, height, width, 3) to arrays: `pooled`, and the maps that `Features` holds."""

    def __init__(self, settings: VideoSettings) -> None:
        self.name = settings.feature_extractor
        self.device = choose_device(settings.device)
        network, self._preprocess = _load_timm(settings) if self.name not in _NAMED else _load_named(settings)
        self._network = network.eval().to(self.device, memory_format=torch.channels_last)
        self._half = self.device.type == "cuda"
        self._objects = ObjectEncoder(self.device) if SCORERS[settings.scorer].reads_objects else None

    @torch.inference_mode()
    def __call__(self, frames: np.ndarray) -> dict[str, np.ndarray]:
        pixels = torch.from_numpy(frames).to(self.device).permute(0, 3, 1, 2).float()
        inputs = self._preprocess(pixels)
        pooled, shallow, deep = self._forward(inputs)
        if self._half and not pooled.isfinite().all():
            say(f"{self.name} overflows in half precision, so it goes on in float32.")
            self._half = False
            pooled, shallow, deep = self._forward(inputs)
        if not pooled.isfinite().all():
            raise RobostageError(f"{self.name} gives NaN or infinity.", "Check its weights, or use another encoder.")
        arrays = {
            "pooled": pooled,
            "pixels": _cells(pixels, _PIXEL_GRID).round().byte(),
            "shallow": _compact(shallow, _SHALLOW_GRID).half(),
            "deep": _compact(deep, _DEEP_GRID).half(),
        }
        if self._objects is not None:
            arrays["objects"] = self._objects(pixels).half()
        return {name: array.contiguous().cpu().numpy() for name, array in arrays.items()}

    def _forward(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The network's own feature, and maps from a quarter and three quarters of its depth, for locating things."""
        network = self._network
        try:
            with torch.autocast(self.device.type, torch.float16, enabled=self._half):
                if hasattr(network, "forward_intermediates"):
                    last, maps = network.forward_intermediates(inputs)
                    pooled, deep = network.forward_head(last), maps[(len(maps) - 1) * 3 // 4]
                    shallow = maps[(len(maps) - 1) // 4]
                else:
                    deep = network.forward_features(inputs)
                    pooled = network.forward_head(deep)
                    if deep.ndim != 4 or deep.shape[1] != network.num_features:
                        deep = pooled[..., None, None]
                    shallow = deep
        except torch.OutOfMemoryError as error:
            raise RobostageError(f"{self.device} has no room for {self.name}.", "Choose another device.") from error
        except (RuntimeError, AssertionError) as error:
            raise SettingsError(
                f"{self.name} cannot encode frames of {tuple(inputs.shape[-2:])} pixels: {error}.",
                "Choose another --feature-extractor.",
            ) from error
        return pooled.float(), shallow.float(), deep.float()


def _cells(maps: torch.Tensor, grid: int) -> torch.Tensor:
    """(frames, channels, height, width) as (frames, cells, channels). Videos of any size give the same cells."""
    return functional.adaptive_avg_pool2d(maps, grid).flatten(2).transpose(1, 2)


def _compact(maps: torch.Tensor, grid: int) -> torch.Tensor:
    """Unit vectors on a small grid, with few channels."""
    cells = functional.normalize(_cells(maps, grid), dim=-1)
    return cells if cells.shape[-1] <= _CHANNELS else projected(cells, _CHANNELS)


def _load_named(settings: VideoSettings) -> tuple[Any, Preprocessing]:
    name = settings.feature_extractor
    (architecture, outputs, preprocessing), published = _NAMED[name], published_weights(name)
    path = published.locate(settings.encoder_weights)
    weights = read_weights(published, path)
    network = create_network(architecture, num_classes=outputs)
    if name == "liv_resnet50":
        from timm.models.byobnet import checkpoint_filter_fn

        weights = checkpoint_filter_fn({f"visual.{key}": value for key, value in weights.items()}, network)
    load_strictly(network, weights if outputs else _without_classifier(weights, network), name, path)
    # PGPG's code gives R3M pixels in 0..255 where it expects 0..1.
    undivided = settings.published and name == "r3m_resnet18"
    return network, replace(preprocessing, divisor=1.0) if undivided else preprocessing


def _load_timm(settings: VideoSettings) -> tuple[Any, Preprocessing]:
    name, model = settings.feature_extractor, settings.feature_extractor.removeprefix(TIMM_PREFIX)
    published = published_weights(name)
    unknown = f"Use a name from timm.list_pretrained(), such as {TIMM_PREFIX}resnet18.a1_in1k."
    try:
        config = timm.get_pretrained_cfg(model, allow_unregistered=True) if timm.is_model(model) else None
    except RuntimeError as error:
        raise SettingsError(f"timm has no weights called {model!r}.", unknown) from error
    if config is None:
        raise SettingsError(f"timm has no model {model!r}.", unknown)
    if settings.encoder_weights is not None:
        path = published.locate(settings.encoder_weights)
        network = create_network(model, num_classes=0)
        load_strictly(network, _without_classifier(read_weights(published, path), network), name, path)
    elif not config.has_weights:
        raise SettingsError(f"timm has no pretrained weights for {model}.", "Name a file with --encoder-weights.")
    else:
        try:
            network = create_network(model, num_classes=0, pretrained=True)
        except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
            raise published.download_failed(error) from error
    size = config.input_size[1:]
    return network, Preprocessing(
        config.mean,
        config.std,
        fixed_size=size if config.fixed_input_size else None,
        short_side=max(_LARGEST_USEFUL_SIDE, min(size)),
        only_shrink=True,
    )


def _without_classifier(weights: dict[str, torch.Tensor], network: Any) -> dict[str, torch.Tensor]:
    heads = network.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    return {name: value for name, value in weights.items() if not name.startswith(prefixes)}
