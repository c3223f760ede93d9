"""DINOv2's patches, which tell one small object from another where a convolutional network's maps do not."""

from typing import Any

import torch
from torch.nn import functional

from robostage.core.errors import RobostageError
from robostage.pbrl.encoding.networks import create_network, projected
from robostage.pbrl.settings import OBJECT_MODEL

# Changing any of these changes the features: raise cache.FEATURES_VERSION with them.
_SIDE, _CHANNELS = 224, 128
_BLOCK = 8  # of 12. Later blocks mix the arm's pose into every patch.


def load_network() -> Any:
    try:
        return create_network(OBJECT_MODEL, pretrained=True, img_size=_SIDE, num_classes=0)
    except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
        raise RobostageError(
            f"The weights of DINOv2 could not be downloaded ({type(error).__name__}).",
            f"Run `hf download timm/{OBJECT_MODEL}` where the Hub can be reached, and share its cache through "
            "HF_HOME. Or choose another --scorer.",
        ) from error


class ObjectEncoder:
    """From floats in 0..255, as (frames, 3, height, width), to (frames, cells, channels)."""

    def __init__(self, device: torch.device) -> None:
        self._network = load_network().eval().to(device)
        config = self._network.pretrained_cfg
        self._mean, self._std = (torch.tensor(config[name], device=device).view(-1, 1, 1) for name in ("mean", "std"))

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        pixels = functional.interpolate(pixels, (_SIDE, _SIDE), mode="bilinear", antialias=True)
        [patches] = self._network.forward_intermediates(
            (pixels / 255 - self._mean) / self._std,
            indices=[_BLOCK],
            norm=True,
            stop_early=True,
            intermediates_only=True,
        )
        return projected(functional.normalize(patches.flatten(2).transpose(1, 2), dim=-1), _CHANNELS)
