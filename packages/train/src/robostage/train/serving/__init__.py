"""A policy server that speaks openpi's protocol."""

from robostage.train.serving.server import PolicyServer

__all__ = ["PolicyServer"]
