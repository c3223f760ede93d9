"""Held-out loss against arithmetic spent, with one noise for each prefix and with several.

`pi05_tiny` learns `lift` at a flat rate, so every point of a run's curve is a result of that many steps. The arithmetic
is counted for the tiny model itself, and for full-size PI0.5, where the prefix is a far larger share of it. Give a
folder to keep the runs, which then resume.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import hardware, print_table
from robostage.sim import RecordSettings, record
from robostage.train import RunOptions, RunResult, TrainConfig, get_config, train
from robostage.train.configs import LearningRate
from robostage.train.model import FlowNoise, Pi05
from robostage.train.training.bench import RandomLoader

STEPS_BY_NOISES = {1: 3000, 4: 2000, 8: 1500}
SEEDS = (1, 2)
_BUDGETS = (500, 1000, 2000, 3000)  # in steps of one noise


def lift_config(folder: Path, **changes: object) -> TrainConfig:
    """The speed study's recipe, on half its demonstrations, which this records if they are not there."""
    clumsy = RecordSettings(noise=0.15, twist=25, off_centre=10)
    record(folder / "lift", replace(clumsy, tasks=("lift",), episodes=400, image_size=64, video=False, seed=1))
    preset = get_config("pi05_tiny")
    data = replace(
        preset.data,
        repo_id=str(folder / "lift"),
        action_column="intended_action",
        augment=False,
        online_sliding_speeds=(0.5, 1, 2),
        held_out_share=0.05,
    )
    flat = LearningRate(peak_lr=1e-3, warmup_steps=50)
    return replace(preset, data=data, lr_schedule=flat, eval_interval=125, eval_samples=512, **changes)


def sample_flops(config: TrainConfig, noises: int) -> int:
    """For one sample's forward and backward pass, with two cameras."""
    config = replace(config, batch_size=1, data=replace(config.data, cameras=("main", "wrist")))
    loader = RandomLoader(config)
    if config.model.tokenizer == "words":
        loader.prompt_lengths = [16]  # one token for each word and each number
    batch = loader.batch(0)
    with torch.device("meta"):
        model = Pi05(config.model)
    with FlopCounterMode(display=False) as counter:
        noise = FlowNoise.draw(config.model, (1,), copies=noises)
        model(batch.observation, batch.targets, noise).actions.mean().backward()
    return counter.get_total_flops()


def trained(folder: Path, noises: int, seed: int, max_delay: int = 0) -> RunResult:
    config = lift_config(folder, noises_per_prefix=noises, num_train_steps=STEPS_BY_NOISES[noises], seed=seed)
    name = f"noises{noises}_seed{seed}{f'_delay{max_delay}' if max_delay else ''}"
    options = RunOptions(name, folder, wandb_enabled=False, num_workers=0)
    return train(config.updated({"model": {"max_delay": max_delay}}), options)


def held_out_curve(folder: Path, noises: int) -> dict[int, list[float]]:
    """Each seed's held-out loss, by step."""
    curves = [trained(folder, noises, seed).held_out_losses for seed in SEEDS]
    return {step: [curve[step] for curve in curves] for step in curves[0]}


def main(folder: Path) -> None:
    curves = {noises: held_out_curve(folder, noises) for noises in STEPS_BY_NOISES}
    rows = []
    for name in ("pi05_tiny", "pi05_libero", "pi05"):
        costs = {noises: sample_flops(get_config(name), noises) for noises in curves}
        for noises, curve in curves.items():
            ratio, cells = costs[noises] / costs[1], []
            for steps in (budget / ratio for budget in _BUDGETS):
                losses = [np.interp(steps, list(curve), by_step) for by_step in zip(*curve.values(), strict=True)]
                cells.append(" and ".join(f"{1000 * loss:.2f}" for loss in losses) if steps <= max(curve) else "")
            rows.append([name, noises, f"{ratio:.2f}", *cells])
    print_table(
        f"The tiny model's held-out loss times 1,000, for each seed, on {hardware()}",
        ["Arithmetic of", "Noises", "Cost of a step", *(f"Budget {budget}" for budget in _BUDGETS)],
        rows,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
