"""Full-size LoRA through `make train` on a real robot's data, with compiled layers: train, kill, resume and serve.

It uses a GPU if there is one. The base weights are random, and the compiler's cache starts empty. It needs
ROBOSTAGE_TEST_DATA, 15 GB of memory and 15 GB of temporary disk.
"""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.common import hardware, print_table
from benchmarks.gpu_check.real_run import train_kill_resume_serve
from robostage.train import get_config
from robostage.train.experiments import select_experiments

_COLUMNS = {
    "first_step_seconds": "First step, s",
    "graphs_compiled": "Graphs compiled",
    "graphs_reused": "Reused",
    "printed_peak_gb": "Peak as printed, GB",
    "host_peak_gb": "Peak on the host, GB",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="pi05", help="pi05_tiny checks the benchmark itself.")
    config, device = get_config(parser.parse_args().config), "cuda" if torch.cuda.is_available() else "cpu"
    data = os.environ.get("ROBOSTAGE_TEST_DATA") or sys.exit("Set ROBOSTAGE_TEST_DATA.")
    dataset, figures = Path(data, "g1_bottle").absolute(), {}
    [experiment] = select_experiments(["range_wide"])
    with tempfile.TemporaryDirectory() as folder:

        def make_train(base: Path, flags: Sequence[str]) -> list[str]:
            paths = [f"DATA_ROOT={dataset}", f"PI05_BASE={base}", f"OUT={folder}", f"EXP={experiment.name}"]
            arguments = f"ARGS={shlex.join([*flags, '--no-wandb'])}"
            return ["make", "train", "RUNTIME=local", "NUM_GPUS=1", f"CONFIG={config.name}", *paths, arguments]

        for stage in train_kill_resume_serve(make_train, config, experiment.exp_name, dataset, Path(folder), device):
            print(stage, flush=True)  # a later stage may fail, and these took long to get
            figures |= stage
    rows = [[launch.capitalize(), *(figures[launch][name] for name in _COLUMNS)] for launch in ("killed", "resumed")]
    print_table(f"{config.name} with LoRA, on {hardware()}", ["Launch", *_COLUMNS.values()], rows)
    print(f"\nThe run's folder takes {figures['run_gb']:.2f} GB.")
    print(
        "A served chunk has the shape {shape}, is in the dataset's units, and took {seconds:.2f} s.".format(
            **figures["served"]
        )
    )


if __name__ == "__main__":
    main()
