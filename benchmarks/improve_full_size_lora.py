"""The preference loss at full size with LoRA, on a CPU: its first loss, and what its reference policy costs.

The base weights are random; `--base` names a folder that already has them and a tokenizer. It needs 15 GB of memory and
15 GB of temporary disk. `--narrow` checks the benchmark itself, on a model of the same design with small layers.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.common import hardware, print_table
from robostage.core import sample_path
from robostage.pbrl import PairSettings, ReplayBuffer, build_pairs
from robostage.train import Checkpoint, get_config
from robostage.train.checkpoint import STATE_FILE, read_metrics, run_folder
from robostage.train.model import Pi05Config, VisionConfig, build_model
from robostage.train.model.config import FROZEN_FILE
from robostage.train.model.weight_files import write_tensors
from tests.train.model.support import train_sentencepiece

_CONFIG = "pi05_libero_various_speed_all"
_FLAGS = (
    "--exp-name run --objective preference --pairs.max-chunks 1 --trainable lora --device cpu --batch-size 1 "
    "--log-interval 1 --lr-schedule.warmup-steps 0 --data.online-sliding-speeds 1 2 --data.held-out-share 0 "
    "--activation-checkpointing --no-wandb-enabled"
)


def _narrow(model: Pi05Config) -> Pi05Config:
    vision = VisionConfig(image_size=28, patch_size=14, width=16, depth=1, heads=2, mlp_width=32)
    widths = {"prefix_width": 32, "prefix_mlp_width": 64, "expert_width": 32, "expert_mlp_width": 64}
    return replace(model, vision=vision, depth=2, heads=2, head_dim=16, **widths)


def _train(*words: object) -> float:
    """The trainer's peak memory in GB."""
    process = subprocess.Popen([sys.executable, "-m", "robostage.core", "train", "run", _CONFIG, *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The trainer failed.")
    return usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", type=Path)
    parser.add_argument("--narrow", action="store_true")
    given, model = parser.parse_args(), get_config(_CONFIG).model
    model = _narrow(model) if given.narrow else model
    with tempfile.TemporaryDirectory() as folder:
        root, run_dir = Path(folder), run_folder(folder, _CONFIG, "run")
        if given.base is None:
            write_tensors(root / "model.safetensors", build_model(model, dtype=torch.bfloat16).state_dict())
            train_sentencepiece(root / "tokenizer.model")
        pools = (ReplayBuffer.open(sample_path(name)) for name in ("demos", "rollouts"))
        build_pairs(root / "pairs", *pools, settings=PairSettings(num_queries=50))
        flags = [*_FLAGS.split(), "--project-root", root, "--pairs.folders", root / "pairs"]
        flags += ["--resolved", json.dumps({"config": {"model": model.to_dict()}})]
        peaks = [_train(*flags, "--num-train-steps", 1, "--pytorch-weight-path", given.base or root)]
        peaks.append(_train(*flags, "--num-train-steps", 2))
        steps = [line for line in read_metrics(run_dir) if "loss" in line]
        with safe_open(Checkpoint.open(run_dir).path / STATE_FILE, "pt") as file:
            names = [name for name in file.keys() if name.startswith("reference/")]  # noqa: SIM118
            reference = sum(file.get_tensor(name).nbytes for name in names)
        frozen = (run_dir / FROZEN_FILE).stat().st_size
    rows = [
        [launch, f"{line['loss']:.6f}", line["grad_norm"], peak]
        for launch, line, peak in zip(("1", "2, resumed without the base weights"), steps, peaks, strict=True)
    ]
    title = f"{'A narrow model' if given.narrow else 'PI0.5'} with LoRA, one pair a step, on {hardware()}"
    print_table(title, ["Step", "Loss", "Gradient's norm", "Peak memory, GB"], rows)
    print(f"\nlog 2 is {math.log(2):.6f}. The reference policy takes {reference / 1e6:.1f} MB,", end=" ")
    print(f"beside {frozen / 1e6:.1f} MB of frozen weights that it shares.")


if __name__ == "__main__":
    main()
