"""The time to the first step of full fine-tuning, with an empty compiler cache and then with the one it filled."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.compiling import COMPILE_FLAGS, graphs, require_reuse, with_own_cache
from benchmarks.gpu_check.job import Figures
from benchmarks.gpu_check.processes import TRAIN, started
from robostage.core.files import read_json


def measure(device: str) -> Iterator[Figures]:
    with tempfile.TemporaryDirectory() as folder:
        estimate, log = Path(folder, "estimate.json"), Path(folder, "bench.log")
        command = [*TRAIN, "bench", "pi05_libero" if device == "cuda" else "pi05_tiny", "--device", device]
        command += [*COMPILE_FLAGS, "--timed-steps", "1", "--no-chunk", "--json", str(estimate)]
        for cache in ("cold", "warm"):
            with started(command, log, env=with_own_cache(Path(folder))) as bench:
                bench.wait()
            print(output := log.read_text(errors="replace"))
            if bench.returncode:
                raise RuntimeError(f"`train bench` failed: {output.strip().rpartition('\n')[2]}")
            yield {f"{cache}_seconds": read_json(estimate)["first_step_seconds"], cache: graphs(output)}
        require_reuse(graphs(output))
