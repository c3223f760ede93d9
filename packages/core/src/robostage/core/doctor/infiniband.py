"""Whether NCCL can use the machine's InfiniBand or RoCE adapters. If it cannot, it uses sockets and says nothing."""

import ctypes.util
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from robostage.core.doctor.check import Check

_SUBJECT = "InfiniBand"
_ENOUGH_LOCKED_MEMORY = 2**30  # NVIDIA asks for no limit at all. The usual defaults are 8 MB and less.


def check_infiniband(
    adapters: Path = Path("/sys/class/infiniband"), devices: Path = Path("/dev/infiniband")
) -> Iterator[Check]:
    """Nothing on a machine with no adapter. A container sees the host's adapters even without their devices."""
    names = ", ".join(sorted(path.name for path in adapters.glob("*")))
    if not names:
        return
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    unused = f"NCCL would use sockets between nodes, and not {names}"
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        yield Check(_SUBJECT, f"NCCL_IB_DISABLE turns off {names}")
    elif not any(os.access(device, os.R_OK | os.W_OK) for device in devices.glob("uverbs*")):
        remedy = "Give a container `--device /dev/infiniband`. On a host, load the module ib_uverbs."
        yield Check(_SUBJECT, f"{unused}: {devices} has no device that this user can open", remedy)
    elif ctypes.util.find_library("ibverbs") is None:
        yield Check(_SUBJECT, f"{unused}: libibverbs is missing", "Install libibverbs1 and ibverbs-providers.")
    elif limit != resource.RLIM_INFINITY and limit < _ENOUGH_LOCKED_MEMORY:
        remedy = "Lift it with `ulimit -l unlimited`, or give a container `--ulimit memlock=-1`."
        yield Check(_SUBJECT, f"locked memory is limited to {limit // 1024} KiB, too little for {names}", remedy)
    else:
        yield Check(_SUBJECT, f"{names} can be opened")
