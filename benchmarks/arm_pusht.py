"""Trains `pi05_tiny_pusht` on Diffusion Policy's Push-T demonstrations, and scores it with unmodified `lerobot-eval`.

The policy sees the image and the pusher's position, never the block's pose. It runs without and then with the limits
that a real arm gets. What OUT already holds is kept.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import gym_pusht  # noqa: F401 (registers the environment)
import gymnasium
import numpy as np
import zarr
from lerobot.configs import PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.common import hardware, print_table
from lerobot_policy_robostage.modeling_robostage import RobostagePolicy
from robostage.core.files import atomic_folder
from robostage.train import RunOptions, get_config, train
from robostage.train.export import export_checkpoint

_SIDE = 512
_MOVED_COPIES, _MOST_DEGREES, _MOST_SHIFT, _WALL_PIXELS = 4, 15, 25, 2
_CAMERA = "observation.images.img"
# The pusher's speed is measured over as much of the task at every speed: this many steps at 1x.
_TIMED_STEPS = 150


def _moved(images: np.ndarray, points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One episode with all that is on the table, the goal too, turned about the centre and shifted."""
    degrees, shift = rng.uniform(-_MOST_DEGREES, _MOST_DEGREES), rng.uniform(-_MOST_SHIFT, _MOST_SHIFT, 2)
    # PIL turns pictures anticlockwise, which with y downwards is a negative angle.
    turn = Rotation.from_euler("z", -degrees, degrees=True).as_matrix()[:2, :2]
    pixels, moved = tuple(shift * images.shape[1] / _SIDE), images.copy()
    for table in moved[:, _WALL_PIXELS:-_WALL_PIXELS, _WALL_PIXELS:-_WALL_PIXELS]:
        table[:] = Image.fromarray(table).rotate(
            degrees, Image.Resampling.BILINEAR, translate=pixels, fillcolor="white"
        )
    return moved, ((points - _SIDE / 2) @ turn.T + _SIDE / 2 + shift).astype(points.dtype)


def _copies(source: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each demonstration and its mirror image, as the table, the goal and the block are symmetric about a diagonal.

    Moved copies of both follow, since so few demonstrations are soon learned by heart. `points` is (steps, 2, 2): the
    pusher's position, and then its target.
    """
    recorded, rng = zarr.open_group(source, mode="r"), np.random.default_rng(0)
    for start, end in pairwise([0, *recorded["meta/episode_ends"][:]]):
        images = recorded["data/img"][start:end].astype(np.uint8)
        points = np.stack([recorded[f"data/{name}"][start:end, :2] for name in ("state", "action")], axis=1)
        for episode in ((images, points), (images[:, ::-1, ::-1].swapaxes(1, 2), _SIDE - points[..., ::-1])):
            yield episode
            yield from (_moved(*episode, rng) for _ in range(_MOVED_COPIES))


def _write_demonstrations(source: Path, out: Path) -> None:
    images, points = zip(*_copies(source), strict=True)
    with atomic_folder(out) as folder:
        group = zarr.open_group(folder, mode="w")
        group.create_array("data/img", data=np.concatenate(images), chunks=(128, *images[0].shape[1:]))
        for place, name in enumerate(("state", "action")):
            group.create_array(f"data/{name}", data=np.concatenate(points)[:, place])
        group.create_array("meta/episode_ends", data=np.cumsum([len(each) for each in points]))


def _best_rewards(exported: Path, seeds: range, action_steps: int, *, limits: bool) -> np.ndarray:
    out = exported.parent / f"eval-{seeds.start}-{len(seeds)}-{action_steps}-{'limits' if limits else 'free'}"
    flags = {
        "policy.path": exported,
        "policy.n_action_steps": action_steps,
        "policy.limits": str(limits).lower(),
        "env.type": "pusht",
        "env.visualization_width": 96,
        "env.visualization_height": 96,
        "rename_map": json.dumps({"observation.image": _CAMERA}),
        "seed": seeds.start,
        "eval.n_episodes": len(seeds),
        "eval.batch_size": len(seeds),
        "eval.use_async_envs": "false",
        "output_dir": out,
    }
    command = [Path(sys.executable).with_name("lerobot-eval"), *(f"--{name}={flag}" for name, flag in flags.items())]
    if not (out / "eval_info.json").exists():
        subprocess.run(command, check=True)
    return np.array(json.loads((out / "eval_info.json").read_text())["per_task"][0]["metrics"]["max_rewards"])


def _pusher_speed(policy: RobostagePolicy, speed: float, seeds: range) -> float:
    """The mean distance that the pusher covers in a step. `lerobot-eval` reports no positions, so this runs again."""
    envs = gymnasium.make_vec("gym_pusht/PushT-v0", len(seeds), "sync", obs_type="pixels_agent_pos")
    policy.config.speed = speed
    policy.reset()
    observation, _ = envs.reset(seed=list(seeds))
    running, distances = np.ones(len(seeds), bool), []
    for _ in range(round(_TIMED_STEPS / speed)):
        batch, before = preprocess_observation(observation), observation["agent_pos"]
        actions = policy.select_action(batch | {_CAMERA: batch["observation.image"]})
        observation, _, succeeded, _, _ = envs.step(actions.numpy())
        distances += np.linalg.norm(observation["agent_pos"] - before, axis=1)[running].tolist()
        running &= ~succeeded
    return float(np.mean(distances))


def run(dataset: Path, out: Path, first_seed: int, episodes: int, action_steps: int) -> None:
    if not (exported := out / "exported").exists():
        if not (demonstrations := out / "copies.zarr").exists():
            _write_demonstrations(dataset, demonstrations)
        config = get_config("pi05_tiny_pusht")
        config = replace(config, data=replace(config.data, repo_id=str(demonstrations)))
        result = train(config, RunOptions("pusht", out, wandb_enabled=False, num_workers=0))
        if result.stop_signal:
            sys.exit(result.describe())
        export_checkpoint(result.checkpoint.path, exported, format="lerobot-plugin")
    seeds = range(first_seed, first_seed + episodes)
    rows = []
    for limits in (False, True):
        rewards = _best_rewards(exported, seeds, action_steps, limits=limits)
        settings = replace(PreTrainedConfig.from_pretrained(exported), n_action_steps=action_steps, limits=limits)
        policy = RobostagePolicy.from_pretrained(exported, config=settings)
        slow, usual, fast = (_pusher_speed(policy, speed, seeds) for speed in (0.5, 1.0, 1.5))
        scores = [rewards.mean(), rewards.std(ddof=1) / len(rewards) ** 0.5, int((rewards > 0.8).sum())]
        rows.append(["on" if limits else "off", *scores, slow, usual, fast, slow / usual, fast / usual])
    print_table(
        f"lerobot-eval at 1x, seeds {seeds[0]} to {seeds[-1]}, {action_steps} steps of each chunk; {hardware()}",
        ["Limits", "Best reward", "Its SE", "Pass 0.8", "Step at 0.5x", "1x", "1.5x", "0.5x / 1x", "1.5x / 1x"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="Push-T's replay buffer.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--action-steps", type=int, default=6)
    run(**vars(parser.parse_args()))
