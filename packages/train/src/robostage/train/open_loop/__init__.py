"""Predicted chunks against held-out ones, for robots with no simulator. Importing this does not import torch."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.train.open_loop.results import OpenLoopResult
from robostage.train.open_loop.settings import OpenLoopSettings

if TYPE_CHECKING:
    from robostage.train.open_loop.measure import evaluate_open_loop

__all__ = ["OpenLoopResult", "OpenLoopSettings", "evaluate_open_loop"]

__getattr__ = lazy_names(__name__, {"measure": ("evaluate_open_loop",)})
