"""What the image encoders share."""

import functools
from typing import Any

import numpy as np
import timm
import torch


def create_network(architecture: str, **options: Any) -> Any:
    # Initialising a network draws random numbers, and a trainer's seed must not depend on whether the cache hit.
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(architecture, **options)


def projected(cells: torch.Tensor, channels: int) -> torch.Tensor:
    """A fixed random projection of the last axis, which keeps the cells' distances and bounds the cache's size."""
    return cells @ cells.new_tensor(_projection(cells.shape[-1], channels))


@functools.cache
def _projection(width: int, channels: int) -> np.ndarray:
    # RandomState, because numpy promises that its stream will never change.
    return np.random.RandomState(0).standard_normal((width, channels)) / channels**0.5
