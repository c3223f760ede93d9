"""Peak memory of preprocessing at 40 and at 400 episodes, beside the plain loop's. The encoder is stubbed out."""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common import hardware, print_table
from benchmarks.preprocess_speed import ours, plain_loop, stubbed_vae, write_suite

_STEPS = 40  # a quarter of LIBERO's mean, to keep the run short


def _peak_megabytes(contender: str, suite: Path) -> float:
    vae = stubbed_vae()
    with tempfile.TemporaryDirectory() as out:
        if contender == "robostage":
            ours(suite, Path(out), vae)
        else:
            plain_loop(suite, Path(out), vae.model)
    # Not getrusage: its peak starts from the parent's.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    rows = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process,
    ):
        suites = [write_suite(Path(scratch, f"suite_{shards}"), shards, _STEPS) for shards in (5, 50)]
        for contender in ("robostage", "plain loop"):
            few, many = fresh_process.map(_peak_megabytes, [contender] * 2, suites)
            rows.append((contender, few, many, many / few))
    print_table(
        f"Peak resident memory in MB, episodes of {_STEPS} steps ({hardware()})",
        ("Conversion", "40 episodes", "400 episodes", "Ratio"),
        rows,
    )


if __name__ == "__main__":
    main()
