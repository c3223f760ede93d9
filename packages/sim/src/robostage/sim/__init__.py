"""A Panda arm in robosuite and LIBERO scenes behind one interface, and scripted demonstrations."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.sim.errors import RendererError, SimulatorError
from robostage.sim.settings import RecordSettings
from robostage.sim.starts import Start, recorded_start
from robostage.sim.tasks import Task, expand_tasks, get_task

if TYPE_CHECKING:  # these load MuJoCo, so they are imported on first use
    from robostage.sim.env import Env
    from robostage.sim.envs import make_env
    from robostage.sim.recording import record
    from robostage.sim.rendering import check_renderer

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
    __name__, {"env": ("Env",), "envs": ("make_env",), "recording": ("record",), "rendering": ("check_renderer",)}
)
