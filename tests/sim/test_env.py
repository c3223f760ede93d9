import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

from robostage.core.errors import DatasetError, SettingsError
from robostage.sim import RecordSettings, SimulatorError, Start, Task, expand_tasks, get_task, make_env
from robostage.sim.envs.tabletop import TabletopEnv
from robostage.sim.envs.tabletop_model import CUBE_HALF
from robostage.sim.recording import record_episode
from robostage.sim.runtime import import_robosuite
from robostage.sim.tasks import OWN_TASKS

STILL = np.array([0, 0, 0, 0, 0, 0, -1.0])


def stock_lift(monkeypatch, limit, start):
    """robosuite's own Lift, controller and stepping loop, put at `start`. Only the cube's size is pinned."""
    robosuite = import_robosuite()
    lift = robosuite.environments.manipulation.lift
    box, size = lift.BoxObject, [CUBE_HALF] * 3
    monkeypatch.setattr(lift, "BoxObject", lambda **given: box(**given | {"size_min": size, "size_max": size}))
    config = robosuite.load_controller_config(default_controller="OSC_POSE")
    for key in ("input_max", "input_min", "output_max", "output_min"):
        config[key] = np.multiply(config[key], limit).tolist()
    env = robosuite.make(
        "Lift", robots="Panda", controller_configs=config, use_camera_obs=False, has_offscreen_renderer=False
    )
    env.sim.set_state_from_flattened(np.array(start.state))
    env.robots[0].controller.update_initial_joints(start.state[1:8])
    env.robots[0].gripper.current_action = np.array([1.0, -1.0])
    return env


@pytest.mark.parametrize(("controller", "limit"), [("stock", 1), ("widened", 5)])
def test_the_trajectory_is_that_of_stock_robosuite(monkeypatch, controller, limit):
    demo = record_episode(RecordSettings(tasks=("lift",), cameras=()), 0)
    start, actions = Start.from_json(demo.metadata["start"]), demo.columns["action"].astype(float)
    # After the grip and the lift: past the stock range, with and without rotation, and an undecided gripper.
    wild = np.random.default_rng(0).uniform(-2.5, 2.5, (12, 7))
    wild[:, 3:6] *= np.arange(12)[:, None] % 3 / 3
    wild[:, 6] = [1] * 8 + [0] * 4
    theirs, ours = stock_lift(monkeypatch, limit, start), make_env("lift", controller=controller)
    ours.reset(start)
    lifted = False
    for action in (*actions, *wild):
        theirs.step(action)
        lifted |= ours.step(action)
        np.testing.assert_allclose(ours.data.qpos, theirs.sim.data.qpos, atol=1e-5)
    assert lifted


def test_only_the_stock_controller_clips_at_one(envs):
    def travel(env, amount):
        env.reset(env.start(0))
        before = env.state()[1]
        for _ in range(5):
            env.step([0, amount, 0, 0, 0, 0, -1])
        return env.state()[1] - before

    stock, widened = make_env("lift", controller="stock"), envs["lift"]
    assert travel(stock, 2) == travel(stock, 1) == travel(widened, 1)
    assert travel(widened, 2) == pytest.approx(2 * travel(widened, 1), rel=0.03)


def test_a_start_decides_the_episode_whatever_ran_before(envs):
    env = envs["pick_place"]
    actions = np.random.default_rng(1).uniform(-1, 1, (15, 7))

    def run(start):
        env.reset(start)
        for action in actions:
            env.step(action)
        return np.concatenate([env.data.qpos, env.object_poses()])

    first, other = run(env.start(3)), run(env.start(4))
    assert np.array_equal(first, run(Start.from_json(env.start(3).to_json())))
    assert not np.allclose(first, other)
    assert env.start(3) != env.start(3, seed=8)


