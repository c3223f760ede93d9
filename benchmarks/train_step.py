"""Time of one forward and backward pass, beside lerobot's: full width at reduced depth on a CPU, full size on a GPU.

The optimiser is left out on both sides. On a CPU both run in float32. On a GPU lerobot runs in its bfloat16 mode, and
ours in pure bf16 with compiled layers. `gpu_check` compares whole steps, over more of lerobot's settings.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks._pi05_reference import at_depth, empty_reference, give_weights, libero_batch, random_weights
from benchmarks._pi05_reference import reference_losses as lerobot_losses
from benchmarks.common import hardware, print_table
from benchmarks.train_flops import lerobot_teraflops, our_teraflops
from robostage.train.model import Pi05Config, build_model

# Label, lerobot's cameras and tokens, and checkpointing on both sides.
_CASES = (
    ("openpi's layout", 3, 200, False),
    ("openpi's layout, both checkpointing", 3, 200, True),
    ("trimmed: two cameras, 24 tokens", 2, 24, False),
)


def trainable_reference(config: Pi05Config, device: str) -> Any:
    """lerobot's model with random weights: in its bfloat16 mode on a GPU, and in float32 on a CPU."""
    reference = empty_reference(config, "bfloat16" if device == "cuda" else "float32").train()
    give_weights(reference, random_weights(reference, device=device))
    reference.paligemma_with_expert.paligemma.lm_head = reference.paligemma_with_expert.gemma_expert.lm_head = None
    return reference.to(device)


@dataclass(frozen=True)
class _Bench:
    config: Pi05Config
    device: str
    batch_size: int
    repeats: int

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def seconds(self, model: nn.Module, losses: Callable[[], Tensor]) -> float:
        # A GPU first compiles and picks kernels. A CPU's first pass waits seconds for memory that it has never touched.
        warm_ups, times = 2 if self.on_gpu else 1, []
        for _ in range(warm_ups + self.repeats):
            model.zero_grad(set_to_none=True)
            started = time.perf_counter()
            losses().mean().backward()
            if self.on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times[warm_ups:])

    def time_lerobot(self, cameras: int, tokens: int, checkpointing: bool) -> float:
        reference = trainable_reference(self.config, self.device)
        if checkpointing:
            reference.gradient_checkpointing_enable()
        observation, targets, noise = libero_batch(self.config, self.batch_size, cameras=cameras, tokens=tokens)

        def losses() -> Tensor:
            return lerobot_losses(
                reference, (observation.to(self.device), targets.to(self.device), noise.to(self.device))
            )

        return self.seconds(reference, losses)

    def time_ours(self, checkpointing: bool) -> float:
        model = build_model(self.config, device=self.device, dtype=torch.bfloat16 if self.on_gpu else torch.float32)
        model.set_checkpointing(checkpointing)
        if self.on_gpu:
            model.compile_layers()
        batch = libero_batch(self.config, self.batch_size, cameras=3, tokens=200)
        return self.seconds(model, lambda: model(*batch).actions)


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=18 if on_gpu else 3, help="Gemma layers; 18 is full size.")
    parser.add_argument("--batch-size", type=int, default=4 if on_gpu else 1)
    parser.add_argument("--repeats", type=int, default=10 if on_gpu else 1, help="Timed passes; the median is shown.")
    options = parser.parse_args(arguments or [])
    config = at_depth(options.depth)
    bench = _Bench(config, "cuda" if on_gpu else "cpu", options.batch_size, options.repeats)

    rows, ours = [], {}
    for label, cameras, tokens, checkpointing in _CASES:
        theirs = bench.time_lerobot(cameras, tokens, checkpointing)
        gc.collect()
        if checkpointing not in ours:
            ours[checkpointing] = bench.time_ours(checkpointing)
            gc.collect()
        their_work = lerobot_teraflops(config, cameras=cameras, tokens=tokens, checkpointing=checkpointing)
        work_ratio = their_work / our_teraflops(config, checkpointing=checkpointing)
        times = [f"{theirs:.2f}", f"{ours[checkpointing]:.2f}", f"{theirs / ours[checkpointing]:.2f}x"]
        rows.append([label, *times, f"{work_ratio:.2f}x"])
    print_table(
        f"Forward and backward pass: {config.depth} of 18 Gemma layers, {config.vision.depth} of 27 SigLIP layers, "
        f"batch {options.batch_size}, on {hardware()}",
        ["lerobot's inputs", "lerobot, s", "Ours, s", "Speed-up", "Ratio of FLOP"],
        rows,
    )


if __name__ == "__main__":
    import sys

    main(sys.argv[1:])
