"""Which kernels a piece of work launches, from torch's profiler."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.job import Figures

_LISTED, _NAME_LENGTH = 12, 100


def profile_kernels(device: str, work: Callable[[], object], prefix: str = "") -> Figures:
    """The kernels' number and total time, and the slowest by name. On a CPU, torch's operations stand in for them."""
    on_gpu = device == "cuda"
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        work()
        synchronize()
    times = defaultdict(list)
    for event in profiler.events():
        is_kernel = not (event.is_user_annotation or event.name.startswith(("Memcpy", "Memset")))
        if is_kernel and event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            times[event.name].append((event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total) / 1000)
    if not times:
        raise RuntimeError("The profiler saw no kernel. It needs CUPTI, and the right to use it.")
    slowest = sorted(times, key=lambda name: -sum(times[name]))[:_LISTED]
    return {
        f"{prefix}launches": sum(map(len, times.values())),
        f"{prefix}kernel_ms": sum(map(sum, times.values())),
        f"{prefix}kernels": [
            {"ms": sum(times[name]), "launches": len(times[name]), "name": name[:_NAME_LENGTH]} for name in slowest
        ],
    }
