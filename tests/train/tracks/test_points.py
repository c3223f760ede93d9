import dataclasses
import importlib
import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robostage.core.errors import DatasetError, SettingsError
from robostage.train.tracks import Calibration, CalibrationSet, Camera, columns, query_points, scene_calibration
from robostage.train.tracks.flow import track_grid
from robostage.train.tracks.scenes import libero_scene_at

STATE = np.array([-0.1, 0.02, 1.0, 3.1, 0.05, -0.1, 0.03, -0.03])


def mottled(height, width, seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(height, width)), (0, 0), 2)
    return np.repeat((128 + 40 * noise / noise.std()).clip(0, 255).astype(np.uint8)[..., None], 3, axis=-1)


def test_the_grid_has_x_varying_slowest():
    np.testing.assert_allclose(columns.grid_points()[[0, 1, 5, 24]], [[0.1, 0.1], [0.1, 0.3], [0.3, 0.1], [0.9, 0.9]])


@pytest.mark.parametrize("seed", range(5))
def test_a_camera_projects_as_opencv_does(seed):
    rng = np.random.default_rng(seed)
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.random(rng=rng).as_matrix(), rng.normal(size=3)
    intrinsics = np.array([[500, 0, 310], [0, 520, 245], [0, 0, 1.0]])
    points = (rng.uniform(-0.3, 0.3, (9, 3)) + np.array([0, 0, 1])) @ pose[:3, :3].T + pose[:3, 3]
    inverse = np.linalg.inv(pose)
    pixels = cv2.projectPoints(points, cv2.Rodrigues(inverse[:3, :3])[0], inverse[:3, 3], intrinsics, None)[0][:, 0]
    camera = Camera(intrinsics, (480, 640), pose)
    np.testing.assert_allclose(camera.project(points) * (640, 480) - 0.5, pixels, atol=1e-6)
    mirrored = dataclasses.replace(camera, mirrored=True).project(points)
    np.testing.assert_allclose(mirrored[:, 0] * 640 - 0.5, 639 - pixels[:, 0], atol=1e-6)
    assert camera.project(pose[:3, 3] - pose[:3, 2]).tolist() == [-1, -1]


def test_query_points_keep_the_batch_shape_and_take_either_finger_sign():
    calibration = scene_calibration("robostage")
    points = query_points(STATE, calibration)
    assert (points.shape, points.dtype) == ((39, 2), np.float32)
    assert np.array_equal(query_points(np.tile(STATE, (2, 3, 1)), calibration)[1, 2], points)
    assert np.array_equal(query_points([*STATE[:7], 0.03], calibration), points)
    for bad in (STATE[:7], STATE * np.nan):
        with pytest.raises(SettingsError, match="8 finite numbers"):
            query_points(bad, calibration)


def test_gripper_points_lie_on_liberos_gripper(real_data):
    pytest.importorskip("libero")
    from benchmarks.train_track_labels import snapshot, true_gripper_points
    from robostage.sim import make_env

    env = make_env("libero_10:2", libero_assets=real_data / "libero_assets")
    env.reset(env.start(0))
    assert libero_scene_at(env.state()[:3]) == env.scene == "libero_kitchen"
    for _ in range(6):
        env.step([0.5, 0.5, -0.5, 0.2, -0.1, 0.3, 1])
    points = np.delete(query_points(env.state(), scene_calibration(env.scene)), columns.WRIST_GRID_POINTS, axis=0)
    np.testing.assert_allclose(points, true_gripper_points(env, snapshot(env)), atol=0.1 / 256)


@pytest.mark.parametrize(
    ("problem", "scene"),
    [
        ("tabletop", "libero_kitchen"),
        ("kitchen_tabletop", "libero_kitchen"),
        ("study_tabletop", "libero_study"),
        ("living_room_tabletop", "libero_living_room"),
        ("floor", "libero_floor"),
    ],
)
def test_each_scene_has_the_camera_that_libero_sets(problem, scene):
    pytest.importorskip("libero")
    from robostage.sim.runtime import import_libero

    import_libero()
    cameras = {}
    arena = SimpleNamespace(set_camera=lambda camera_name, pos, quat: cameras.update({camera_name: (pos, quat)}))
    importlib.import_module("libero.libero.envs").TASK_MAPPING[f"libero_{problem}_manipulation"]._setup_camera(
        None, arena
    )
    position, quaternion = cameras["agentview"]
    ahead = position + Rotation.from_quat(quaternion, scalar_first=True).apply([[0, 0, -1], [0, 0.2, -2]])
    expected = [[0.5, 0.5], [0.5, 0.5 - 0.05 / np.tan(np.pi / 8)]]
    np.testing.assert_allclose(scene_calibration(scene).agent.project(ahead), expected, atol=1e-5)