def test_a_blow_up_is_an_error_and_a_reset_cures_it(envs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = envs["lift"]
    start = env.start(0)
    env.reset(start)
    env.data.qvel[:7] = 1e9
    with pytest.raises(SimulatorError, match="broke down"):
        env.step(STILL)
    with pytest.raises(RuntimeError, match="reset"):
        env.step(STILL)
    env.reset(start)
    assert env.step(STILL) is False
    assert not list(tmp_path.iterdir())


def test_an_outstretched_arm_is_no_blow_up(envs):
    env = envs["lift"]
    env.reset(env.start(0))
    for _ in range(60):
        env.step([5, 0, 3, 0, 0, 0, -1])
    assert env.state()[0] > 0.1


def test_bad_input_is_refused(envs):
    env = envs["lift"]
    start = env.start(0)
    env.reset(start)
    for action in (STILL[:6], STILL * np.nan):
        with pytest.raises(SettingsError, match="7 finite"):
            env.step(action)
    with pytest.raises(DatasetError, match="32 finite numbers"):
        env.reset(dataclasses.replace(start, state=start.state[:-1]))
    with pytest.raises(DatasetError, match="Upgrade"):
        Start.from_json({**start.to_json(), "version": 2})
    with pytest.raises(DatasetError, match="damaged"):
        Start.from_json({"version": 1})
    with pytest.raises(SettingsError, match="Did you mean 'lift'"):
        get_task("lifts")
    with pytest.raises(SettingsError, match="stock, widened"):
        make_env("lift", controller="wide")
    with pytest.raises(SettingsError, match="agent, wrist"):
        env.render("top")
    with pytest.raises(SettingsError, match="16 to 2048"):
        env.render("agent", 0)


class PushEnv(TabletopEnv):
    def sample_layout(self, rng):
        return rng.uniform(-0.05, 0.05, 2), {}

    def success(self):
        return bool(self.cube.xpos[1] > 0.1)


def test_a_new_task_is_one_class_and_one_entry_in_the_registry(monkeypatch):
    task = Task("push", "push the cube left", "robostage", 100, "stock", entry_point=f"{__name__}:PushEnv")
    monkeypatch.setitem(OWN_TASKS, "push", task)
    assert expand_tasks(["robostage"])[-1] == task
    with make_env("push") as env:
        env.reset(env.start(0))
        assert (env.step(STILL), env.reward(), env.action_limit) == (False, 0, 1)
        env.data.qpos[10] = 0.2
        assert (env.step(STILL), env.reward()) == (True, 1)


def test_a_suite_stands_for_its_tasks_once_each():
    assert [task.name for task in expand_tasks(["pick_place", "robostage"])] == ["pick_place", "lift"]


@pytest.mark.parametrize("camera", ["agent", "wrist"])
def test_the_cube_is_drawn_where_the_camera_matrix_puts_it(envs, renderer, camera):
    for env in envs.values():  # both, since they share one OpenGL context
        env.reset(env.start(1))
        for size in (64, 200, 96):
            image = env.render(camera, size).astype(int)
            rows, columns = np.nonzero(image[..., 0] > 2 * image[..., 1:].max(axis=-1))
            u, v, w = env.camera_matrix(camera) @ [*env.object_poses()[:3], 1]
            assert image.shape == (size, size, 3)
            np.testing.assert_allclose([columns.mean() + 0.5, rows.mean() + 0.5], np.array([u, v]) / w * size, atol=1)


def test_without_a_renderer_physics_runs_and_cameras_say_what_to_install(tmp_path):
    script = """
import ctypes.util, sys
ctypes.util.find_library = lambda name: None
from robostage.core.main import main
main(["sim", "record", "blind", "--no-cameras", "--episodes", "1", "--tasks", "lift"], standalone_mode=False)
assert "OpenGL" not in sys.modules
main(["sim", "record", "seeing"])
"""
    variables = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt-get install libosmesa6" in result.stderr
    assert "Traceback" not in result.stderr
    assert "WARNING" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["blind"]
