"""One file for each kind of task, with its subclass of `Env`. `tasks.py` registers it under a name."""

import pkgutil
from pathlib import Path

from robostage.sim.env import Env
from robostage.sim.tasks import action_limit, get_task


def make_env(
    task: str,
    *,
    controller: str | None = None,
    image_size: int = 256,
    libero_assets: str | Path | None = None,
    loop: str = "fast",
) -> Env:
    """The environment of `lift`, `pick_place` or a LIBERO task such as `libero_10:2`.

    `controller` is `stock` or `widened`; by default LIBERO's tasks get the first and ours the second.
    `loop` is `fast`, our controller, or for LIBERO's tasks `robosuite`, its own.
    """
    found = get_task(task)
    controller = controller or found.default_controller
    action_limit(controller)  # refuses an unknown name before the slow build of the scene
    return pkgutil.resolve_name(found.entry_point_for(loop))(found, controller, image_size, libero_assets)
