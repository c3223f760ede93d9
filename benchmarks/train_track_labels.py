"""Track labels against the simulator's own geometry, and the labeller's speed.

The truth for a grid point is the spot on a body that a ray through its pixel hits, carried along with that body.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import hardware, print_table
from robostage.core import open_dataset
from robostage.core.episodes import Episode
from robostage.core.writers import EpisodeData, write_dataset
from robostage.sim import Env, RecordSettings, make_env, record, recorded_start
from robostage.sim.runtime import mujoco
from robostage.train.tracks import columns, label_tracks

_VISIBLE_GROUP = np.array([0, 1, 0, 0, 0, 0], np.uint8)
# The labeller's seven points, in the frames of the bodies that carry them.
_FINGER = np.array([[0.008, 0.002, 0.0526], [0.009, 0.002, 0.0356], [0.010, 0.010, 0.0206]])
_GRIPPER_BODIES = ["gripper0_leftfinger"] * 3 + ["gripper0_rightfinger"] * 3 + ["robot0_right_hand"]
_GRIPPER_SPOTS = np.concatenate([_FINGER, _FINGER * (1, -1, 1), [[0.015, 0, 0.062]]])


@dataclass(frozen=True)
class Snapshot:
    """The simulator at one step: each body's pose, both cameras, and what lies under each grid point."""

    positions: np.ndarray
    rotations: np.ndarray
    cameras: dict[str, np.ndarray]
    grid_bodies: np.ndarray
    grid_spots: np.ndarray

    def project(self, camera: str, bodies: np.ndarray, spots: np.ndarray) -> np.ndarray:
        world = self.positions[bodies] + np.einsum("nij,nj->ni", self.rotations[bodies], spots)
        image = np.column_stack([world, np.ones(len(world))]) @ self.cameras[camera].T
        return image[:, :2] / image[:, 2:]


def snapshot(env: Env) -> Snapshot:
    cameras = {name: env.camera_matrix(name) for name in ("agent", "wrist")}
    positions, rotations = env.data.xpos.copy(), env.data.xmat.reshape(-1, 3, 3).copy()
    inverse = np.linalg.inv(cameras["wrist"][:, :3])
    eye, geom = -inverse @ cameras["wrist"][:, 3], np.zeros(1, np.int32)
    bodies, spots = [], []
    for point in columns.grid_points():
        ray = inverse @ (*point, 1)
        distance = mujoco.mj_ray(env.model, env.data, eye, ray, _VISIBLE_GROUP, 1, -1, geom)
        bodies.append(body := env.model.geom_bodyid[geom[0]])
        spots.append((eye + distance * ray - positions[body]) @ rotations[body])
    return Snapshot(positions, rotations, cameras, np.array(bodies), np.array(spots))


def true_gripper_points(env: Env, now: Snapshot) -> np.ndarray:
    """(14, 2): the agent view's, then the wrist view's."""
    bodies = np.array([env.model.body(name).id for name in _GRIPPER_BODIES])
    return np.concatenate([now.project(camera, bodies, _GRIPPER_SPOTS) for camera in ("agent", "wrist")])


