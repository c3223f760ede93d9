"""From a request to a chunk of actions. Names are imported on first use, and only `Policy` needs torch."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.core.client.request_values import request_speed
    from robostage.core.robot.speeds import SpeedCheck
    from robostage.train.policy.local import Policy
else:
    __getattr__, __all__ = lazy_exports(__name__)
