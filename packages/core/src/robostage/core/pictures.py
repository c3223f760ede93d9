"""Pictures that are stored encoded, one JPEG or PNG a frame."""

import struct

import numpy as np

from robostage.core import limits
from robostage.core.errors import DatasetError

JPEG, PNG = b"\xff\xd8", b"\x89PNG"
# JPEG's start-of-frame markers. The three others in that range mean something else.
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def picture_shape(encoded: bytes | memoryview) -> tuple[int, int, int] | None:
    """The height, width and channels in a JPEG's or PNG's header, or None if it has no such header."""
    if encoded[:4] == PNG and len(encoded) >= 26:
        width, height, _, colour_type = struct.unpack_from(">IIBB", encoded, 16)
        return height, width, 3 if colour_type & 2 else 1
    position = 2 if encoded[:2] == JPEG else len(encoded)
    while position + 10 <= len(encoded) and encoded[position] == 0xFF:
        marker, length, _, height, width, channels = struct.unpack_from(">xBHBHHB", encoded, position)
        if marker in _JPEG_FRAMES:
            return height, width, channels
        position += 1 if marker == 0xFF else 2 + length
    return None


def require_picture_size(encoded: bytes | memoryview, where: str) -> None:
    if shape := picture_shape(encoded):
        limits.require_frame_size(shape[:2], where)


def decode_image(encoded: bytes | memoryview, where: str) -> np.ndarray:
    """RGB, as uint8 (height, width, 3)."""
    import cv2

    require_picture_size(encoded, where)
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags) if len(encoded) else None
    if pixels is None:
        raise DatasetError(f"{where} is not a picture that can be decoded.", "Download or export that file again.")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)


def is_depth(name: str) -> bool:
    """Whether a camera's name says that it holds depth. The colour stream of a depth camera does not."""
    name = name.lower()
    return "depth" in name and not any(word in name for word in ("rgb", "color", "colour"))
