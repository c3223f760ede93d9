"""Resizing, padding and augmentation of uint8 RGB frames, with the matching motion of image points."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from PIL import Image

from robostage.train.data.config import ImageResize

CROP = 0.95
MAX_DEGREES = 5.0
# The largest relative changes of brightness, contrast and saturation.
COLOUR_JITTER = (0.3, 0.4, 0.5)

_LUMA = (0.299, 0.587, 0.114)
# Contrast turns about the mean grey, which some of the rows give well enough.
_ROW_STRIDE = 8


def fitted_shape(height: int, width: int, size: int) -> tuple[int, int]:
    """The (height, width) that keeps a frame's proportions and just fits a square of `size`."""
    longest = max(height, width)
    return max(1, height * size // longest), max(1, width * size // longest)


def model_image(frame: np.ndarray, size: int, resize: ImageResize) -> np.ndarray:
    """A frame as the model's square: uint8, or floats from -1 to 1 after lerobot's resize, which does not round."""
    if not resize.startswith("lerobot"):
        return pad_to_square(resize_to_fit(frame, size, resize), size)
    # lerobot before 0.5 padded with -1 while black was still 0, and its policies learned those darker bars.
    bars = -3 if resize == "lerobot_0.4" else -1
    return pad_to_square(_resize_as_lerobot(frame, size) / 127.5 - 1, size, bars)


def _published_size(frame: np.ndarray, size: int) -> tuple[int, int]:
    """The (width, height) that both libraries resize to. Their rounding can leave it a pixel short of ours."""
    ratio = max(frame.shape[:2]) / size
    return max(1, int(frame.shape[1] / ratio)), max(1, int(frame.shape[0] / ratio))


def _resize_as_lerobot(frame: np.ndarray, size: int) -> np.ndarray:
    return cv2.resize(frame.astype(np.float32), _published_size(frame, size), interpolation=cv2.INTER_LINEAR)


def resize_to_fit(frame: np.ndarray, size: int, resize: ImageResize = "robostage") -> np.ndarray:
    if resize == "openpi":
        return np.asarray(Image.fromarray(frame).resize(_published_size(frame, size), Image.Resampling.BILINEAR))
    if resize != "robostage":
        return np.rint(_resize_as_lerobot(frame, size)).astype(np.uint8)
    height, width = fitted_shape(frame.shape[0], frame.shape[1], size)
    if (height, width) == frame.shape[:2]:
        return frame
    # Bilinear is the quickest, but below half size it skips pixels and thin things flicker.
    method = cv2.INTER_AREA if 2 * size < max(frame.shape[:2]) else cv2.INTER_LINEAR
    return cv2.resize(frame, (width, height), interpolation=method)


def padding_offset(height: int, width: int, size: int) -> tuple[int, int]:
    """The (top, left) of a fitted frame in its square."""
    return (size - height) // 2, (size - width) // 2


def pad_to_square(frame: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    height, width = frame.shape[:2]
    if (height, width) == (size, size):
        return frame
    top, left = padding_offset(height, width, size)
    square = np.full((size, size, 3), fill, frame.dtype)
    square[top : top + height, left : left + width] = frame
    return square


@dataclass(frozen=True)
class Reframing:
    """A crop that is scaled back to the full frame, then a turn about the centre."""

    corner: tuple[float, float]  # of the crop, as (x, y) over the image size
    degrees: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        x, y, turn = rng.random(3).tolist()
        return cls((x * (1 - CROP), y * (1 - CROP)), (2 * turn - 1) * MAX_DEGREES)

    def move_frame(self, frame: np.ndarray) -> np.ndarray:
        height, width = frame.shape[:2]
        # OpenCV counts from the centre of the first pixel, and points count from its corner.
        matrix = [(a, b, shift + (a + b - 1) / 2) for a, b, shift in self._in_pixels(height, width)]
        return cv2.warpAffine(frame, np.array(matrix), (width, height), flags=cv2.INTER_LINEAR)

    def move_points(self, points: np.ndarray, height: int, width: int) -> np.ndarray:
        """Where `move_frame` puts `points`, which are (..., 2) as (x, y) over the image size."""
        matrix = np.array(self._in_pixels(height, width))
        return ((points * (width, height)) @ matrix[:, :2].T + matrix[:, 2]) / (width, height)

    def _in_pixels(self, height: int, width: int) -> list[tuple[float, float, float]]:
        """The rows of the affine map, in plain floats: on so few numbers numpy costs a share of the warp itself."""
        angle = math.radians(self.degrees)
        cos, sin = math.cos(angle) / CROP, math.sin(angle) / CROP
        x, y = width * (self.corner[0] + CROP / 2), height * (self.corner[1] + CROP / 2)  # the crop's centre
        return [(cos, -sin, width / 2 - cos * x + sin * y), (sin, cos, height / 2 - sin * x - cos * y)]


def jitter_colour(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change brightness, contrast and saturation at random. All three are affine, so one pass does them."""
    draws = zip(rng.random(3).tolist(), COLOUR_JITTER, strict=True)
    brightness, contrast, saturation = (1 + (2 * draw - 1) * largest for draw, largest in draws)
    gain, grey = brightness * contrast, math.sumprod(_LUMA, cv2.mean(frame[::_ROW_STRIDE])[:3])
    towards_grey = [*(gain * (1 - saturation) * weight for weight in _LUMA), (brightness - gain) * grey]
    matrix = [towards_grey.copy() for _ in _LUMA]
    for channel, row in enumerate(matrix):
        row[channel] += gain * saturation
    return cv2.transform(frame, np.array(matrix))
