"""The encoder's output for one view of an episode, until the episode is written."""

import math
import tempfile
import weakref
from pathlib import Path

import numpy as np

from robostage.preprocess.layout import LATENT_SHAPE

_FRAME_SHAPE = (2 * LATENT_SHAPE[0], *LATENT_SHAPE[1:])
_FRAME_BYTES = 4 * math.prod(_FRAME_SHAPE)
_BYTES_IN_MEMORY = 8 << 20


class StoredMoments:
    """float32 (frames, 8, 24, 40), read by slices. Those of a long episode spill to a file in `folder`."""

    def __init__(self, frames: int, folder: Path) -> None:
        self._frames = frames
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.finite = True

    def __len__(self) -> int:
        return self._frames

    def store(self, start: int, moments: np.ndarray) -> None:
        # An infinite log-variance is harmless, since sampling clamps it.
        self.finite &= bool(np.isfinite(moments[:, : LATENT_SHAPE[0]]).all() and not np.isnan(moments).any())
        self._file.seek(start * _FRAME_BYTES)
        self._file.write(np.ascontiguousarray(moments, np.float32).data)

    def __getitem__(self, frames: slice) -> np.ndarray:
        start, stop, _ = frames.indices(self._frames)
        self._file.seek(start * _FRAME_BYTES)
        return np.frombuffer(self._file.read((stop - start) * _FRAME_BYTES), np.float32).reshape(-1, *_FRAME_SHAPE)
