"""A stand-in for a person who watches a policy, and takes over when it goes wrong."""

import numpy as np

from robostage.sim.envs.tabletop import TabletopEnv
from robostage.sim.expert import Expert

_PATIENCE = 15  # steps without new progress
_LEAST_PROGRESS = 0.005
_LOW, _ASIDE = 0.05, 0.015  # metres; a hand this low over the cube and this far to one side will miss it
_GRASP_REACH = 0.02  # metres; fingers that close from further away catch the cube by an edge, or not at all


class Supervisor:
    """Once it has taken over, the scripted expert finishes the task."""

    def __init__(self, env: TabletopEnv, rng: np.random.Generator) -> None:
        self._env, self._rng = env, rng
        self._expert: Expert | None = None
        self._best, self._stalled_steps = env.reward(), 0
        self._has_held = self._has_succeeded = False

    @property
    def done(self) -> bool:
        return self._expert is not None and self._expert.done

    def correct(self, action: np.ndarray) -> np.ndarray | None:
        """The action to take in place of the policy's, or None while the policy does well."""
        env = self._env
        if self._expert is None and self._goes_wrong(action):
            self._expert = Expert(self._rng, inserts=env.task.name == "insert", holds=env.fingers_on_cube() == 2)
        return None if self._expert is None else self._expert.act(env.state(), env.object_poses(), env.reward())

    def _goes_wrong(self, action: np.ndarray) -> bool:
        env = self._env
        self._has_succeeded |= env.success()
        if self._has_succeeded:
            return False
        self._stalled_steps += 1
        if env.reward() > self._best + _LEAST_PROGRESS:
            self._best, self._stalled_steps = env.reward(), 0
        offset = env.state()[:3] - env.object_poses()[:3]
        self._has_held |= env.fingers_on_cube() == 2
        will_miss = offset[2] < _LOW and np.linalg.norm(offset[:2]) > _ASIDE
        closes_early = action[-1] > 0 and np.linalg.norm(offset) > _GRASP_REACH
        return bool(self._stalled_steps > _PATIENCE or (not self._has_held and (will_miss or closes_early)))
