"""`python -m benchmarks.improve_study --out DIR`: does the tiny policy improve from its own rollouts, with no rewards?

For each training seed it trains a weak starting policy on `lift`, from demonstrations that are too few or of mixed
quality. It then runs the loop with both methods and every control.
Expect about three core-hours a seed, most of it for the controls. The same command continues after a stop.
"""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks.common import hardware, print_table
from benchmarks.study.plan import Step
from benchmarks.study.runner import core_minutes, run_chains
from robostage.core import cli
from robostage.core.devices import usable_cores
from robostage.core.files import exclusive, write_text
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.train.checkpoint import run_folder, saved_steps
from robostage.train.evaluation.scores import Score
from robostage.train.improve.loop import advance
from robostage.train.improve.results import Results
from robostage.train.improve.settings import ImproveSettings

_CONFIG = "pi05_tiny"
_RECORDING = ("--tasks=lift", "--controller=widened", "--image-size=64", "--no-video", "--seed=1", "--workers=0")
_DATA = ("--data.online-sliding-speeds=0.75,1,1.5", "--data.no-augment", "--data.held-out-share=0")
_TRAINING = ("--device=cpu", "--num-workers=0", "--no-wandb-enabled", "--log-interval=100", "--save-interval=500")
_LOOP = {
    "controls": ("demonstrations", "best_demonstrations", "preference", "rewards", "successes"),
    "rollout_steps": 120,  # a demonstration succeeds after about 80
    "speed_starts": 50,
}


@dataclass(frozen=True)
class _Start:
    """Flags for recording the demonstrations, for training on them, and for labelling and training in the loop."""

    recording: tuple[str, ...]
    training: tuple[str, ...]
    steps: int
    labelling: str = ""
    fine_tuning: str = ""


# Each gives a policy that succeeds about half the time.
_STARTS = {
    "few": _Start(("--episodes=30",), (), 1500),
    # The speed study's clumsy demonstrator, who now also misses, stalls or drops the cube.
    "mixed": _Start(
        ("--episodes=400", "--noise=0.15", "--twist=25", "--off-centre=10", "--failure-rate=0.6"),
        ("--data.action-column=intended_action",),
        2500,
        # Most of these fail, so the first ten without a mistake are named as the references, as a user would have to.
        "--expert-episodes 0 2 5 7 10 12 15 17 20 22",
        "--pairs.demonstration-share=0",  # so that a demonstration is cloned only if it wins a pair
    ),
}


def _starting_policies(out: Path, seeds: Sequence[int], start: _Start, jobs: int) -> dict[int, Path]:
    demonstrations, chains = out / "demonstrations", []
    if not (demonstrations / "meta/info.json").exists():
        run_chains([[Step("record", ("sim", "record", str(demonstrations), *_RECORDING, *start.recording))]], out, jobs)
    runs = {seed: run_folder(out / "starts", _CONFIG, f"seed-{seed}") for seed in seeds}
    for seed, run in runs.items():
        if max(saved_steps(run), default=0) < start.steps:
            place = (f"--exp-name={run.name}", f"--project-root={out / 'starts'}")
            data = (f"--data.repo-id={demonstrations}", f"--data.assets.asset-id={run.name}", *_DATA)
            budget = (f"--num-train-steps={start.steps}", f"--seed={seed}", *_TRAINING, *start.training)
            chains.append([Step(f"train-{run.name}", ("train", "run", _CONFIG, *place, *data, *budget))])
    run_chains(chains, out, jobs)
    return runs


def _loops(out: Path, loops: dict[int, ImproveSettings], jobs: int) -> dict[int, Results]:
    while True:
        turns, chains = {seed: advance(out / f"seed-{seed}", settings) for seed, settings in loops.items()}, []
        for seed, steps in turns.items():
            if isinstance(steps, list):
                alone = {"record": ("--workers=0",), "eval": ("--workers=0",)}  # so that a job takes one core
                words = [(*step.arguments, *alone.get(step.arguments[1], ())) for step in steps]
                chains.append([Step(f"seed-{seed}-{step.name}", each) for step, each in zip(steps, words, strict=True)])
        if not chains:
            return {seed: results for seed, results in turns.items() if isinstance(results, Results)}
        run_chains(chains, out, jobs)


def _success(score: Score | None) -> str:
    if score is None or score.success_interval is None:
        return "none"
    low, high = score.success_interval
    return f"{score.successes}/{score.episodes} ({100 * low:.0f} to {100 * high:.0f}%)"


def _realised(score: Score) -> str:
    interval = " ({:.2f} to {:.2f})".format(*score.realised_interval) if score.realised_interval else ""
    return "unknown" if score.realised_speed is None else f"{score.realised_speed:.2f}{interval}"


def _print_summary(out: Path, found: dict[int, Results]) -> None:
    for seed, results in found.items():
        method, rows = results.variants[0], []
        for arm in results.variants:
            right = [f"{one.label_accuracy:.0f}%" for one in arm.rounds if one.label_accuracy is not None]
            gain, successes = arm.rounds[arm.chosen].over_start, [_success(one.reported) for one in arm.rounds]
            rows.append([arm.name, *successes, arm.chosen, gain or "", arm.behind_method or "", ", ".join(right)])
        rounds = ["Start", *(f"Round {one.number}" for one in method.rounds[1:])]
        header = ["Arm", *rounds, "Chosen", "Its gain", f"{method.name} leads by", "Labels right"]
        print_table(f"Seed {seed}: success on the reported starts", header, rows)
        if results.speeds:
            rows = [[f"{one.speed:g}x", _success(one), _realised(one), one.paired_starts] for one in results.speeds]
            print_table("The chosen policy's speed", ["Commanded", "Success", "Realised", "Paired starts"], rows)
        print("", *results.verdict, sep="\n")
    print(f"\nThe steps took {sum(core_minutes(out).values()):.0f} core-minutes, on {hardware()}.")


@cli.command("improve_study")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), required=True, help="Gets everything.")
@click.option("--seeds", type=cli.ValueList(click.IntRange(min=0)), default="1,2", help="Training seeds.")
@click.option("--jobs", type=click.IntRange(min=1), help="Seeds at a time, each on one core. Default: one a core.")
@click.option("--demonstrations", type=click.Choice(list(_STARTS)), default="mixed", help="Why the start is weak.")
@settings_flags(ImproveSettings, "given", preset=True, omit=["policy", "data_root", "rollouts", "seed", "tasks"])
def command(out: Path, seeds: Sequence[int], jobs: int | None, demonstrations: str, given: dict[str, Any]) -> None:
    """Measure whether the tiny policy improves from its own rollouts. Other flags are `robostage train improve`'s."""
    out, jobs = out.expanduser().absolute(), jobs or usable_cores()
    start = _STARTS[demonstrations]
    arguments = {"label_args": start.labelling, "train_args": f"--num-workers=0 {start.fine_tuning}"}
    settings = ImproveSettings.from_dict(_LOOP | arguments | given)
    with exclusive(out / ".lock", f"the study in {out}"):
        starts = _starting_policies(out, seeds, start, jobs)
        loops = {seed: settings.updated({"policy": run, "seed": seed}) for seed, run in starts.items()}
        found = _loops(out, loops, jobs)
        with contextlib.redirect_stdout(io.StringIO()) as summary:
            _print_summary(out, found)
        write_text(out / "summary.md", summary.getvalue())
    print(summary.getvalue())
    say(f"{out} holds these tables in summary.md, and a report.html in each seed's folder.")


if __name__ == "__main__":
    command(prog_name="python -m benchmarks.improve_study")
