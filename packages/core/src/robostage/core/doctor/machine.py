"""Checks of the container engine, shared memory and the disk."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from robostage.core.doctor.check import Check, in_container, output_of
from robostage.core.doctor.gpu import TOOLKIT_REMEDY, nvidia_driver

_GB = 10**9
_ENOUGH_SHARED_MEMORY = 1 * _GB
_FULL_SIZE_RUN = 130 * _GB
_IMAGES = ("robostage-train", "robostage-preprocess", "robostage-pbrl")


def check_containers() -> Iterator[Check]:
    if in_container():
        yield Check("Containers", f"inside robostage-{os.environ['ROBOSTAGE_IMAGE']}, as user {os.getuid()}")
        return
    engine = next((name for name in ("docker", "podman") if output_of(name, "info") is not None), None)
    if engine is None:
        yield Check("Containers", "no engine answers, so Make runs the stages in .venv")
        return
    if engine == "docker" and "--secret" not in (output_of(engine, "build", "--help", DOCKER_BUILDKIT="1") or ""):
        remedy = (
            "Install its buildx plugin: the package docker-buildx, or docker-buildx-plugin from Docker's repository."
        )
        yield Check("Containers", "docker answers, but has no BuildKit to build the images with", remedy)
    else:
        yield Check("Containers", f"{engine} answers")
    if nvidia_driver() is None:
        return
    image = next((name for name in _IMAGES if output_of(engine, "image", "inspect", name) is not None), None)
    request = "--gpus=all" if engine == "docker" else "--device=nvidia.com/gpu=all"
    if image is None:
        yield Check("Container GPU", "there is no image to try it with", "Run `make images`, then this again.")
    elif output_of(engine, "run", "--rm", request, image, "nvidia-smi", "-L") is None:
        yield Check("Container GPU", f"{image} cannot see the GPUs", TOOLKIT_REMEDY)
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
