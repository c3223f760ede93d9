"""Check our PI0.5 against lerobot's at full size, in float32, through a saved file in each published layout.

Loss and sampled actions must agree within 1e-4, or the exit status is 1. One model is in memory at a time: allow
16 GB of memory, and 14 GB of disk for the two files of random weights.
"""

import argparse
import gc
import resource
import sys
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from benchmarks._pi05_reference import (
    Batch,
    at_depth,
    empty_reference,
    give_weights,
    random_batch,
    random_weights,
    reference_inputs,
    reference_losses,
    reference_name,
    save_published,
)
from benchmarks.common import print_table
from robostage.core.errors import RobostageError
from robostage.core.progress import say
from robostage.train.model import Pi05Config, build_model, check_base_weights

TOLERANCE = 1e-4


def _write_random_weights(config: Pi05Config, scratch: Path) -> list[Path]:
    say("Writing random weights in openpi's layout and in lerobot's")
    # Stored as bf16, like openpi's own conversion, which halves the disk. Both models compute in float32.
    weights = random_weights(empty_reference(config), dtype=torch.bfloat16)
    return [save_published(weights, scratch / layout, layout) for layout in ("openpi", "lerobot")]


def _read_as_float32(file: Path, key: str) -> Tensor:
    with safe_open(file, framework="pt") as opened:
        return opened.get_tensor(key).to(torch.float32, copy=True)


def _run_lerobot(config: Pi05Config, file: Path, batch: Batch) -> tuple[Tensor, Tensor]:
    say("Running lerobot's model")
    with safe_open(file, framework="pt") as opened:
        keys = {reference_name(key): key for key in list(opened.keys()) if "gemma_expert.lm_head" not in key}
    reference = empty_reference(config).eval()
    give_weights(reference, {name: _read_as_float32(file, key) for name, key in keys.items()})
    observation, _, noise = batch
    losses = reference_losses(reference, batch).mean(dim=(1, 2))
    return losses, reference.sample_actions(*reference_inputs(observation), noise=noise.actions)


def _run_ours(config: Pi05Config, folder: Path, batch: Batch) -> tuple[Tensor, Tensor]:
    say(f"Running ours from {folder}")
    model = build_model(config, folder)
    observation, _, noise = batch
    return model(*batch).actions, model.sample_actions(observation, noise)


@torch.no_grad()
def compare(config: Pi05Config, folders: list[Path]) -> list[tuple[str, float, float]]:
    """For each copy of one set of weights: its layout, and the largest differences in loss and in actions."""
    files = [check_base_weights(config, folder) for folder in folders]
    batch = random_batch(config, lengths=[21, 9], cameras=[[True, True], [True, False]], tokens=32)
    expected = _run_lerobot(config, files[0].file, batch)
    results = []
    for folder, file in zip(folders, files, strict=True):
        gc.collect()
        actual = _run_ours(config, folder, batch)
        loss, actions = (float((ours - theirs).abs().max()) for ours, theirs in zip(actual, expected, strict=True))
        results.append((file.layout, loss, actions))
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=18, help="Gemma layers; 18 is full size.")
    parser.add_argument("--weights", type=Path, help="Compare with these real weights, and write no random ones.")
    parser.add_argument("--scratch", type=Path, help="Where the random weights lie until the check ends.")
    options = parser.parse_args(arguments or [])
    config = at_depth(options.depth)
    with tempfile.TemporaryDirectory(prefix="pi05-parity-", dir=options.scratch) as scratch:
        folders = [options.weights] if options.weights else _write_random_weights(config, Path(scratch))
        try:
            results = compare(config, folders)
        except RobostageError as error:
            sys.exit(str(error))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print_table(
        f"Largest difference from lerobot's PI05Pytorch: {config.depth} of 18 Gemma layers, "
        f"{config.vision.depth} of 27 SigLIP layers, peak memory {peak:.1f} GB",
        ["Layout", "Loss", "Sampled actions", "Tolerance"],
        [[layout, f"{loss:.1e}", f"{actions:.1e}", f"{TOLERANCE:.0e}"] for layout, loss, actions in results],
    )
    if not all(loss <= TOLERANCE and actions <= TOLERANCE for _, loss, actions in results):
        sys.exit("Our model does not equal lerobot's.")


if __name__ == "__main__":
    main(sys.argv[1:])
