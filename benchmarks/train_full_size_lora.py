"""Full-size LoRA on a real robot's data, on a CPU: train, kill, resume and serve, with its disk and memory.

The base weights are random. It needs ROBOSTAGE_TEST_DATA, 15 GB of memory and 15 GB of temporary disk.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from benchmarks.common import hardware, print_table
from robostage.core import open_dataset
from robostage.train.checkpoint import run_folder, saved_steps
from robostage.train.model import Pi05Config, build_model
from robostage.train.model.weight_files import write_tensors
from tests.train.model.support import train_sentencepiece

_ROBOSTAGE = (sys.executable, "-m", "robostage.core", "train")


def _train(command: list[str], log: Path, kill_once: Path | None = None) -> tuple[float, float]:
    """The peak memory that the trainer printed, and the one that the system saw, in GB."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if kill_once and kill_once.exists():
            process.kill()
        time.sleep(0.5)
    print(text := log.read_text(), file=sys.stderr)
    printed = re.search(r"Peak memory, from a trial step: ([\d.]+) GB", text)
    if printed is None or (ended[1] and not kill_once):
        sys.exit("The trainer failed.")
    return float(printed[1]), ended[2].ru_maxrss * 1024 / 1e9


def _served_chunk(run_dir: Path, dataset: Path) -> np.ndarray:
    episode = open_dataset(dataset)[0]
    request = {
        "observation/image": episode.frames("observation.images.cam_high", [0])[0],
        "observation/state": episode.column("observation.state")[0],
        "prompt": episode.task,
        "speed": 2,
    }
    with subprocess.Popen([*_ROBOSTAGE, "serve", run_dir, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            return WebsocketClientPolicy(server.stdout.readline().split()[-1]).infer(request)["actions"]
        finally:
            server.terminate()


def main() -> None:
    dataset = Path(os.environ.get("ROBOSTAGE_TEST_DATA") or sys.exit("Set ROBOSTAGE_TEST_DATA."), "g1_bottle")
    with tempfile.TemporaryDirectory() as folder:
        root, run_dir = Path(folder), run_folder(folder, "pi05", "g1")
        write_tensors(root / "model.safetensors", build_model(Pi05Config(), dtype=torch.bfloat16).state_dict())
        train_sentencepiece(root / "tokenizer.model")
        flags = "--trainable lora --device cpu --data.online-sliding-speeds 1 2 --exp-name g1 --no-wandb-enabled "
        flags += "--batch-size 1 --num-train-steps 2 --save-interval 1 --log-interval 1 --data.held-out-share 0"
        paths = ["--data.repo-id", str(dataset), "--project-root", folder, "--pytorch-weight-path", folder]
        command = [*_ROBOSTAGE, "run", "pi05", *flags.split(), *paths]
        rows = [["Until SIGKILL, after the first save", *_train(command, root / "first.log", run_dir / "1")]]
        rows.append(["Resumed", *_train(command, root / "second.log")])
        disk = sum(file.stat().st_size for file in run_dir.rglob("*")) / 1e9
        print_table(f"Peak memory in GB, on {hardware()}", ["Launch", "Printed", "Measured"], rows)
        print(f"\nThe saves of steps {saved_steps(run_dir)} take {disk:.2f} GB.")
        chunk = _served_chunk(run_dir, dataset)
    actions = np.concatenate([episode.column("action") for episode in open_dataset(dataset)])
    agreement = np.corrcoef(chunk.mean(axis=0), actions.mean(axis=0))[0, 1]
    print(f"A served chunk is {chunk.shape}. Its joints' means correlate with the dataset's at {agreement:.2f}.")


if __name__ == "__main__":
    main()
