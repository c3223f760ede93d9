"""Whether the driver, the cards and the build of torch suit each other."""

import importlib.util
import re
import warnings
from collections.abc import Sequence

from robostage.core.doctor.check import Check, in_container, output_of

# From NVIDIA's CUDA release notes: the oldest Linux driver that runs each major version.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
# From RELEASE.md in pytorch: torch 2.11 has kernels for cards before Turing only with CUDA 12.6, and for Blackwell only
# with CUDA 12.8 or newer. These are compute capabilities.
_TURING, _BLACKWELL = 7.5, 10.0
TOOLKIT_REMEDY = (
    "Install the NVIDIA Container Toolkit. Then, for Docker, run `sudo nvidia-ctk runtime configure --runtime=docker` "
    "and restart it; for Podman, `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
)


def _query(field: str) -> list[str]:
    return re.findall(r"\d+(?:\.\d+)+", output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader") or "")


def nvidia_driver() -> str | None:
    return next(iter(_query("driver_version")), None)


def best_backend(driver: int, capabilities: Sequence[float]) -> str:
    """The TORCH_BACKEND for a driver and its cards. tools/torch_backend.sh repeats this rule for `make setup`."""
    if any(capability < _TURING for capability in capabilities):
        return "cu126"
    if driver >= _OLDEST_DRIVER[13]:
        return "default"
    return "cu128" if any(capability >= _BLACKWELL for capability in capabilities) else "cu126"


def judge_gpu(driver: str | None, torch_cuda: str | None, gpus: list[str], capabilities: Sequence[float] = ()) -> Check:
    """`torch_cuda` is the CUDA version that torch was built for, and `gpus` those that it sees."""
    major = int(driver.partition(".")[0]) if driver else 0
    remedy = f"Run `make {'images' if in_container() else 'setup'} TORCH_BACKEND={best_backend(major, capabilities)}`."
    cuda = tuple(map(int, torch_cuda.split("."))) if torch_cuda else ()
    # torch lists a card for which it has no kernels, and fails only at the first operation.
    for capability in capabilities if cuda else ():
        if capability < _TURING if cuda >= (12, 8) else capability >= _BLACKWELL:
            finding = f"torch for CUDA {torch_cuda} has no kernels for a card of compute capability {capability}"
            return Check("GPU", finding, remedy)
    if gpus:
        return Check("GPU", f"{', '.join(gpus)}; driver {driver}, torch for CUDA {torch_cuda}")
    if driver is None:
        inside = f"If the host has a GPU, it has not reached this container. {TOOLKIT_REMEDY}"
        outside = "Install NVIDIA's driver if there is a GPU. The sample and the tiny models need none."
        return Check("GPU", "no NVIDIA driver answers", inside if in_container() else outside)
    if major < _OLDEST_DRIVER[12]:
        return Check(
            "GPU", f"driver {driver} is too old for this torch", f"Upgrade it to {_OLDEST_DRIVER[12]} or newer."
        )
    if not cuda:
        return Check("GPU", f"driver {driver} is there, but torch is a CPU build", remedy)
    needed = _OLDEST_DRIVER.get(cuda[0], 0)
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

    with warnings.catch_warnings(action="ignore"):  # torch's own account of a mismatch names no TORCH_BACKEND
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    capabilities = [gpu.major + gpu.minor / 10 for gpu in gpus] or [float(value) for value in _query("compute_cap")]
    names = [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus]
    return judge_gpu(nvidia_driver(), torch.version.cuda, names, capabilities)
