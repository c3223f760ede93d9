"""What a delay in inference does in the simulator, with and without real-time chunking, for a trained CHECKPOINT.

The jump is the distance between the last motion command of one chunk and the first of the next, without the gripper's.
Beside it stands the same distance between two steps of one chunk.
"""

import argparse
import itertools
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import hardware, print_table
from robostage.core.progress import Progress
from robostage.train import Policy
from robostage.train.evaluation import EvalSettings
from robostage.train.evaluation.closed_loop import ScoredRollout
from robostage.train.evaluation.environments import find_tasks
from robostage.train.evaluation.workers import EnvCache
from robostage.train.policy.info import PolicyInfo


def _episode(policy: Policy, envs: EnvCache, rollout: ScoredRollout) -> tuple[bool, np.ndarray, np.ndarray]:
    """Whether it succeeded, and the changes of command between chunks and within them."""
    chunks = []

    def infer(request: dict[str, Any]) -> np.ndarray:
        chunks.append(policy.infer(request)["actions"])
        return chunks[-1]

    outcome = rollout.run(envs, infer)
    delay, replan = rollout.delay_steps, rollout.replan_steps
    played = np.concatenate([chunks[0][:delay], *(chunk[delay : delay + replan] for chunk in chunks)])[: outcome.steps]
    changes = np.linalg.norm(np.diff(played[:, :-1], axis=0), axis=1)
    at_a_join = np.zeros(len(changes), bool)
    at_a_join[delay + replan - 1 :: replan] = True
    return outcome.success, changes[at_a_join], changes[~at_a_join]


def run(checkpoint: Path, starts: int, seed: int, delay: int, replan_steps: int) -> None:
    torch.set_num_threads(1)
    policy = Policy.load(checkpoint)
    settings = EvalSettings(seed=seed, replan_steps=replan_steps, delay_steps=delay)
    task = find_tasks(settings, PolicyInfo.of(policy.checkpoint))[0]
    results: dict[tuple[float, bool], list[Any]] = {case: [] for case in itertools.product((1.0, 2.0), (False, True))}
    with closing(EnvCache()) as envs, Progress("Evaluating", starts, "starts") as progress:
        for start in range(starts):
            for (speed, rtc), episodes in results.items():
                rollout = ScoredRollout.planned(task, settings.updated({"rtc": rtc}), speed, start=start)
                episodes.append(_episode(policy, envs, rollout))
            progress.advance()
    rows = []
    for (speed, rtc), episodes in results.items():
        successes, jumps, within = zip(*episodes, strict=True)
        means = [float(np.concatenate(changes).mean()) for changes in (jumps, within)]
        rows.append([f"{speed:g}x", "on" if rtc else "off", f"{sum(successes)}/{starts}", *means])
    print_table(
        f"{task.name}, a delay of {delay} steps, a new chunk every {replan_steps}, seed {seed}; {hardware()}",
        ["Speed", "Real-time chunking", "Successes", "Jump between chunks", "Change within a chunk"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--starts", type=int, default=25)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--delay", type=int, default=4)
    parser.add_argument("--replan-steps", type=int, default=4)
    run(**vars(parser.parse_args()))
