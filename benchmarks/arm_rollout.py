"""Does the queue run dry, or a step pass its limit, when `lerobot-rollout` drives a mock arm through a slow server?

The arm has the joints and the rate of DATASET, and the policy is the tiny model after a few steps on it. The baseline
is lerobot's default, which waits for each chunk. Run it on a quiet machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import hardware, print_table
from robostage.core import open_dataset
from robostage.core.progress import say
from robostage.core.robot.description import Robot
from robostage.train import Policy, RunOptions, get_config, train
from robostage.train.export import export_checkpoint
from robostage.train.serving import PolicyServer

_ADDED_SECONDS = 0.4


class _SlowPolicy(Policy):
    def infer(self, request: Any, seed: int | None = None) -> dict[str, np.ndarray]:
        time.sleep(_ADDED_SECONDS)
        return super().infer(request, seed)


def _exported_policy(dataset: Path, folder: Path) -> Path:
    config = get_config("pi05_tiny")
    data = replace(config.data, repo_id=str(dataset), episodes=(0, 1), held_out_share=0)
    config = replace(config, model=replace(config.model, action_horizon=50), data=data, num_train_steps=5, batch_size=4)
    result = train(config, RunOptions("mock", folder, wandb_enabled=False))
    return export_checkpoint(result.checkpoint.path, folder / "exported", format="lerobot-plugin")


def _drive(exported: Path, url: str, arm: dict[str, Any], robot: Robot, inference: str, seconds: float) -> list[object]:
    log = exported.parent / "ticks.json"
    flags = {
        "robot.discover_packages_path": "benchmarks.mock_arm",
        "robot.type": "mock_arm",
        "robot.log": log,
        "robot.calibration_dir": exported.parent,
        **{f"robot.{name}": json.dumps(value) for name, value in arm.items()},
        "policy.path": exported,
        "policy.server": url,
        "inference.type": inference,
        "fps": robot.fps,
        "duration": seconds,
        "return_to_initial_position": "false",
    }
    command = [Path(sys.executable).with_name("lerobot-rollout"), *(f"--{name}={flag}" for name, flag in flags.items())]
    paths = [str(Path(__file__).parents[1]), *sys.path]  # for lerobot to find the mock arm
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if (finished := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
        sys.exit(finished.stderr)
    ticks = json.loads(log.read_text())
    moved = [index for index, tick in enumerate(ticks) if tick["targets"]]
    gaps = np.diff([ticks[index]["time"] for index in moved])
    dry = len(ticks) - moved[0] - len(moved)
    say(f"{inference}: {len(moved)} actions, and {dry} ticks with none")
    joints = robot.columns_of("target")
    steps = np.abs(np.diff([arm["start"], *(ticks[index]["targets"] for index in moved)], axis=0))[:, joints]
    largest = (steps / robot.largest_steps(1)[joints]).max()
    return [inference, seconds, len(moved), dry, 1 / gaps.mean(), 1000 * gaps.max(), largest]


def run(dataset: Path, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        policy = _SlowPolicy.load(exported := _exported_policy(dataset, Path(folder)))
        metadata = policy.metadata
        arm = {
            "joints": [name.removesuffix(".pos") for name in metadata["action_names"]],
            "start": open_dataset(dataset)[0].column(metadata["state_column"])[0].tolist(),
            "views": [camera.removeprefix("observation.images.") for camera in metadata["cameras"]],
        }
        with PolicyServer(policy, port=0) as server:
            rows = [_drive(exported, server.url, arm, policy.robot, kind, seconds) for kind in ("rtc", "sync")]
    print_table(
        f"{len(arm['joints'])} joints at {metadata['rate']:g} Hz, {_ADDED_SECONDS} s added a request; {hardware()}",
        [
            "--inference.type",
            "Seconds",
            "Actions",
            "Ticks with no action",
            "Hz",
            "Longest gap, ms",
            "Largest step / demos'",
        ],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="A LeRobot dataset of joint targets, with their names.")
    parser.add_argument("--seconds", type=float, default=60)
    run(**vars(parser.parse_args()))
