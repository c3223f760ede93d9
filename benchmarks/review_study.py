"""`python -m benchmarks.review_study OUT`: do the checks find failed demonstrations, and does that help the policy?

It takes about 25 core-minutes. The same command continues after a stop.
"""

import argparse
from pathlib import Path

from benchmarks.common import hardware, print_table
from benchmarks.study.plan import Step
from benchmarks.study.runner import run_chains
from robostage.core import open_dataset
from robostage.core.checks.survey import check_dataset
from robostage.core.devices import usable_cores
from robostage.train.checkpoint import run_folder
from robostage.train.evaluation.results import Evaluation

_CONFIG, _STEPS, _SEEDS = "pi05_tiny", 2500, (1, 2)
_RECORDING = "--tasks=lift --episodes=400 --failure-rate=0.3 --seed=1 --image-size=64 --no-video"
_CLUMSINESS = "--noise=0.15 --twist=25 --off-centre=10"
_TRAINING = "--data.action-column=intended_action --data.no-augment --device=cpu --num-workers=0 --no-wandb-enabled"
_EVALUATION = "--starts=150 --seed=2026 --videos=0 --workers=0"


def _steps(out: Path, leave_out: str, seed: int) -> list[Step]:
    name = f"{leave_out}-{seed}"
    place = (f"--exp-name={name}", f"--project-root={out}", f"--data.assets.asset-id={name}")
    data = (f"--data.repo-id={out / 'demonstrations'}", f"--data.leave-out={leave_out}")
    budget = (f"--num-train-steps={_STEPS}", f"--seed={seed}", "--save-interval=500", "--eval-interval=500")
    return [
        Step(f"train-{name}", ("train", "run", _CONFIG, *place, *data, *budget, *_TRAINING.split())),
        Step(f"eval-{name}", ("train", "eval", str(run_folder(out, _CONFIG, name)), *_EVALUATION.split())),
    ]


def run(out: Path, jobs: int) -> None:
    dataset = out / "demonstrations"
    run_chains([[Step("record", ("sim", "record", str(dataset), *_RECORDING.split(), *_CLUMSINESS.split()))]], out, 1)
    source = open_dataset(dataset)
    flags, rows = check_dataset(source).flags, []
    for outcome in (False, True):
        own = [flags.get(episode.index, ()) for episode in source if episode.metadata["success"] == outcome]
        by_video = sum(any(flag.kind == "unfinished" for flag in each) for each in own)
        rows.append(["Successes" if outcome else "Failures", len(own), sum(map(bool, own)), by_video])
    print_table("The checks, with no reward and no references", ["", "Episodes", "Flagged", "By video alone"], rows)

    run_chains([_steps(out, leave_out, seed) for seed in _SEEDS for leave_out in ("none", "flagged")], out, jobs)
    rows = []
    for leave_out in ("none", "flagged"):
        folders = (next(out.glob(f"evaluations/{_CONFIG}/{leave_out}-{seed}/*")) for seed in _SEEDS)
        rows.append([leave_out, *(Evaluation.open(folder).scores()[0].successes for folder in folders)])
    print_table(
        f"Successes from 150 unseen starts; {hardware()}", ["Left out", *(f"Seed {seed}" for seed in _SEEDS)], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="Runs at a time, each on one core.")
    run(**vars(parser.parse_args()))
