"""Cameras that are stored as plain arrays, in whichever layout and range their writer chose."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from robostage.core import limits
from robostage.core.errors import DatasetError

_SMALLEST_SIDE = 8  # below this, an array that ends in 3 is more likely points than pixels
_PROBED_FRAMES = 3


@dataclass(frozen=True)
class PixelLayout:
    size: tuple[int, int]
    channels_first: bool
    scale: int  # the factor that brings the stored values to 0..255

    @classmethod
    def of(cls, array: Any, where: str) -> Self | None:
        """The layout of an array with time first, or None if it does not hold colour pictures."""
        if array.ndim != 4 or np.dtype(array.dtype).kind not in "uif":
            return None
        channels_first = array.shape[3] not in (3, 4)
        height, width = array.shape[2:] if channels_first else array.shape[1:3]
        if (channels_first and array.shape[1] != 3) or min(height, width) < _SMALLEST_SIDE:
            return None
        limits.require_frame_size((height, width), where)
        scale = 1
        if np.dtype(array.dtype).kind == "f" and array.shape[0]:
            probes = np.linspace(0, array.shape[0] - 1, _PROBED_FRAMES).astype(int)
            scale = 1 if any((array[int(row)] > 1.001).any() for row in probes) else 255
        return cls((height, width), channels_first, scale)

    def to_rgb(self, stored: np.ndarray, where: str) -> np.ndarray:
        """Frames as uint8 (..., height, width, 3)."""
        pixels = np.moveaxis(stored, -3, -1) if self.channels_first else stored[..., :3]
        if pixels.dtype != np.uint8:
            pixels = np.rint(pixels * self.scale)
            if not (pixels.min() >= 0 and pixels.max() <= 255):  # written so that NaN fails too
                raise DatasetError(
                    f"{where} has pixel values from {stored.min():g} to {stored.max():g}, "
                    f"outside 0 to {255 // self.scale}.",
                    "Store pictures as uint8, or as floats all in 0..1 or all in 0..255.",
                )
        return np.ascontiguousarray(pixels, dtype=np.uint8)
