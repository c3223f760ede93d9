"""`python -m benchmarks.speed_pusht PUSHT_ZARR OUT`: lerobot's ACT on Push-T, with and without a speed.

`lerobot-train` trains each policy on the block's keypoints, from the human demonstrations and their mirror
images. The same command continues after a stop.
"""

import argparse
import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import gymnasium
import numpy as np
import pymunk
import torch
import zarr
from gym_pusht.envs.pusht import PushTEnv
from lerobot.configs import PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from lerobot.policies import get_policy_class, make_pre_post_processors

import lerobot_policy_robostage  # noqa: F401
from benchmarks.common import hardware, print_table
from robostage.core.conversion.run import convert_dataset
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.files import atomic_folder, read_json, write_json
from robostage.train.lerobot_export import export_resampling

_SIDE, _RATE = 512, 10
_STEP_CAP, _TIMED_STEPS = 300, 150  # at 1x; the speed is measured over as much of the task at every speed
_PASSED = 0.8
_STEPS, _AUTO_STEPS = 8000, 2000
# lerobot's loader would take longer than so small a model. Keeping its frames changes no result.
_LEROBOT_TRAIN = """
import functools, gc
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.scripts import lerobot_train
LeRobotDataset.__getitem__ = functools.cache(LeRobotDataset.__getitem__)
gc.set_threshold(1_000_000)
lerobot_train.main()
"""
_POLICY = {"chunk_size": 10, "n_action_steps": 6, "dim_model": 64, "dim_feedforward": 256, "n_heads": 4, "dropout": 0}
_POLICY |= {"n_encoder_layers": 3, "pre_norm": "true", "use_vae": "false", "device": "cpu", "push_to_hub": "false"}
_SCHEDULE = {"use_policy_training_preset": "false", "optimizer.type": "adamw", "optimizer.lr": 2e-3}
_SCHEDULE |= {"scheduler.type": "diffuser", "scheduler.name": "cosine", "scheduler.num_warmup_steps": 150}


def _keypoints(pose: np.ndarray) -> np.ndarray:
    _, shapes = PushTEnv.add_tee(pymunk.Space(), pose[:2].tolist(), float(pose[2]))
    return PushTEnv.get_keypoints(shapes).ravel()


def _write_dataset(source: Path, out: Path) -> None:
    recorded, episodes = zarr.open_group(source, mode="r"), []
    for start, end in pairwise([0, *recorded["meta/episode_ends"][:]]):
        own = np.hstack([recorded["data/action"][start:end], recorded["data/state"][start:end]])
        # The table, the goal and the block are symmetric about a diagonal.
        episodes += [own, np.column_stack([_SIDE - own[:, [1, 0, 3, 2, 5, 4]], np.pi / 2 - own[:, 6]])]
    rows = np.concatenate(episodes).astype(np.float32)
    if not (buffer := out.with_suffix(".zarr")).exists():
        with atomic_folder(buffer) as folder:
            group = zarr.open_group(folder, mode="w")
            group.create_array("data/action", data=rows[:, :2])
            group.create_array("data/state", data=rows[:, 2:4])
            keypoints = np.array([_keypoints(row[4:]) for row in rows], np.float32)
            group.create_array("data/observation.environment_state", data=keypoints)
            group.create_array("meta/episode_ends", data=np.cumsum([len(each) for each in episodes]))
    convert_dataset(buffer, out, ConvertSettings(fps=_RATE, instruction="push the block", leave_out=("none",)))


def _trained(out: Path, name: str, seed: int, steps: int, **policy: object) -> Path:
    run = out / f"{name}-{seed}"
    flags = {f"policy.{key}": value for key, value in (_POLICY | policy).items()} | _SCHEDULE
    flags |= {"dataset.repo_id": "local/pusht", "dataset.root": out / "dataset", "output_dir": run, "seed": seed}
    flags |= {"steps": steps, "batch_size": 64, "num_workers": 0, "save_freq": steps, "log_freq": 1000}
    if not (policy_folder := run / "checkpoints" / f"{steps:06}" / "pretrained_model").exists():
        subprocess.run(
            [sys.executable, "-c", _LEROBOT_TRAIN, *(f"--{flag}={value}" for flag, value in flags.items())], check=True
        )
    return policy_folder


