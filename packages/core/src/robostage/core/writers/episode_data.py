from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError


@dataclass(frozen=True)
class EpisodeData:
    """One episode in memory. Every array has time first; frames are uint8 RGB; metadata must suit JSON."""

    task: str
    columns: Mapping[str, np.ndarray]
    frames: Mapping[str, np.ndarray] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        lengths = {name: len(values) for name, values in (*self.columns.items(), *self.frames.items())}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise DatasetError(f"An episode's arrays have the lengths {lengths}.", "They must be equal and above 0.")
        for name, frames in self.frames.items():
            if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
                raise DatasetError(
                    f"Camera {name!r} is {frames.dtype} {frames.shape}.", "Frames must be uint8 (T, height, width, 3)."
                )

    def __len__(self) -> int:
        return len(next(iter((self.columns or self.frames).values())))
