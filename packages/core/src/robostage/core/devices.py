"""The processors that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from robostage.core.errors import SettingsError

if TYPE_CHECKING:
    import torch


def usable_cores() -> int:
    """The cores that this process may use. In a container or under a scheduler, fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores


def choose_device(name: str = "auto") -> "torch.device":
    """The torch device called `name`. "auto" is the first GPU, else the CPU; a GPU named but absent is an error."""
    import torch

    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise SettingsError(f"{name!r} is not a device.", "Use auto, cpu, cuda or cuda:<number>.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SettingsError(
            f"Device {name} was asked for, but torch sees {torch.cuda.device_count()} GPUs.",
            "Check the driver and CUDA_VISIBLE_DEVICES, or use the device cpu.",
        )
    return device


@contextmanager
def opencv_on_one_thread() -> Iterator[None]:
    """Turn off OpenCV's thread pool, which only competes for cores when episodes are already decoded in parallel."""
    import cv2

    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)