def true_tracks(env: Env, episode: Episode, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Gripper points (T, 14, 2), and the grid (T - steps, steps + 1, 25, 2) launched at each step."""
    env.reset(recorded_start(episode)[1])
    history = []
    for action in episode.column("action"):
        history.append(snapshot(env))
        env.step(action)
    grid = [
        [later.project("wrist", launch.grid_bodies, launch.grid_spots) for later in history[t : t + steps + 1]]
        for t, launch in enumerate(history[:-steps])
    ]
    return np.array([true_gripper_points(env, now) for now in history]), np.array(grid)


def measure(labelled: Path, libero_assets: Path | None = None, steps: int = 16) -> dict[str, float]:
    """Errors in pixels of a 256 x 256 image. Every point that the labeller kept counts, in view or not."""
    envs: dict[str, Env] = {}
    gripper, errors, motion, kept, in_view = [], [], [], [], []
    for episode in open_dataset(labelled):
        name = episode.metadata["task_name"]
        envs[name] = envs.get(name) or make_env(name, libero_assets=libero_assets)
        true_gripper, true_grid = true_tracks(envs[name], episode, steps)
        names = (columns.AGENT_GRIPPER_COLUMN, columns.WRIST_GRIPPER_COLUMN)
        gripper.append(np.concatenate([episode.column(name) for name in names], axis=1) - true_gripper)
        at_end = (slice(-steps), steps, columns.WRIST_GRID_POINTS)
        errors.append(episode.column(columns.LONG_TARGETS_COLUMN)[at_end] - true_grid[:, -1])
        kept.append(episode.column(columns.VISIBILITY_COLUMN)[at_end])
        motion.append(true_grid[:, -1] - true_grid[:, 0])
        in_view.append(((true_grid >= 0) & (true_grid <= 1)).all(axis=(1, 3)))
    gripper_error, error, moved = (256 * np.linalg.norm(np.concatenate(v), axis=-1) for v in (gripper, errors, motion))
    was_kept, stayed = np.concatenate(kept), np.concatenate(in_view)
    return {
        "gripper": gripper_error.mean(),
        "grid": error[was_kept].mean(),
        "grid_p95": np.quantile(error[was_kept], 0.95),
        "still": moved[was_kept].mean(),
        "kept": was_kept[stayed].mean(),
    }


def libero_sweeps(assets: Path) -> list[EpisodeData]:
    """Two sweeps of the hand over a real LIBERO scene, whose table has far less texture than ours."""
    episodes = []
    with make_env("libero_10:2", libero_assets=assets) as env:
        for number, side in enumerate((1, -1)):
            env.reset(start := env.start(number))
            phase = np.linspace(0, np.pi, 48)[:, None]
            motion = np.sin(phase) * (0.5, 0, -0.4, 0, 0, 0.1 * side) + np.sin(2 * phase) * (0, 0.6 * side, 0, 0, 0, 0)
            actions, seen = np.column_stack([motion, np.where(phase > 2, 1, -1)]), []
            for action in actions:
                seen.append((env.state(), env.render("wrist")))
                env.step(action)
            states, frames = map(np.stack, zip(*seen, strict=True))
            metadata = {"task_name": env.task.name, "scene": env.scene, "start": start.to_json()}
            episodes.append(EpisodeData("", {"state": states, "action": actions}, {"wrist_image": frames}, metadata))
    return episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=4, help="of each task")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--libero-assets", type=Path, help="default: libero_assets in ROBOSTAGE_TEST_DATA, if set")
    arguments = parser.parse_args()
    assets = arguments.libero_assets
    if assets is None and (data := os.environ.get("ROBOSTAGE_TEST_DATA")):
        assets = Path(data) / "libero_assets"

    chosen = {"episodes": arguments.episodes, "seed": arguments.seed}
    makers: dict[str, Callable[[Path], object]] = {
        "Our demonstrations, H.264": lambda out: record(out, RecordSettings(**chosen)),
        "Our noisy rollouts, H.264": lambda out: record(out, RecordSettings.rollouts(**chosen)),
    }
    if assets is not None:
        sweeps = libero_sweeps(assets)
        makers["Sweeps over libero_10:2, PNG"] = lambda out: write_dataset(out, sweeps, video=False)
        makers["Sweeps over libero_10:2, H.264"] = lambda out: write_dataset(out, sweeps)
    rows = []
    for label, make in makers.items():
        with tempfile.TemporaryDirectory() as folder:
            make(source := Path(folder) / "source")
            frames = sum(episode.length for episode in open_dataset(source))
            began = np.array([time.perf_counter(), time.process_time()])
            labelled = label_tracks(source, Path(folder) / "labelled")
            rates = (frames / ([time.perf_counter(), time.process_time()] - began)).round().astype(int)
            found = measure(labelled, assets)
        errors = [f"{found[name]:.2f}" for name in ("grid", "grid_p95", "still")]
        rows.append([label, frames, f"{found['gripper']:.3f}", *errors, f"{found['kept']:.0%}", *rates])
    print_table(
        f"Track labels at 256 x 256, in pixels; the grid after 16 steps ({hardware()})",
        ["Episodes", "Frames", "Gripper", "Grid", "Grid, 95%", "Grid, if still", "Kept", "Frames/s", "Frames/CPU s"],
        rows,
    )


if __name__ == "__main__":
    main()
