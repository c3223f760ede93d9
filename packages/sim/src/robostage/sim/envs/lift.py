"""Pick up the cube."""

import numpy as np

from robostage.sim.envs.tabletop import Layout, TabletopEnv, ramp

LIFT_HEIGHT = 0.18


class LiftEnv(TabletopEnv):
    def sample_layout(self, rng: np.random.Generator) -> Layout:
        return rng.uniform((-0.1, -0.12), (0.06, 0.12)), {}

    def success(self) -> bool:
        return self.cube_height() >= LIFT_HEIGHT and self.fingers_on_cube() == 2

    def reward(self) -> float:
        if self.fingers_on_cube() < 2:
            return 0.45 * self.reach_progress()
        return 0.5 + 0.5 * ramp(self.cube_height(), 0, LIFT_HEIGHT)
