"""Very small runs, in this process or in others."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from robostage.train import RunOptions, get_config, train
from robostage.train.checkpoint import STATE_FILE, Checkpoint, read_metrics, run_folder
from robostage.train.configs import AdamW, LearningRate
from robostage.train.configs.flags import parse_run_flags
from robostage.train.configs.resolve import resolve_run
from robostage.train.model import VisionConfig
from robostage.train.model.config import WEIGHTS_FILE
from robostage.train.training import shards
from tests.train.training import children

REPOSITORY = Path(__file__).parents[3]
PATIENCE = 600  # seconds; only a hang comes near it
ROBOSTAGE = [sys.executable, "-m", "robostage.core"]

_SLOW_IMPORTS = ["robostage.train.training.run", "robostage.core.readers.lerobot", "torch._dynamo", "pandas", "pytest"]
_SIZES = {
    "vision": VisionConfig(image_size=32, patch_size=16, width=16, depth=1, heads=2, mlp_width=24, stem_widths=(4,)),
    "depth": 2,
    "heads": 2,
    "head_dim": 8,
    "prefix_width": 24,
    "prefix_mlp_width": 32,
    "expert_width": 16,
    "expert_mlp_width": 24,
    "vocab_size": 63,
}


def small_config(dataset, name="pi05_tiny", *, model=None, data=None, **changes):
    preset = get_config(name)
    settings = {
        "model": replace(preset.model, **_SIZES | (model or {})),
        "data": replace(preset.data, **{"repo_id": dataset, "online_sliding_speeds": (1, 2)} | (data or {})),
        "lr_schedule": LearningRate(peak_lr=1e-2, warmup_steps=1),
        # With the usual epsilon, Adam would blow the rounding of a gradient that should be 0 up to a whole step.
        "optimizer": AdamW(eps=1e-5, weight_decay=1e-2, clip_gradient_norm=0.3),
        "batch_size": 4,
        "num_train_steps": 4,
        "log_interval": 1,
        "save_interval": 2,
        "eval_interval": 2,
        "eval_samples": 4,
    }
    return replace(preset, **settings | changes)


def options_for(root, **changes):
    return RunOptions(**{"exp_name": "run", "project_root": root, "device": "cpu", "wandb_enabled": False} | changes)


def run(config, root, **changes):
    return train(config, options_for(root, **changes))


def parse_arguments(arguments):
    """What `robostage train run` would make of `arguments`."""
    return resolve_run(arguments[0], **parse_run_flags(arguments[1:]))


def folder_of(root, name="pi05_tiny"):
    return run_folder(root, name, "run")


def tensors(path):
    """Everything that the newest checkpoint at `path` holds."""
    folder = Checkpoint.open(path).path
    return load_file(folder / WEIGHTS_FILE) | shards.join(folder / STATE_FILE)


def losses(run_dir):
    timings = ("samples_per_second", "data_wait_share")
    return [{key: value for key, value in line.items() if key not in timings} for line in read_metrics(run_dir)]


def assert_identical(run_dir, reference):
    torch.testing.assert_close(tensors(run_dir), tensors(reference), rtol=0, atol=0)
    assert losses(run_dir) == losses(reference)


def assert_same_but_for_rounding(run_dir, reference):
    torch.testing.assert_close(tensors(run_dir), tensors(reference), rtol=1e-3, atol=2e-5)
    torch.testing.assert_close(losses(run_dir), losses(reference), rtol=1e-4, atol=1e-6)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, *processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        assert all(psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE for process in processes), "it ended"
        time.sleep(0.02)


def loopback_environment(**variables):
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": "", **variables}


@contextlib.contextmanager
def started(command, log, **variables):
    """A command whose output goes to `log`, and which ends with the block, along with all that it started."""
    environment = os.environ | loopback_environment(**variables)
    with (
        Path(log).open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as child,
    ):
        try:
            yield child
        finally:
            if child.poll() is None:
                for process in [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            print(Path(log).read_text())


def fork(function, *arguments):
    """Start `function` in a new process, from a server that imports torch once for all of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    process = context.Process(target=children.call, args=(loopback_environment(), function, *arguments), daemon=True)
    process.start()
    return process


def finish(process):
    process.join(PATIENCE)
    process.kill()
    return process.exitcode


def run_ranks(count, launches, per_node=None, sigterm=False):
    """Make each launch, a (config, options), in turn on `count` processes; return their exit codes."""
    port = free_port()
    ranks = [
        fork(children.train_as_rank, rank, count, per_node or count, port, launches, sigterm) for rank in range(count)
    ]
    return [finish(process) for process in ranks]
