"""Put the cube in a tray."""

from xml.etree.ElementTree import Element, SubElement

import numpy as np

from robostage.sim.envs.tabletop import REACH, Layout, TabletopEnv, ramp
from robostage.sim.envs.tabletop_model import TABLE_HEIGHT

_HALF_SIDE, _FLOOR, _WALL = 0.08, 0.004, 0.02  # the tray's half width, floor thickness and wall height, in metres


class PickPlaceEnv(TabletopEnv):
    def build_fixtures(self) -> list[Element]:
        tray = Element("body", name="tray", pos=f"0 0.15 {TABLE_HEIGHT}")
        wall, rim, side = _WALL / 2, _FLOOR / 2, _HALF_SIDE
        boxes = [(f"0 0 {rim}", f"{side} {side} {rim}")]
        for edge in (-side, side):
            boxes.append((f"{edge} 0 {wall}", f"{rim} {side + rim} {wall}"))
            boxes.append((f"0 {edge} {wall}", f"{side + rim} {rim} {wall}"))
        for position, size in boxes:
            SubElement(tray, "geom", type="box", pos=position, size=size, group="1", rgba="0.12 0.3 0.8 1")
        return [tray]

    def sample_layout(self, rng: np.random.Generator) -> Layout:
        cube, tray = rng.uniform((-0.1, -0.15), (0.04, -0.04)), rng.uniform((-0.08, 0.13), (0.02, 0.18))
        return cube, {"tray": (*tray.tolist(), TABLE_HEIGHT, 1.0, 0.0, 0.0, 0.0)}

    def success(self) -> bool:
        return self._is_over_tray() and self.cube_height() < _FLOOR + 0.003 and self.fingers_on_cube() == 0

    def reward(self) -> float:
        if self.success():
            return 1.0
        if self.fingers_on_cube() < 2 and not self._is_over_tray():
            return 0.3 * self.reach_progress()
        distance, height = float(np.linalg.norm(self._from_tray())), self.cube_height()
        centred = ramp(distance, _HALF_SIDE, _HALF_SIDE / 2)
        raised = max(ramp(height, 0, 0.06), centred)
        lowered = centred * ramp(height, 0.1, 0)
        return 0.35 + 0.1 * raised + 0.35 * raised * ramp(distance, REACH, 0) + 0.15 * lowered

    def _from_tray(self) -> np.ndarray:
        return self.cube.xpos[:2] - self.model.body("tray").pos[:2]

    def _is_over_tray(self) -> bool:
        return bool(np.abs(self._from_tray()).max() < _HALF_SIDE)
