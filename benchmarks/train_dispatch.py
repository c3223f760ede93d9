"""What Python must launch for a full-size step, with the fast paths and without.

These are counts on fake tensors, and not times. A compiled layer counts as one call, whatever kernels it launches.
"""

from benchmarks._dispatch import count_forward, count_step
from benchmarks.common import print_table
from robostage.train import get_config

_RANKS, _MICRO_BATCHES = 8, 4


def main() -> None:
    config, rows = get_config("pi05_libero"), []
    for tuned in (False, True):
        step, forward = count_step(config, tuned=tuned), count_forward(config, tuned=tuned)
        sharded = count_step(config, tuned=tuned, ranks=_RANKS, micro_batches=_MICRO_BATCHES)
        rows.append(
            {
                "Step: operations": step["operations"],
                "Step: calls of compiled layers": step["compiled calls"],
                "Step: reads of the device": step["reads"] + forward["reads"] + sharded["reads"],
                "Step: blocking copies": forward["blocking copies"],
                f"FSDP, {_RANKS} ranks and {_MICRO_BATCHES} micro-batches: collectives": sharded["collectives"],
                "FSDP: GB of whole tensors in them": round(sharded["collective bytes"] / 1e9, 1),
            }
        )
    table = [[name, *(f"{row[name]:,}" for row in rows)] for name in rows[0]]
    print_table(f"{config.name}, with two cameras and 32 tokens", ["Count", "Plain", "Fast paths"], table)


if __name__ == "__main__":
    main()
