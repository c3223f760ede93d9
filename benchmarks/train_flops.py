"""Arithmetic in one forward and backward pass of full-size PI0.5, counted on the meta device, beside lerobot's."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks._pi05_reference import empty_reference, libero_batch, reference_losses
from benchmarks.common import print_table
from robostage.train.model import FlowNoise, Pi05, Pi05Config
from robostage.train.model.pi05.model import Trainable


def _teraflops(losses: Callable[[], Tensor]) -> float:
    with FlopCounterMode(display=False) as counter:
        losses().mean().backward()
    return counter.get_total_flops() / 1e12


def lerobot_teraflops(config: Pi05Config, *, cameras: int, tokens: int, checkpointing: bool = False) -> float:
    reference = empty_reference(config).to("meta").train()
    if checkpointing:
        reference.gradient_checkpointing_enable()
    observation, targets, noise = libero_batch(config, 1, cameras=cameras, tokens=tokens)
    return _teraflops(
        lambda: reference_losses(reference, (observation.to("meta"), targets.to("meta"), noise.to("meta")))
    )


def our_teraflops(
    config: Pi05Config, *, checkpointing: bool = False, speeds: int = 1, trainable: Trainable = "all"
) -> float:
    """For one chunk. The model is given openpi's layout, masked camera and padding included."""
    observation, targets, noise = libero_batch(config, 1, cameras=3, tokens=200)
    if speeds > 1:
        config = dataclasses.replace(config, speed_integration="modulation")
        observation = dataclasses.replace(observation, speed=torch.linspace(0.5, 2, speeds)[None])
        targets = targets.map(lambda tensor: torch.stack([tensor] * speeds, dim=1))
        noise = FlowNoise.draw(config, (1, speeds))
    with torch.device("meta"):
        model = Pi05(config)
    model.set_checkpointing(checkpointing)
    model.set_trainable(trainable)
    return _teraflops(lambda: model(observation, targets, noise).actions) / speeds


def main() -> None:
    config = Pi05Config()
    rows = []
    for label, cameras, tokens in (("openpi's layout: 3", 3, 200), ("2", 2, 200), ("trimmed as ours are: 2", 2, 24)):
        counts = [lerobot_teraflops(config, cameras=cameras, tokens=tokens, checkpointing=on) for on in (False, True)]
        rows.append([f"lerobot, {label} cameras, {tokens} tokens", *(f"{count:.2f}" for count in counts)])
    ours: list[tuple[str, int, Trainable]] = [
        ("ours", 1, "all"),
        ("ours, seven speeds from one prefix", 7, "all"),
        ("ours, the expert alone", 1, "expert"),
    ]
    for label, speeds, part in ours:
        counts = [our_teraflops(config, checkpointing=on, speeds=speeds, trainable=part) for on in (False, True)]
        rows.append([label, *(f"{count:.2f}" for count in counts)])
    print_table(
        "TFLOP for one chunk's forward and backward pass: full size, LIBERO's two cameras, a 24-token prompt",
        ["Model and inputs", "Plain", "Checkpointing"],
        rows,
    )


if __name__ == "__main__":
    main()
