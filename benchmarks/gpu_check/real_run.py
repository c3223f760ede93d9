"""A real LoRA run with compiled layers, which is killed with SIGKILL, resumed without compiling again, and served."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check.compiling import COMPILE_FLAGS, graphs, require_reuse, with_own_cache
from benchmarks.gpu_check.job import Figures
from benchmarks.gpu_check.processes import TRAIN, largest_resident_bytes, started
from robostage.core import open_dataset
from robostage.core.writers import EpisodeData, write_dataset
from robostage.train import TrainConfig, get_config
from robostage.train.checkpoint import read_metrics, run_folder, saved_steps
from robostage.train.model import build_model
from robostage.train.model.weight_files import write_tensors
from robostage.train.policy import Policy
from tests.train.model.support import train_sentencepiece

type Launcher = Callable[[Path, Sequence[str]], Sequence[object]]
"""The command that trains from a folder of base weights, with some more flags."""

_FLAGS = "--trainable lora --save-interval 1 --log-interval 1 --data.held-out-share 0"
_STEPS_NEVER_REACHED = 10_000
_POLL_SECONDS, _REPLY_SECONDS = 0.1, 1800


def measure(device: str) -> Iterator[Figures]:
    """`train run` on random episodes, whose frames are PNGs so that no video decoder is needed."""
    config, generator = get_config("pi05" if device == "cuda" else "pi05_tiny"), np.random.default_rng(0)

    def episode(steps: int = 60) -> EpisodeData:
        columns = {
            "observation.state": generator.normal(size=(steps, 8)),
            "action": generator.normal(0.5, 0.02, (steps, 7)),
        }
        cameras = ("observation.images.image", "observation.images.wrist_image")
        frames = {name: generator.integers(0, 256, (steps, 64, 64, 3), np.uint8) for name in cameras}
        return EpisodeData("open the drawer", {name: x.astype(np.float32) for name, x in columns.items()}, frames)

    with tempfile.TemporaryDirectory() as folder:
        write_dataset(dataset := Path(folder, "episodes"), [episode() for _ in range(4)], video=False)

        def launcher(base: Path, flags: Sequence[str]) -> list[object]:
            paths = ["--data.repo-id", dataset, "--project-root", folder, "--pytorch-weight-path", base]
            return [*TRAIN, "run", config.name, *paths, "--exp-name", "check", "--no-wandb-enabled", *flags]

        yield from train_kill_resume_serve(launcher, config, "check", dataset, Path(folder), device)


def train_kill_resume_serve(
    launcher: Launcher, config: TrainConfig, exp_name: str, dataset: Path, root: Path, device: str
) -> Iterator[Figures]:
    """The figures of each stage as it ends. `exp_name` and the project's `root` must be the launcher's."""
    base, run_dir = root / "base", run_folder(root, config.name, exp_name)
    base.mkdir()
    write_tensors(base / "model.safetensors", build_model(config.model, dtype=torch.bfloat16).state_dict())
    train_sentencepiece(base / "tokenizer.model")
    flags = [*_FLAGS.split(), *COMPILE_FLAGS, "--device", device]
    flags += ["--batch-size", "8" if device == "cuda" else "1", "--num-train-steps"]

    yield {"killed": _launch(launcher(base, [*flags, str(_STEPS_NEVER_REACHED)]), root, run_dir, kill=True)}
    saved = saved_steps(run_dir)[-1]
    resumed = _launch(launcher(base, [*flags, str(saved + 1)]), root, run_dir, kill=False)
    yield {"resumed": resumed, "run_gb": sum(file.stat().st_size for file in run_dir.rglob("*")) / 1e9}
    if resumed["first_step"] != saved + 1 or saved_steps(run_dir)[-1] != saved + 1:
        raise RuntimeError(f"The second launch did not go on from step {saved}.")
    yield {"served": _served_chunk(run_dir, dataset, root, device)}
    require_reuse(resumed)


def _launch(command: Sequence[object], root: Path, run_dir: Path, *, kill: bool) -> Figures:
    """Train to the end, or with `kill` until the first save is whole."""
    earlier, began, log = read_metrics(run_dir), time.monotonic(), root / "train.log"
    first: Figures = {}
    resident, done = 0, False
    environment = with_own_cache(root / "compiled") | {"WANDB_MODE": "offline"}
    with started(command, log, env=environment) as trainer, log.open(errors="replace") as printed:
        while not done:
            time.sleep(_POLL_SECONDS)
            done = trainer.poll() is not None or (kill and bool(saved_steps(run_dir)))
            resident = max(resident, largest_resident_bytes(trainer))
            print(printed.read(), end="", flush=True)
            if not first and (new := [line for line in read_metrics(run_dir) if line not in earlier]):
                first = {"first_step": new[0]["step"], "first_step_seconds": time.monotonic() - began}
        if trainer.returncode != (None if kill else 0):
            raise RuntimeError(f"The trainer ended with the status {trainer.returncode}.")
    output = log.read_text(errors="replace")
    [(peak, unit)] = set(re.findall(r"Peak memory, from a trial step: ([\d.]+) ([GM]B)", output))
    memory = {"printed_peak_gb": float(peak) / (1 if unit == "GB" else 1000), "host_peak_gb": resident / 1e9}
    return first | graphs(output) | memory


@contextmanager
def _policy(run_dir: Path, root: Path, device: str) -> Iterator[Any]:
    """A client of `train serve`, or where websockets is missing the same policy in this process."""
    if find_spec("websockets") is None:
        policy = Policy.load(run_dir, device=device)
        policy.warm_up()
        yield policy
        return
    from robostage.train.serving import PolicyClient

    log = root / "serve.log"
    with started([*TRAIN, "serve", run_dir, "--port", 0, "--device", device], log) as server:
        while not (ready := re.search(r"Serving on (\S+)\n", log.read_text())) and server.poll() is None:
            time.sleep(_POLL_SECONDS)
        print(log.read_text())
        if ready is None:
            raise RuntimeError(f"The server ended with the status {server.returncode}.")
        with PolicyClient(ready[1], timeout=_REPLY_SECONDS) as client:
            yield client


def _served_chunk(run_dir: Path, dataset: Path, root: Path, device: str) -> Figures:
    episodes = open_dataset(dataset)
    episode, actions = episodes[0], np.concatenate([each.column("action") for each in episodes])
    with _policy(run_dir, root, device) as policy:
        state, cameras, horizon = (policy.metadata[key] for key in ("state_column", "cameras", "action_horizon"))
        request = {camera: episode.frames(camera, [0])[0] for camera in cameras}
        began = time.monotonic()
        chunk = policy.infer(request | {state: episode.column(state)[0], "task": episode.task})["actions"]
        seconds = time.monotonic() - began
    # Random weights give noise about the middle of each joint's range, if the statistics were applied.
    low, high, mean = actions.min(axis=0), actions.max(axis=0), chunk.mean(axis=0)
    if chunk.shape != (horizon, len(low)) or not (np.abs(mean - (low + high) / 2) <= high - low + 1e-3).all():
        raise RuntimeError(
            f"The served chunk is not in the dataset's units. It is {chunk.shape}, with the means {mean}."
        )
    return {"through": type(policy).__name__, "shape": list(chunk.shape), "seconds": seconds}
