"""A policy server that speaks openpi's protocol, and clients for it. Names are imported on first use."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names

if TYPE_CHECKING:
    from robostage.train.serving.client import PolicyClient, ServerError
    from robostage.train.serving.server import PolicyServer
    from robostage.train.serving.stream import ActionStream

__all__ = ["ActionStream", "PolicyClient", "PolicyServer", "ServerError"]

__getattr__ = lazy_names(
    __name__, {"client": ("PolicyClient", "ServerError"), "server": ("PolicyServer",), "stream": ("ActionStream",)}
)
