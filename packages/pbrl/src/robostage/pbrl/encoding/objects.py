"""DINOv2's patches, which tell one small object from another where a convolutional network's maps do not."""

from typing import Any

import numpy as np
import timm
import torch
from torch.nn import functional

from robostage.core.errors import RobostageError
from robostage.pbrl.settings import OBJECT_MODEL

# Changing any of these changes the features: raise cache.FEATURES_VERSION with them.
_SIDE, _CHANNELS = 224, 128
_BLOCK = 8  # of 12. Later blocks mix the arm's pose into every patch.


def load_network() -> Any:
    try:
        with torch.random.fork_rng(devices=[]):
            return timm.create_model(OBJECT_MODEL, pretrained=True, img_size=_SIDE, num_classes=0)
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
        # A fixed random projection keeps the distances between patches, and bounds the cache's size.
        projection = np.random.RandomState(0).standard_normal((self._network.num_features, _CHANNELS)) / _CHANNELS**0.5
        self._projection = torch.tensor(projection, dtype=torch.float32, device=device)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        pixels = functional.interpolate(pixels, (_SIDE, _SIDE), mode="bilinear", antialias=True)
        [patches] = self._network.forward_intermediates(
            (pixels / 255 - self._mean) / self._std,
            indices=[_BLOCK],
            norm=True,
            stop_early=True,
            intermediates_only=True,
        )
        return functional.normalize(patches.flatten(2).transpose(1, 2), dim=-1) @ self._projection