def test_a_task_finds_its_scene_or_says_why_not():
    scenes = {name: scene_calibration(name) for name in ("libero_floor", "libero_study")}
    saved = CalibrationSet(scenes, {"pick up the milk": ("libero_floor",), "close it": tuple(scenes)})
    loaded = CalibrationSet.from_json(json.loads(json.dumps(saved.to_json())))
    assert loaded == saved
    assert loaded.for_task(" Pick_up the milk\n") == scenes["libero_floor"]
    for prompt in ("close it", "something new"):
        with pytest.raises(SettingsError, match="libero_floor, libero_study"):
            loaded.for_task(prompt)
    assert CalibrationSet({"one": scenes["libero_study"]}, {}).for_task("anything") == scenes["libero_study"]
    with pytest.raises(DatasetError, match="Upgrade"):
        CalibrationSet.from_json({**saved.to_json(), "version": 2})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pose": np.eye(3).tolist()}, "4 x 4 finite"),
        ({"pose": np.diag([1, 1, -1, 1]).tolist()}, "a rotation"),
        ({"intrinsics": [[1, 0, 0], [0, 1, 0], [64, 64, 1]]}, "fx, 0, cx"),
        ({"intrinsics": "wide"}, "3 x 3 finite"),
        ({"mirrored": "no"}, "true or false"),
        ({"mirored": True}, "mirored"),
    ],
)
def test_a_faulty_calibration_is_named(change, message):
    value = scene_calibration("robostage").to_json()
    value["wrist"] |= change
    with pytest.raises(SettingsError, match=f"cameras.json cannot be used.*{message}"):
        Calibration.from_json(value, "cameras.json")


def test_a_calibration_whose_numbers_are_quoted_reads_the_same():
    calibration = scene_calibration("robostage")
    quoted = json.loads(json.dumps(calibration.to_json()), parse_int=str, parse_float=str)
    assert Calibration.from_json(quoted) == calibration


@pytest.mark.parametrize("size", [(256, 256), (96, 160), (480, 640)])
def test_the_grid_follows_a_sliding_picture_until_it_leaves(size):
    height, width = size
    step, canvas = width // 50, cv2.resize(mottled(300, 400, 0), (2 * width, height))
    frames = [canvas[:, step * t : step * t + width] for t in range(9)]
    points, followed = track_grid(frames, 9, 16, 0.5)
    expected = columns.grid_points() - np.arange(9)[:, None, None] * np.array([step / width, 0])
    inside = expected[..., 0] > 0.03
    assert followed[0, :9][inside].all()
    assert not followed[0, :9][expected[..., 0] < -0.005].any()
    np.testing.assert_allclose(points[0, :9][inside], expected[inside], atol=1 / 256)
    np.testing.assert_allclose(points[5, 3, 5:], expected[3, 5:], atol=1 / 256)
    assert not followed[5, 4:].any()
    assert (points[5, 4:] == points[5, 3]).all()


def test_a_covered_point_is_lost_for_good():
    frames = [mottled(256, 256, 0) for _ in range(6)]
    for t in (2, 3):
        frames[t][:, :100] = mottled(256, 100, t)
    _, followed = track_grid(frames, 6, 16, 0.5)
    assert followed[0, 5, :10].mean() <= 0.2
    assert followed[0, 5, 15:].all()
    assert followed[4, 1].all()


def test_one_frame_is_an_episode():
    points, followed = track_grid([mottled(20, 20, 0)], 1, 16, 0.5)
    assert (points == columns.grid_points()).all()
    assert followed.sum(axis=-1).tolist() == [[25] + [0] * 15]
