"""The way to the simulator, which is an optional package and slow to set up."""

import functools
import importlib.metadata
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from robostage.core.errors import import_extra

if TYPE_CHECKING:
    from robostage.sim import Env

CONTROL_HZ = 20
ACTION_WIDTH = 7  # a translation, a rotation and the gripper


def sim_package() -> Any:
    return import_extra("robostage.sim", "train[sim]", "Running the simulator")


@functools.cache
def simulator_versions() -> dict[str, str]:
    """The packages that decide what an episode does. Results from other versions are not mixed with new ones."""
    return {name: importlib.metadata.version(name) for name in ("robostage-sim", "mujoco", "robosuite")}


@dataclass(frozen=True)
class Scene:
    """What it takes to make an environment."""

    task: str
    controller: str
    libero_assets: str | None = None


class Simulator:
    """Keeps the last environment for the next job. One is enough, as jobs come task by task."""

    def __init__(self) -> None:
        self._open: tuple[Scene, Env] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def env(self, scene: Scene) -> "Env":
        if self._open is None or self._open[0] != scene:
            self.close()
            env = sim_package().make_env(scene.task, controller=scene.controller, libero_assets=scene.libero_assets)
            self._open = scene, env
        return self._open[1]

    def close(self) -> None:
        last, self._open = self._open, None
        if last is not None:
            last[1].close()
