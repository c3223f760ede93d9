"""The simulator's part of `robostage doctor`."""

from collections.abc import Iterator

from robostage.core.doctor.check import Check
from robostage.sim import RendererError, check_renderer


def checks() -> Iterator[Check]:
    try:
        yield Check("Renderer", f"{check_renderer()} draws")
    except RendererError as error:
        yield Check("Renderer", error.problem, error.remedy)
