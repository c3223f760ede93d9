"""The processors and the memory that this process may use."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from robostage.core.errors import SettingsError

if TYPE_CHECKING:
    import torch

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. Slurm limits the job, and runs each task some levels below that."""
    for line in _words(_OWN_CGROUPS, separator="\n") or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        # Version 2 has one tree and names no controller. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / level.relative_to("/") for level in (Path(group), *Path(group).parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return path.read_text().strip().split(separator)
    except OSError:
        return []


def host_memory() -> int:
    """The machine's memory in bytes, or the limit of the container or the scheduler's job where that is lower."""
    limits = [
        int(word)
        for folder in _cgroup_folders("memory")
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        if word.isdecimal()  # no limit reads "max"
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def usable_cores() -> int:
    """The cores that this process may use. In a container or under a scheduler, fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        match _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():  # no limit reads "max" or -1
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores)


def require_device_name(name: str) -> None:
    """Refuse a misspelt device without waiting for torch to be imported."""
    if not re.fullmatch(r"auto|(cpu|cuda|mps|xpu|meta)(:[1-9]?\d)?", str(name)):
        raise SettingsError(f"{name!r} is not a device.", "Use auto, cpu, cuda or cuda:<number>.")


def choose_device(name: str = "auto") -> "torch.device":
    """The torch device called `name`. "auto" is the first GPU, else the CPU; a GPU named but absent is an error."""
    require_device_name(name)
    import torch

    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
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
