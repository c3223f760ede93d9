"""What every benchmark prints: the machine, and tables that can be pasted into the docs."""

import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from robostage.core.devices import usable_cores


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    description = f"{named[1] if named else platform.machine()}, {usable_cores()} cores"
    torch = sys.modules.get("torch")  # importing it here would add to a benchmark's memory
    if torch is not None and torch.cuda.is_available():
        description += f", {torch.cuda.get_device_name()}"
    return description


def print_table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    lines = [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |")
    sys.stdout.flush()
