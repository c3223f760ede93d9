"""Can LoRA alone teach new speeds? A tiny policy learns the sample at 1x, and is then fine-tuned at 0.5x, 1x and 2x.

Both ways of fine-tuning get the same start, steps, batches and learning rate.
"""

import tempfile
from dataclasses import replace

from benchmarks.common import hardware, print_table
from robostage.train import RunOptions, get_config, train
from robostage.train.checkpoint import read_metrics

_SPEEDS = (0.5, 1.0, 2.0)
_STEPS = 400


def main() -> None:
    preset = get_config("pi05_tiny")
    at_1x = replace(
        preset,
        data=replace(preset.data, held_out_share=0.15),
        num_train_steps=_STEPS,
        eval_interval=_STEPS,
        eval_speed_set=_SPEEDS,
        eval_samples=256,
    )
    at_all_speeds = replace(at_1x, data=replace(at_1x.data, online_sliding_speeds=_SPEEDS))
    runs = {
        "The start: trained at 1x": at_1x,
        "Then LoRA, at ranks 16 and 32": replace(at_all_speeds, trainable="lora"),
        "Then full fine-tuning": at_all_speeds,
    }
    rows, start = [], None
    with tempfile.TemporaryDirectory() as root:
        for number, (label, config) in enumerate(runs.items()):
            path = train(config, RunOptions(str(number), root, start, wandb_enabled=False)).checkpoint.path
            start, last = start or path, read_metrics(path.parent)[-1]
            rows.append([label, *(last[f"held_out_loss/{speed:g}"] for speed in _SPEEDS)])
    header = ["Policy", *(f"{speed:g}x" for speed in _SPEEDS)]
    print_table(f"Held-out loss after {_STEPS} steps each, on {hardware()}", header, rows)


if __name__ == "__main__":
    main()
