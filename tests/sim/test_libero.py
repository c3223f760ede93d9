import importlib
import json

import h5py
import numpy as np
import pytest

from robostage.core import open_dataset
from robostage.core.errors import DatasetError, SettingsError
from robostage.sim import expand_tasks, get_task, make_env, recorded_start
from robostage.sim.envs.libero import ignore_colour_spaces, load_problem
from robostage.sim.rendering import Renderer
from robostage.sim.runtime import mujoco
from robostage.sim.tasks import libero_folder

pytest.importorskip("libero")
TASK = "libero_10:2"
WAIT = [0, 0, 0, 0, 0, 0, -1]
ACTIONS = np.random.default_rng(0).uniform(-0.7, 0.7, (12, 7)) * [1, 1, 1, 0.2, 0.2, 0.2, 1]


@pytest.fixture(scope="module")
def env(real_data):
    with make_env(TASK, image_size=64, libero_assets=real_data / "libero_assets") as env:
        yield env


@pytest.fixture(scope="module")
def stock(real_data):
    """LIBERO's own environment, which the tests step with robosuite's own loop."""
    return load_problem(get_task(TASK), real_data / "libero_assets")


def put_at(stock, start):
    stock.reset()
    stock.robots[0].gripper.current_action = np.array([start.opening, -start.opening])
    for name, pose in start.fixtures.items():
        body = stock.sim.model._model.body(name)
        body.pos, body.quat = pose[:3], pose[3:]
    stock.sim.set_state_from_flattened(np.array(start.state))
    stock.sim.forward()
    for _ in range(start.settle_steps):
        stock.step(WAIT)


def test_task_texts_are_those_of_the_public_dataset(real_data):
    lines = (real_data / "libero_meta" / "tasks.jsonl").read_text().splitlines()
    tasks = expand_tasks(["libero_spatial", "libero_object", "libero_goal", "libero_10"])
    assert {task.text for task in tasks} == {json.loads(line)["task"] for line in lines}
    assert get_task(TASK).text == "turn on the stove and put the moka pot on it"
    assert len(expand_tasks(["libero_90"])) == 90
    with pytest.raises(SettingsError, match="libero_10:0 to libero_10:9"):
        get_task("libero_10:10")


def test_motion_state_and_images_are_those_of_libero_through_lerobot(env, stock, renderer, monkeypatch):
    import torch
    from lerobot.processor.env_processor import LiberoProcessorStep

    start = env.start(3)
    env.reset(start)
    put_at(stock, start)
    for action in ACTIONS:
        env.step(action)
        stock.step(action)
    np.testing.assert_allclose(env.data.qpos, stock.sim.data.qpos, atol=1e-5)
    ours = env.observe()

    bindings = importlib.import_module("robosuite.utils.binding_utils")
    backend = importlib.import_module(f"mujoco.{renderer}")
    monkeypatch.setattr(bindings, "GLContext", lambda **_: backend.GLContext(64, 64), raising=False)
    context = bindings.MjRenderContextOffscreen(stock.sim, device_id=-1)
    context.vopt.geomgroup[0] = 0
    raw = stock._get_observations(force_update=True)
    views = {"image": "agentview", "wrist_image": "robot0_eye_in_hand"}
    pictures = {key: stock.sim.render(64, 64, camera_name=name) for key, name in views.items()}
    context.con.free()
    batch = {key: torch.tensor(value)[None] for key, value in raw.items()}
    theirs = LiberoProcessorStep().observation(
        {
            **{f"observation.images.{k}": torch.tensor(v).permute(2, 0, 1)[None] for k, v in pictures.items()},
            "observation.robot_state": {
                "eef": {"pos": batch["robot0_eef_pos"], "quat": batch["robot0_eef_quat"]},
                "gripper": {"qpos": batch["robot0_gripper_qpos"]},
            },
        }
    )
    np.testing.assert_allclose(ours["observation/state"], theirs["observation.state"][0], atol=1e-4)
    for key in views:
        expected = theirs[f"observation.images.{key}"][0].permute(1, 2, 0).numpy()
        assert expected.std() > 10
        assert np.abs(ours[f"observation/{key}"] - expected.astype(int)).mean() < 0.1


def test_starts_are_seeded_and_leave_the_global_generator_alone(env):
    before = np.random.get_state()[1].copy()
    first, other = env.start(0), env.start(1)
    assert env.start(0) == first
    assert other.state != first.state
    assert other.fixtures != first.fixtures
    assert np.array_equal(np.random.get_state()[1], before)
    with pytest.raises(SettingsError, match="50 starts"):
        env.start(50)


def test_success_is_liberos_own_goal(env):
    env.reset(env.start(0))
    assert not env.success()
    env.data.joint("flat_stove_1_button").qpos = 1.0
    env.data.joint("moka_pot_1_joint0").qpos[:3] = env.data.site("flat_stove_1_cook_region").xpos + np.array(
        [0, 0, 0.09]
    )
    assert any(env.step(WAIT) for _ in range(10))


