"""How fast real robots' training chunks move at each commanded speed, with no flag that says what the actions mean.

Speed is measured on the actions themselves: the mean distance between an arm's successive targets, over that at 1x.
The datasets are those under ROBOSTAGE_TEST_DATA.
"""

import os
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.data.speeds import DataSpeeds
from robostage.train.retime import Retimer

_SPEEDS = (0.5, 2.0)
_HORIZON, _STRIDE = 50, 5
_DATASETS = {
    "g1_bottle": {},
    "groot_gr1": {"cameras": ("observation.images.ego_view",), "action_dims": ("*_arm", "*_hand")},
    "pusht.zarr": {},
}


def chunk_speeds(demos: Demonstrations) -> list[float]:
    assert demos.config.robot is not None
    arms = list(demos.config.robot.relative_columns)
    retimers = [Retimer(episode.actions, demos.config.retime_settings()) for episode in demos.episodes]

    def step_length(speed: float) -> float:
        chunks = [each.chunk(start, speed, _HORIZON) for each in retimers for start in range(0, each.length, _STRIDE)]
        steps = [np.diff(chunk.actions[chunk.valid][:, arms], axis=0) for chunk in chunks]
        return float(np.linalg.norm(np.concatenate(steps), axis=1).mean())

    recorded = step_length(1)
    return [step_length(speed) / recorded for speed in _SPEEDS]


def main() -> None:
    if not (root := os.environ.get("ROBOSTAGE_TEST_DATA")):
        print(f"Left out: ROBOSTAGE_TEST_DATA names no folder with {', '.join(_DATASETS)}.")
        return
    rows = []
    for name, settings in _DATASETS.items():
        config = DataConfig(str(Path(root) / name), online_sliding_speeds=_SPEEDS).updated(settings)
        demos = Demonstrations.open(config)
        print(demos.describe())
        rows.append([name, *(f"{x:.2f}" for x in (*chunk_speeds(demos), *DataSpeeds.measure(demos).realised.values()))])
    header = [f"{what} at {speed:g}x" for what in ("Chunks", "Episodes") for speed in _SPEEDS]
    print_table("Speed of the retimed data", ["Dataset", *header], rows)


if __name__ == "__main__":
    main()
