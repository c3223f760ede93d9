"""Predicted chunks against held-out ones, for robots with no simulator. Importing this does not import torch."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.open_loop.measure import evaluate_open_loop
    from robostage.train.open_loop.results import OpenLoopResult
    from robostage.train.open_loop.settings import OpenLoopSettings
else:
    __getattr__, __all__ = lazy_exports(__name__)
