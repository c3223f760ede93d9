"""Insert the cube, as a square peg, into a socket that is only a little wider."""

from xml.etree.ElementTree import Element, SubElement

import numpy as np

from robostage.sim.envs.tabletop import REACH, Layout, TabletopEnv, ramp
from robostage.sim.envs.tabletop_model import CUBE_HALF, TABLE_HEIGHT

SEATED = 0.002  # metres above the table
_CLEARANCE = 0.004  # on each side of the cube
_RIM_WIDTH, _RIM_HEIGHT = 0.016, 0.01  # the rim is flat, so a cube that misses lands on it and does not slide in


class InsertEnv(TabletopEnv):
    def build_fixtures(self) -> list[Element]:
        socket = Element("body", name="socket", pos=f"0 0.15 {TABLE_HEIGHT}")
        thin, low = _RIM_WIDTH / 2, _RIM_HEIGHT / 2
        middle = CUBE_HALF + _CLEARANCE + thin
        for edge in (-middle, middle):
            for position, size in (((edge, 0), (thin, middle + thin)), ((0, edge), (middle + thin, thin))):
                place, shape = ("{} {} {}".format(*each, low) for each in (position, size))
                SubElement(socket, "geom", type="box", pos=place, size=shape, group="1", rgba="0.1 0.6 0.25 1")
        return [socket]

    def sample_layout(self, rng: np.random.Generator) -> Layout:
        cube, socket = rng.uniform((-0.1, -0.15), (0.04, -0.04)), rng.uniform((-0.06, 0.12), (0.0, 0.16))
        return cube, {"socket": (*socket.tolist(), TABLE_HEIGHT, 1.0, 0.0, 0.0, 0.0)}

    def success(self) -> bool:
        return self._is_over_socket() and self.cube_height() < SEATED and self.fingers_on_cube() == 0

    def reward(self) -> float:
        if self.success():
            return 1.0
        if self.fingers_on_cube() < 2 and not self._is_over_socket():
            return 0.3 * self.reach_progress()
        distance, height = float(np.linalg.norm(self._from_socket())), self.cube_height()
        centred = ramp(distance, 0.04, 2 * _CLEARANCE)
        raised = max(ramp(height, 0, 0.05), centred)
        return 0.35 + 0.1 * raised + 0.35 * raised * ramp(distance, REACH, 0) + 0.15 * centred * ramp(height, 0.08, 0)

    def _from_socket(self) -> np.ndarray:
        return self.cube.xpos[:2] - self.model.body("socket").pos[:2]

    def _is_over_socket(self) -> bool:
        return bool(np.abs(self._from_socket()).max() < 2 * _CLEARANCE)
