"""How many planted faults the checks find, and how many episodes of untouched real datasets they flag."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.planting import FAULTS, plant
from robostage.core import open_dataset
from robostage.core.checks.flags import describe_flags
from robostage.core.checks.survey import check_dataset
from robostage.sim import RecordSettings, record

_COPIES = 8
_SIMULATED = RecordSettings(episodes=20, seed=27, image_size=96, noise=0.1, min_pace=0.7)


def planted_and_found(dataset: Path, scratch: Path, first_seed: int = 100) -> Counter[tuple[str, str]]:
    """Each copy has one episode with each kind of fault. The counts are by kind and outcome."""
    source, counts = open_dataset(dataset), Counter[tuple[str, str]]()
    kinds = [kind for kind in FAULTS if kind != "swapped" or len(source.cameras) > 1]
    for seed in range(first_seed, first_seed + _COPIES):
        numbers = np.random.default_rng(seed).permutation(np.arange(2, len(source))).tolist()
        faults = dict(zip(numbers, kinds, strict=False))
        found = check_dataset(open_dataset(plant(dataset, scratch / f"{dataset.name}-{seed}", faults, seed)))
        for number in source.indices:
            kind, flags = faults.get(number, "none"), found.flags.get(number, ())
            outcomes = {
                "episodes": True,
                "flagged": bool(flags),
                "as that kind": any(flag.kind == kind for flag in flags),
                "left out": any(flag.is_certain for flag in flags),
            }
            counts.update((kind, name) for name, holds in outcomes.items() if holds)
    return counts


def print_counts(name: str, counts: Counter[tuple[str, str]]) -> None:
    outcomes = ["episodes", "flagged", "as that kind", "left out"]
    rows = [
        [kind, *(counts[kind, each] for each in outcomes)] for kind in (*FAULTS, "none") if counts[kind, "episodes"]
    ]
    totals = [sum(counts[kind, each] for kind in FAULTS) for each in outcomes]
    print_table(
        f"Faults planted in {name}", ["Fault", *map(str.capitalize, outcomes)], [*rows, ["All faults", *totals]]
    )


def _untouched(data: Path) -> None:
    paths = [data / name for name in ("g1_bottle", "groot_gr1", "pusht.zarr", "bridge_rlds")]
    sources = [open_dataset(path) for path in (*paths, *sorted(data.glob("libero_rollouts/*/success")))]
    rows = []
    for source in sources:
        found, name = check_dataset(source), source.path.relative_to(data)
        rows.append([name, len(source), len(found.faults()), len(found.flags)])
        print(*(f"{name}: {line}" for line in (*found.notes, *describe_flags(found.flags))), sep="\n")
    print_table("Untouched datasets", ["Dataset", "Episodes", "Left out", "Flagged"], rows)


def main() -> None:
    data = Path(os.environ["ROBOSTAGE_TEST_DATA"]).absolute() if os.environ.get("ROBOSTAGE_TEST_DATA") else None
    with tempfile.TemporaryDirectory() as name:
        os.environ["ROBOSTAGE_CACHE"] = name
        scratch = Path(name)
        print_counts("simulated recordings", planted_and_found(record(scratch / "sim", _SIMULATED), scratch))
        if data:
            print_counts("g1_bottle", planted_and_found(data / "g1_bottle", scratch))
            _untouched(data)


if __name__ == "__main__":
    main()
