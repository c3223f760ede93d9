"""Launches with a compiler cache of their own, and what the trainer says that it compiled."""

import os
import re
from pathlib import Path

from benchmarks.gpu_check.job import Figures

COMPILE_FLAGS = ("--model.pytorch-compile-mode", "default")


def with_own_cache(folder: Path) -> dict[str, str]:
    """An environment in which all compiled code goes to `folder`."""
    caches = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
    return os.environ | {variable: str(folder / name) for variable, name in caches.items()}


def graphs(output: str) -> Figures:
    counts = re.search(r"Compiled (\d+) graphs, and reused (\d+)", output)
    if counts is None or not re.search(r"Fast paths: .*compiled layers", output):
        raise RuntimeError("The trainer did not use compiled layers.")
    return {"graphs_compiled": int(counts[1]), "graphs_reused": int(counts[2])}


def require_reuse(second_launch: Figures) -> None:
    if second_launch["graphs_compiled"] or not second_launch["graphs_reused"]:
        raise RuntimeError(f"The second launch compiled {second_launch['graphs_compiled']} graphs again.")
