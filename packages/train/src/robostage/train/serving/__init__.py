"""A policy server that speaks openpi's protocol, and clients for it. Names are imported on first use."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.core.client.connection import PolicyClient, ServerError
    from robostage.core.client.stream import ActionStream
    from robostage.train.serving.server import PolicyServer
else:
    __getattr__, __all__ = lazy_exports(__name__)
