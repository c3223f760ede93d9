"""A policy server that speaks openpi's protocol, and clients for it. Names are imported on first use."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.serving.client import PolicyClient, ServerError
    from robostage.train.serving.server import PolicyServer
    from robostage.train.serving.stream import ActionStream
else:
    __getattr__, __all__ = lazy_exports(__name__)
