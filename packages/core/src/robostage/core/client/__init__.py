"""What runs beside an arm: the client of a policy server, the stream of actions and its limits. It needs no torch."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.core.client.connection import PolicyClient, ServerError
    from robostage.core.client.stream import ActionStream
else:
    __getattr__, __all__ = lazy_exports(__name__)