def test_a_demonstration_in_liberos_hdf5_layout_replays(env, stock, tmp_path):
    put_at(stock, env.start(5))
    states = []
    for action in ACTIONS:
        states.append(stock.sim.get_state().flatten())
        stock.step(action)
    with h5py.File(tmp_path / "renamed.hdf5", "w") as file:
        demo = file.create_group("data/demo_0")
        file["data"].attrs["bddl_file_name"] = f"libero/libero/bddl_files/libero_10/{env.task.file_stem}.bddl"
        demo.attrs["model_file"] = stock.sim.model.get_xml()
        demo["states"], demo["actions"] = states, ACTIONS

    name, start = recorded_start(open_dataset(tmp_path / "renamed.hdf5")[0])
    env.start(6)  # moves the stove
    env.reset(start)
    for action in ACTIONS:
        env.step(action)
    assert name == TASK
    np.testing.assert_allclose(env.data.qpos, stock.sim.data.qpos, atol=1e-4)
    stove = "flat_stove_1_main"
    np.testing.assert_allclose(env.data.body(stove).xpos, stock.sim.data.get_body_xpos(stove), atol=1e-5)


# These come after the test above, whose `get_xml` gives the model that MuJoCo compiled last.
def test_both_loops_follow_the_benchmarks_own_steps(env, real_data):
    """LIBERO's wrapper, used as openpi's evaluation uses it. The arm meets nothing, so the fixtures do not matter."""
    control_env = importlib.import_module("libero.libero.envs.env_wrapper").ControlEnv
    bddl = libero_folder() / "bddl_files/libero_10" / f"{env.task.file_stem}.bddl"
    with make_env(TASK, libero_assets=real_data / "libero_assets", loop="robosuite") as own_loop:
        own_loop.reset(env.start(0))
        own_loop.step([1, 1, 0, 0, 0, 0, 1])  # an earlier episode leaves nothing behind
        benchmark, start = control_env(str(bddl), use_camera_obs=False, has_offscreen_renderer=False), env.start(7)
        benchmark.reset()
        benchmark.set_init_state(np.array(start.state))
        for _ in range(10):
            benchmark.step(WAIT)
        env.reset(start)
        own_loop.reset(start)
        for action in 2 * ACTIONS:  # some are clipped
            observation, _, done, _ = benchmark.step(action)
            assert env.step(action) == own_loop.step(action) == done
        np.testing.assert_allclose(own_loop.data.qpos[:9], benchmark.sim.data.qpos[:9], atol=1e-9)
        np.testing.assert_allclose(own_loop.state()[:3], observation["robot0_eef_pos"], atol=1e-6)
        np.testing.assert_allclose(env.data.qpos, own_loop.data.qpos, atol=1e-5)
        np.testing.assert_allclose(env.state(), own_loop.state(), atol=5e-3)  # robosuite's is a substep older


def test_robosuites_loop_widens_as_ours_does_and_has_no_horizon(real_data):
    options, motions = {"controller": "widened", "libero_assets": real_data / "libero_assets"}, []
    for loop in ("fast", "robosuite"):
        with make_env(TASK, loop=loop, **options) as env:
            env.reset(env.start(0))
            env._problem.timestep, settled = 999, env.data.qpos.copy()
            for _ in range(2):
                env.step([0, 3, 7, 0, 0, 2, 1])
            motions.append(env.data.qpos - settled)
    np.testing.assert_allclose(*motions, atol=1e-5)
    with pytest.raises(SettingsError, match="Only LIBERO's tasks"):
        make_env("lift", loop="robosuite")


def test_a_texture_with_an_srgb_chunk_looks_as_it_would_without(env, real_data, renderer, tmp_path):
    """MuJoCo before 3.3.3, with which the demonstrations were drawn, did not read the chunk."""
    floor = real_data / "libero_floor/light-gray-floor-tile.png"
    data, at = floor.read_bytes(), floor.read_bytes().index(b"sRGB") - 4
    (tmp_path / "plain.png").write_bytes(data[:at] + data[at + 13 :])

    def draw(texture, prepare=lambda model: None):
        model = mujoco.MjModel.from_xml_string(
            f'<mujoco><asset><texture name="t" type="2d" file="{texture}"/><material name="m" texture="t"/></asset>'
            '<worldbody><light pos="0 0 3"/><geom type="plane" size="2 2 1" material="m" group="1"/>'
            '<camera pos="0 0 1"/></worldbody></mujoco>'
        )
        prepare(model)
        state = mujoco.MjData(model)
        mujoco.mj_forward(model, state)
        painter = Renderer(model, state, fast=True)
        pixels = painter.render(0, 32)
        painter.close()
        return pixels

    before = draw(tmp_path / "plain.png")
    assert draw(floor).mean() < 0.8 * before.mean()
    np.testing.assert_array_equal(draw(floor, ignore_colour_spaces), before)
    assert (env.model.tex_colorspace == mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR).all()


def test_missing_assets_say_where_to_get_them(real_data, tmp_path):
    with pytest.raises(DatasetError, match="no folder `scenes`.*hf download"):
        make_env(TASK, libero_assets=tmp_path)
    with pytest.raises(DatasetError, match="do not cover libero_10:0.*hf download"):
        make_env("libero_10:0", libero_assets=real_data / "libero_assets")
