"""Resizing, padding and augmentation of uint8 RGB frames, with the matching motion of image points."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

CROP = 0.95
MAX_DEGREES = 5.0
# The largest relative changes of brightness, contrast and saturation.
COLOUR_JITTER = (0.3, 0.4, 0.5)

_LUMA = np.array([0.299, 0.587, 0.114])


def fitted_shape(height: int, width: int, size: int) -> tuple[int, int]:
    """The (height, width) that keeps a frame's proportions and just fits a square of `size`."""
    longest = max(height, width)
    return max(1, height * size // longest), max(1, width * size // longest)


def resize_to_fit(frame: np.ndarray, size: int) -> np.ndarray:
    height, width = fitted_shape(frame.shape[0], frame.shape[1], size)
    if (height, width) == frame.shape[:2]:
        return frame
    # Bilinear is the quickest, but below half size it skips pixels and thin things flicker.
    method = cv2.INTER_AREA if 2 * size < max(frame.shape[:2]) else cv2.INTER_LINEAR
    return cv2.resize(frame, (width, height), interpolation=method)


def padding_offset(height: int, width: int, size: int) -> tuple[int, int]:
    """The (top, left) of a fitted frame in its square."""
    return (size - height) // 2, (size - width) // 2


def pad_to_square(frame: np.ndarray, size: int) -> np.ndarray:
    height, width = frame.shape[:2]
    if (height, width) == (size, size):
        return frame
    top, left = padding_offset(height, width, size)
    square = np.zeros((size, size, 3), np.uint8)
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
        linear, shift = self._in_pixels(height, width)
        # OpenCV counts from the centre of the first pixel, and points count from its corner.
        matrix = np.column_stack([linear, shift + linear.sum(axis=1) / 2 - 0.5])
        return cv2.warpAffine(frame, matrix, (width, height), flags=cv2.INTER_LINEAR)

    def move_points(self, points: np.ndarray, height: int, width: int) -> np.ndarray:
        """Where `move_frame` puts `points`, which are (..., 2) as (x, y) over the image size."""
        linear, shift = self._in_pixels(height, width)
        return ((points * (width, height)) @ linear.T + shift) / (width, height)

    def _in_pixels(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        size, angle = np.array([width, height]), np.radians(self.degrees)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        return turn / CROP, size / 2 - turn @ (size * self.corner / CROP + size / 2)


def jitter_colour(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change brightness, contrast and saturation at random. All three are affine, so one pass does them."""
    brightness, contrast, saturation = (1 + (2 * rng.random(3) - 1) * COLOUR_JITTER).tolist()
    matrix = np.empty((3, 4))
    matrix[:, :3] = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    matrix[:, 3] = brightness * (1 - contrast) * (_LUMA @ cv2.mean(frame)[:3])
    return cv2.transform(frame, matrix)
