"""Closed-loop success of the tiny model on `lift` at 1, 2 and 10 flow steps, and learned real-time chunking.

The policies are those of `train_noises` with one noise, and one more that learned delays of up to four steps. Give
that benchmark's folder to reuse its runs.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import arm_delay
from benchmarks.common import hardware, print_table
from benchmarks.train_noises import SEEDS, trained
from robostage.train.evaluation import EvalSettings, evaluate

_STARTS, _START_SEED, _DELAY = 50, 2026, 4


def main(folder: Path) -> None:
    policies, rows = [trained(folder, 1, seed).checkpoint.path for seed in SEEDS], []
    for steps in (1, 2, 10):
        settings = EvalSettings(speeds=(1,), starts=_STARTS, seed=_START_SEED, videos=0, flow_steps=steps)
        outcomes = [evaluate(policy, settings, workers=0).outcomes for policy in policies]
        rows.append([steps, *(sum(one.success for one in each) for each in outcomes)])
    print_table(
        f"Successes on {_STARTS} unseen starts at 1x, on {hardware()}",
        ["Flow steps", *(f"Seed {seed}" for seed in SEEDS)],
        rows,
    )
    learned = trained(folder, 1, SEEDS[0], max_delay=_DELAY).checkpoint.path
    for name, policy in (("Guided", policies[0]), ("Learned", learned)):
        print(f"\n{name} real-time chunking:")
        arm_delay.run(policy, starts=20, seed=_START_SEED, delay=_DELAY, replan_steps=_DELAY)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
