"""Checks of the GPU, the container engine, shared memory and the disk."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from robostage.core.doctor.check import Check

_GB = 10**9
# From NVIDIA's CUDA release notes: the oldest Linux driver that runs each major version.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_ENOUGH_SHARED_MEMORY = 1 * _GB
_FULL_SIZE_RUN = 130 * _GB
_IMAGES = ("robostage-train", "robostage-preprocess", "robostage-pbrl")
_TOOLKIT = (
    "Install the NVIDIA Container Toolkit. Then, for Docker, run `sudo nvidia-ctk runtime configure --runtime=docker` "
    "and restart it; for Podman, `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
)


def _output_of(*command: str) -> str | None:
    """What the command prints, or None if it is absent, fails or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _driver() -> str | None:
    found = re.search(r"\d+(\.\d+)+", _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv") or "")
    return found[0] if found else None


def _in_container() -> bool:
    return "ROBOSTAGE_IMAGE" in os.environ


def judge_gpu(driver: str | None, torch_cuda: str | None, gpus: list[str]) -> Check:
    """`torch_cuda` is the CUDA version that torch was built for, and `gpus` those that it can use."""
    reinstall = "make images" if _in_container() else "make setup"
    if gpus:
        return Check("GPU", f"{', '.join(gpus)}; driver {driver}, torch for CUDA {torch_cuda}")
    if driver is None:
        inside = f"If the host has a GPU, it has not reached this container. {_TOOLKIT}"
        outside = "Install NVIDIA's driver if there is a GPU. The sample and the tiny models need none."
        return Check("GPU", "no NVIDIA driver answers", inside if _in_container() else outside)
    major = int(driver.partition(".")[0])
    backend = "default" if major >= _OLDEST_DRIVER[13] else "cu126"
    remedy = f"Run `{reinstall} TORCH_BACKEND={backend}`."
    if major < _OLDEST_DRIVER[12]:
        return Check(
            "GPU", f"driver {driver} is too old for this torch", f"Upgrade it to {_OLDEST_DRIVER[12]} or newer."
        )
    if torch_cuda is None:
        return Check("GPU", f"driver {driver} is there, but torch is a CPU build", remedy)
    needed = _OLDEST_DRIVER.get(int(torch_cuda.partition(".")[0]), 0)
    if major < needed:
        return Check("GPU", f"torch for CUDA {torch_cuda} needs driver {needed} or newer, and this is {driver}", remedy)
    return Check(
        "GPU",
        f"driver {driver} suits torch's CUDA {torch_cuda}, but torch sees no GPU",
        "Check CUDA_VISIBLE_DEVICES, and that the scheduler gave this job a GPU.",
    )


def check_gpu() -> Check:
    if importlib.util.find_spec("torch") is None:
        return Check("GPU", "not checked, since no installed stage uses torch")
    import torch

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    return judge_gpu(
        _driver(), torch.version.cuda, [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus]
    )


def check_containers() -> Iterator[Check]:
    if _in_container():
        yield Check("Containers", f"inside robostage-{os.environ['ROBOSTAGE_IMAGE']}, as user {os.getuid()}")
        return
    engine = next((name for name in ("docker", "podman") if _output_of(name, "info") is not None), None)
    if engine is None:
        yield Check("Containers", "no engine answers, so Make runs the stages in .venv")
        return
    yield Check("Containers", f"{engine} answers")
    if _driver() is None:
        return
    image = next((name for name in _IMAGES if _output_of(engine, "image", "inspect", name) is not None), None)
    request = "--gpus=all" if engine == "docker" else "--device=nvidia.com/gpu=all"
    if image is None:
        yield Check("Container GPU", "there is no image to try it with", "Run `make images`, then this again.")
    elif _output_of(engine, "run", "--rm", request, image, "nvidia-smi", "-L") is None:
        yield Check("Container GPU", f"{image} cannot see the GPUs", _TOOLKIT)
    else:
        yield Check("Container GPU", f"{image} sees the GPUs")


def check_shared_memory(folder: Path = Path("/dev/shm")) -> Iterator[Check]:
    if folder.is_dir():
        free = shutil.disk_usage(folder).free
        remedy = "NCCL and DataLoader workers need 1 GB or more. Start the container with --shm-size 16g."
        yield Check("Shared memory", f"{free / _GB:.1f} GB free", remedy if free < _ENOUGH_SHARED_MEMORY else "")


def check_disk(project_root: Path) -> Check:
    root = project_root.absolute()
    folder = next(path for path in (root, *root.parents) if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        return Check("Disk", f"{folder} cannot be written", "Choose another OUT or --project-root, or make it yours.")
    free = shutil.disk_usage(folder).free
    remedy = (
        f"Full-size training needs {_FULL_SIZE_RUN // _GB} GB for its checkpoints. "
        "Free some space, or choose another OUT or --project-root. The sample needs under 1 GB."
    )
    return Check("Disk", f"{free / _GB:.0f} GB free at {folder}", remedy if free < _FULL_SIZE_RUN else "")
