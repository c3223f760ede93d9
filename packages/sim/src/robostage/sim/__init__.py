"""A Panda arm in robosuite and LIBERO scenes behind one interface, and scripted demonstrations."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names

if TYPE_CHECKING:
    from robostage.sim.env import Env, make_env
    from robostage.sim.errors import RendererError, SimulatorError
    from robostage.sim.recording import RecordSettings, record
    from robostage.sim.rendering import check_renderer
    from robostage.sim.starts import Start, recorded_start
    from robostage.sim.tasks import Task, expand_tasks, get_task

__all__ = [
    "Env",
    "RecordSettings",
    "RendererError",
    "SimulatorError",
    "Start",
    "Task",
    "check_renderer",
    "expand_tasks",
    "get_task",
    "make_env",
    "record",
    "recorded_start",
]

__getattr__ = lazy_names(
    __name__,
    {
        "env": ("Env", "make_env"),
        "errors": ("RendererError", "SimulatorError"),
        "recording": ("RecordSettings", "record"),
        "rendering": ("check_renderer",),
        "starts": ("Start", "recorded_start"),
        "tasks": ("Task", "expand_tasks", "get_task"),
    },
)
