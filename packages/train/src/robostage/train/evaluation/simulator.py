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


class EnvCache:
    """Keeps the last environment for the next job. One is enough, as jobs are ordered by task."""

    def __init__(self) -> None:
        self._open: dict[EnvSpec, Env] = {}

    def get(self, spec: EnvSpec) -> "Env":
        if spec not in self._open:
            self.close()
            self._open[spec] = sim_package().make_env(**asdict(spec))
        return self._open[spec]

    def close(self) -> None:
        if self._open:
            self._open.popitem()[1].close()
