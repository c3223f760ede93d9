"""What can go wrong in the simulator, as opposed to in the task."""

from robostage.core.errors import RobostageError


class SimulatorError(RobostageError):
    """The physics failed, so the episode says nothing about the policy. The environment works again after `reset`."""


class RendererError(RobostageError):
    """This machine cannot draw camera images."""
