"""`python -m benchmarks.speed_auto OUT`: is a policy that chooses its speed better than one that is told a number?

It takes about 160 core-minutes. The same command continues after a stop. Each task's report is in OUT/TASK/report.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import hardware, print_table
from benchmarks.study.plan import Step
from benchmarks.study.runner import run_chains
from robostage.core import open_dataset
from robostage.core.devices import usable_cores
from robostage.core.labels.file import LabelsFile
from robostage.core.labels.marks import Label
from robostage.core.retime.profile_file import PROFILE_FILE, SearchedProfile, write_profiles
from robostage.core.retime.profiles import Span
from robostage.core.robot.speeds import USUAL_CEILING, spell_speed
from robostage.train.checkpoint import run_folder
from robostage.train.evaluation.results import Evaluation
from robostage.train.evaluation.tables import brief_cell

_CONFIG, _BASE_STEPS, _AUTO_STEPS = "pi05_tiny", 4500, 3000
_RECORDING = "--episodes=600 --seed=1 --image-size=64 --no-video --noise=0.15 --twist=25 --off-centre=10"
_DATA = "--data.action-column=intended_action"
_TRAINING = f"{_DATA} --data.no-augment --data.cache-mb=4096 --device=cpu --num-workers=0 --no-wandb-enabled"
# A simulated arm can take more than the defaults, which are for a real one.
_LIMITS = "--data.auto.velocity-limit=4 --data.auto.acceleration-limit=16"
_EVALUATION = "--starts=150 --seed=2026 --videos=0 --workers=0"  # the settings were chosen on the seed 100
_MARKED_EPISODES, _NEAR_THE_SOCKET = 5, 0.04
# The reach, the grip, the carry, the insertion and the rest, at speeds that a trained policy bore on the seed 100.
_EDITED = SearchedProfile(
    365, 148, [Span(0, 64, 2.3), Span(64, 72, 1), Span(72, 97, 2.3), Span(97, 125, 1.45), Span(125, 148, 2.3)]
)


@dataclass(frozen=True)
class _Task:
    fastest: float  # of the constant speeds that are learnt
    ceiling: float
    constants: str
    profiles: tuple[str, ...] = ("searched", "data")


_TASKS = {
    "insert": _Task(3, 2.5, "1.5,1.8,2", ("marked", "searched", "edited")),
    "lift": _Task(5, 8, "2,2.5,3,3.5"),
    "pick_place": _Task(5, 6, "1.5,2,2.5,3,3.5"),
}


def _preparation(root: Path) -> list[Step]:
    dataset = root / "demonstrations"
    search = f"--search --aim-error=0.05 --risk=0.1 {_DATA} {_LIMITS} --data.max-speed={_TASKS[root.name].ceiling}"
    steps = [
        Step(f"record-{root.name}", ("sim", "record", str(dataset), f"--tasks={root.name}", *_RECORDING.split())),
        Step(f"search-{root.name}", ("train", "profile", str(dataset), f"--project-root={root}", *search.split())),
    ]
    return [] if _profile(root).exists() else steps


def _profile(root: Path) -> Path:
    return root / "profiles" / "demonstrations" / PROFILE_FILE


def _marks(root: Path) -> Path:
    """Precise spans as a person would mark them, from the cube's coming near the socket until it is in."""
    labels = []
    for episode in open_dataset(root / "demonstrations", range(_MARKED_EPISODES)):
        poses = episode.column("observation.object_poses")
        start = int(np.argmax(np.linalg.norm(poses[:, :2] - poses[:, 7:9], axis=1) < _NEAR_THE_SOCKET))
        end = start + int(np.argmax(poses[start:, 2] < poses[0, 2] + 0.005))
        labels.append(Label(episode.index, precise=((start, end),)))
    LabelsFile(labels).write(file := root / "marks.json")
    return file


def _profile_flags(root: Path, profile: str) -> list[str]:
    if profile == "data":  # all the defaults, as on a real robot
        return [f"--data.max-speed={USUAL_CEILING}"]
    if profile == "edited":
        write_profiles(root / "edited.json", [_EDITED])
    file = root / "edited.json" if profile == "edited" else _profile(root)
    flags = [f"--data.max-speed={_TASKS[root.name].ceiling}", *_LIMITS.split(), f"--data.auto.profile={file}"]
    return [*flags, f"--data.labels={_marks(root)}"] if profile == "marked" else flags


def _training(root: Path, name: str, seed: int, steps: int, *flags: str) -> Step:
    place = (f"--exp-name={name}", f"--project-root={root}", f"--data.assets.asset-id={name}")
    data = (f"--data.repo-id={root / 'demonstrations'}", f"--data.speed-range=1,{_TASKS[root.name].fastest}")
    budget = (f"--num-train-steps={steps}", f"--seed={seed}", "--save-interval=500", f"--eval-interval={steps}")
    return Step(
        f"train-{root.name}-{name}", ("train", "run", _CONFIG, *place, *data, *budget, *_TRAINING.split(), *flags)
    )


def _comparison(root: Path, profile: str, seed: int) -> list[Step]:
    """The constant speeds are those of the very policy that has learnt the task's first profile."""
    task, name = _TASKS[root.name], f"{profile}_seed{seed}"
    flags = [f"--pytorch-weight-path={run_folder(root, _CONFIG, f'base-{seed}')}", "--lr-schedule.peak-lr=1e-3"]
    flags += _profile_flags(root, profile)
    speeds = f"--speeds=auto,{task.constants}" if profile == task.profiles[0] else "--speeds=auto"
    run = str(run_folder(root, _CONFIG, name))
    return [
        _training(root, name, seed, _AUTO_STEPS, *flags),
        Step(f"eval-{root.name}-{name}", ("train", "eval", run, speeds, *_EVALUATION.split())),
    ]


def run(out: Path, tasks: list[str], seeds: list[int], jobs: int) -> None:
    roots = [out / task for task in tasks]
    run_chains([steps for root in roots if (steps := _preparation(root))], out, jobs)
    chains = [
        [
            _training(root, f"base-{seed}", seed, _BASE_STEPS),
            *(step for each in _TASKS[root.name].profiles for step in _comparison(root, each, seed)),
        ]
        for root in roots
        for seed in seeds
    ]
    run_chains(chains, out, jobs)
    for root in roots:
        flags = f"--project-root={root}", f"--only={','.join(_TASKS[root.name].profiles)}"
        run_chains([[Step(f"report-{root.name}", ("train", "report", *flags))]], out, 1)
        rows = []
        for profile in _TASKS[root.name].profiles:
            folders = (root / f"evaluations/{_CONFIG}/{profile}_seed{seed}/{_AUTO_STEPS}-widened" for seed in seeds)
            for scores in zip(*(Evaluation.open(folder).scores() for folder in folders), strict=True):
                rows.append([profile, spell_speed(scores[0].speed), *map(brief_cell, scores)])
        header = ["Profile", "Told", *(f"Seed {seed}" for seed in seeds)]
        print_table(f"{root.name}: successes, at the realised speed; {hardware()}", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="Runs at a time, each on one core.")
    run(**vars(parser.parse_args()))