def _rollouts(folder: Path, speed: float | str, starts: range) -> dict[str, list[float]]:
    """Each start's best reward, its mean step and its steps to `_PASSED`. `lerobot-eval` reports only the first."""
    config = PreTrainedConfig.from_pretrained(folder)
    config.speed, config.limits, pace = speed, False, 2 if isinstance(speed, str) else speed
    policy = get_policy_class(config.type).from_pretrained(folder, config=config)
    before_policy, after_policy = make_pre_post_processors(config, str(folder))
    cap = round(_STEP_CAP / min(pace, 1))
    envs = gymnasium.make_vec(
        "gym_pusht/PushT-v0", len(starts), "sync", obs_type="environment_state_agent_pos", max_episode_steps=cap
    )
    torch.manual_seed(0)
    observation, _ = envs.reset(seed=list(starts))
    running, rewards, distances = np.ones(len(starts), bool), [], []
    for _ in range(cap):
        position = observation["agent_pos"]
        actions = after_policy(policy.select_action(before_policy(preprocess_observation(observation))))
        observation, reward, succeeded, _, _ = envs.step(actions.numpy())
        rewards.append(reward * running)
        distances.append(np.where(running, np.linalg.norm(observation["agent_pos"] - position, axis=1), np.nan))
        running &= ~succeeded
    passed = np.array(rewards) > _PASSED
    return {
        "best": np.max(rewards, axis=0).tolist(),
        "step": np.nanmean(distances[: round(_TIMED_STEPS / pace)], axis=0).tolist(),
        "steps_to_pass": (1 + passed.argmax(axis=0)[passed.any(axis=0)]).tolist(),
    }


def run(dataset: Path, out: Path, seeds: list[int], first_start: int, starts: int) -> None:
    _write_dataset(dataset, out / "dataset")
    rows = []
    for seed in seeds:
        plain = _trained(out, "plain", seed, _STEPS, type="act")
        told = _trained(out, "speed", seed, _STEPS, type="act_speed")
        if not (resampled := out / f"resampled-{seed}").exists():
            export_resampling(plain, resampled, out / "dataset", None)
        changes = {"pretrained_path": told, "speed_range": "[1,2.5]", "auto_up_to": 4}
        auto = _trained(out, "auto", seed, _AUTO_STEPS, type="act_speed", **changes)
        for name, folder, speeds in (
            ("without us", plain, [1.0]),
            ("resampled", resampled, [1.5]),
            ("with a speed", told, [1.0, 0.5, 1.5]),
            ("tuned for auto", auto, [1.0, 2.0, 2.5, "auto"]),
        ):
            for speed in speeds:
                file = out / "results" / f"{name}-{seed}-{speed}-{first_start}-{starts}.json"
                if not file.exists():
                    write_json(file, _rollouts(folder, speed, range(first_start, first_start + starts)))
                best, step, times = map(np.array, map(read_json(file).get, ("best", "step", "steps_to_pass")))
                if speed == 1:
                    usual = step.mean()
                error = best.std(ddof=1) / len(best) ** 0.5
                figures = [f"{best.mean():.3f}", f"{error:.3f}", len(times), times.mean(), step.mean() / usual]
                rows.append([name, seed, speed, *figures])
                print(json.dumps(rows[-1]), file=sys.stderr)
    print_table(
        f"Push-T from {starts} unseen starts; {hardware()}",
        ["Policy", "Seed", "Told", "Best reward", "Its SE", "Pass 0.8", "Steps to pass", "Pusher's speed"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="Push-T's replay buffer.")
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--first-start", type=int, default=2000)
    parser.add_argument("--starts", type=int, default=150)
    run(**vars(parser.parse_args()))
