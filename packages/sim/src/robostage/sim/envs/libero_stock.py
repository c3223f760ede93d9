"""LIBERO's tasks in robosuite's own control loop, as its benchmark runs them. Slower, and the reference for ours."""

from pathlib import Path
from typing import Any

import numpy as np

from robostage.sim.env import axis_angle
from robostage.sim.envs.libero import LiberoEnv
from robostage.sim.starts import Start
from robostage.sim.tasks import Task


class StockLiberoEnv(LiberoEnv):
    def __init__(self, task: Task, controller: str, image_size: int, assets: str | Path | None) -> None:
        super().__init__(task, controller, image_size, assets)
        self._problem.ignore_done = True  # its horizon of 1,000 steps is below the step cap at slow speeds
        # robosuite makes its controller anew from these at each reset. A wider range keeps the size of a unit.
        config = self._problem.robots[0].controller_config
        for name in ("input_min", "input_max", "output_min", "output_max"):
            config[name] = np.multiply(config[name], self.action_limit).tolist()
        self._observation: dict[str, Any] = self._problem._get_observations()

    def reset(self, start: Start) -> None:
        self._place(0, 0)  # LIBERO's own reset. The start then replaces what that placed.
        super().reset(start)

    def state(self) -> np.ndarray:
        seen = self._observation
        rotation = axis_angle(np.roll(seen["robot0_eef_quat"], 1))  # robosuite puts w last
        return np.concatenate([seen["robot0_eef_pos"], rotation, seen["robot0_gripper_qpos"]], dtype=np.float32)

    def _load(self, start: Start, state: np.ndarray) -> None:
        robot = self._problem.robots[0]
        # The benchmark builds a new gripper at each reset. This one is kept, with its last set point.
        robot.gripper.current_action = np.array([start.opening, -start.opening])
        self._problem.sim.set_state_from_flattened(state)
        self._problem.sim.forward()
        if not start.settle_steps:  # a recorded demonstration, whose controller knew where the arm was
            robot.controller.update(force=True)
        self._observation = self._problem._get_observations(force_update=True)

    def _act(self, action: np.ndarray) -> None:
        self._observation = self._problem.step(action)[0]
