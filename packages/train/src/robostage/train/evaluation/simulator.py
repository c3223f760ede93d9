"""Access to `robostage.sim`, which is an optional package whose environments are slow to make."""

import functools
import importlib.metadata
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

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
class EnvSpec:
    """The arguments of `make_env`."""

    task: str
    controller: str
    libero_assets: str | None = None
    loop: str = "fast"

    def open(self) -> "Env":
        return sim_package().make_env(**asdict(self))
