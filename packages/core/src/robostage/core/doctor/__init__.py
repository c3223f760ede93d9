"""What this machine can do, and what to do about each gap. Each installed package adds its own checks."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path

from robostage.core.doctor import machine
from robostage.core.doctor.check import Check
from robostage.core.doctor.gpu import check_gpu
from robostage.core.doctor.infiniband import check_infiniband


def run_checks(project_root: Path, *, models: bool = True) -> Iterator[Check]:
    yield check_gpu()
    yield from check_infiniband()
    yield from machine.check_containers()
    yield from machine.check_shared_memory()
    yield machine.check_disk(project_root)
    for group in ["robostage.checks", "robostage.model_checks"] if models else ["robostage.checks"]:
        for point in sorted(entry_points(group=group)):
            yield from point.load()()
