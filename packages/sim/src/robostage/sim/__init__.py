"""A Panda arm in robosuite and LIBERO scenes behind one interface, and scripted demonstrations."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.sim.env import Env
    from robostage.sim.envs import make_env
    from robostage.sim.errors import RendererError, SimulatorError
    from robostage.sim.recording import record
    from robostage.sim.rendering import check_renderer
    from robostage.sim.settings import RecordSettings
    from robostage.sim.starts import Start, recorded_start
    from robostage.sim.supervisor import Supervisor
    from robostage.sim.tasks import Task, expand_tasks, get_task
else:
    __getattr__, __all__ = lazy_exports(__name__)
