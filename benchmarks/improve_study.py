"""`python -m benchmarks.improve_study --out DIR`: does the tiny policy improve from its own rollouts, with no rewards?

For each training seed it finds a weak starting policy on `lift`, and runs the loop with both methods and every control.
Expect two to three core-hours a seed. The same command continues after a stop.
"""

import contextlib
import io
from collections.abc import Sequence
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
from robostage.train.evaluation.results import SUMMARY_FILE, Evaluation
from robostage.train.evaluation.scores import Score
from robostage.train.improve.loop import advance
from robostage.train.improve.results import Results
from robostage.train.improve.settings import ImproveSettings

_CONFIG = "pi05_tiny"
# Fewer demonstrations make a weaker start. The search begins in the middle, and looks only at starts of its own.
_DEMONSTRATIONS = (10, 15, 20, 30, 45, 70, 100)
_WANTED_SUCCESS, _SEARCH_STARTS, _SEARCH_SEED = (0.43, 0.62), 60, 7
_RECORDING = ("--tasks=lift", "--controller=widened", "--image-size=64", "--no-video", "--seed=1", "--workers=0")
_DATA = ("--data.online-sliding-speeds=0.75,1,1.5", "--data.no-augment", "--data.held-out-share=0")
_TRAINING = ("--device=cpu", "--num-workers=0", "--no-wandb-enabled", "--log-interval=100", "--save-interval=500")
_LOOP = {
    "controls": ("demonstrations", "preference", "rewards", "successes"),
    "rollout_steps": 120,  # a demonstration succeeds after about 80
    "speed_starts": 50,
    "train_args": "--num-workers=0",
}


def _dataset(out: Path, count: int) -> Path:
    return out / f"demonstrations-{count}"


def _start(out: Path, seed: int, count: int) -> Path:
    return run_folder(out / "starts", _CONFIG, f"seed-{seed}-{count}")


def _searched_success(out: Path, seed: int, count: int) -> float | None:
    found = (out / "starts/evaluations" / _CONFIG / _start(out, seed, count).name).glob(f"*/{SUMMARY_FILE}")
    return next((Evaluation.open(file.parent).scores()[0].success_rate for file in found), None)


def _search(out: Path, seed: int) -> int:
    """The number of demonstrations to try next or, if that one has been tried, to keep."""
    place, tried, (least, most) = len(_DEMONSTRATIONS) // 2, {}, _WANTED_SUCCESS
    while 0 <= place < len(_DEMONSTRATIONS) and (count := _DEMONSTRATIONS[place]) not in tried:
        success = _searched_success(out, seed, count)
        if success is None or least <= success <= most:
            return count
        tried[count] = abs(success - (least + most) / 2)
        place += 1 if success < least else -1
    return min(tried, key=tried.__getitem__)


def _starting_policies(
    out: Path, seeds: Sequence[int], demonstrations: int | None, steps: int, jobs: int
) -> dict[int, int]:
    """Train each seed's starting policy, and give its number of demonstrations."""
    while True:
        counts, chains = {seed: demonstrations or _search(out, seed) for seed in seeds}, []
        for seed, count in counts.items():
            run, chain = _start(out, seed, count), []
            if max(saved_steps(run), default=0) < steps:
                place = (f"--exp-name={run.name}", f"--project-root={out / 'starts'}")
                data = (f"--data.repo-id={_dataset(out, count)}", f"--data.assets.asset-id={count}", *_DATA)
                budget = (f"--num-train-steps={steps}", f"--seed={seed}", *_TRAINING)
                chain.append(Step(f"train-{run.name}", ("train", "run", _CONFIG, *place, *data, *budget)))
            if not demonstrations and _searched_success(out, seed, count) is None:
                protocol = ("--speeds=1", f"--starts={_SEARCH_STARTS}", f"--seed={_SEARCH_SEED}", "--videos=0")
                chain.append(Step(f"eval-{run.name}", ("train", "eval", str(run), *protocol, "--workers=0")))
            chains += [chain] * bool(chain)
        if not chains:
            return counts
        missing = {count for count in counts.values() if not (_dataset(out, count) / "meta/info.json").exists()}
        record = [("sim", "record", str(_dataset(out, n)), f"--episodes={n}", *_RECORDING) for n in sorted(missing)]
        run_chains([[Step(f"record-{Path(words[2]).name}", words)] for words in record], out, jobs)
        run_chains(chains, out, jobs)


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


def _print_summary(out: Path, found: dict[int, Results], counts: dict[int, int]) -> None:
    for seed, results in found.items():
        method, rows = results.arms[0], []
        for arm in results.arms:
            right = [f"{one.label_accuracy:.0f}%" for one in arm.rounds if one.label_accuracy is not None]
            gain, successes = arm.rounds[arm.chosen].over_start, [_success(one.reported) for one in arm.rounds]
            rows.append([arm.name, *successes, arm.chosen, gain or "", arm.behind_method or "", ", ".join(right)])
        rounds = ["Start", *(f"Round {one.number}" for one in method.rounds[1:])]
        header = ["Arm", *rounds, "Chosen", "Its gain", f"{method.name} leads by", "Labels right"]
        print_table(f"Seed {seed}, from {counts[seed]} demonstrations: success on the reported starts", header, rows)
        if results.speeds:
            rows = [[f"{one.speed:g}x", _success(one), _realised(one), one.paired_starts] for one in results.speeds]
            print_table("The chosen policy's speed", ["Commanded", "Success", "Realised", "Paired starts"], rows)
        print("", *results.verdict, sep="\n")
    print(f"\nThe steps took {sum(core_minutes(out).values()):.0f} core-minutes, on {hardware()}.")


@cli.command("improve_study")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), required=True, help="Gets everything.")
@click.option("--seeds", type=cli.ValueList(click.IntRange(min=0)), default="1,2", help="Training seeds.")
@click.option("--jobs", type=click.IntRange(min=1), help="Seeds at a time, each on one core. Default: one a core.")
@click.option("--demonstrations", type=click.IntRange(min=2), help="Default: as many as give about 50% success.")
@click.option("--start-steps", type=click.IntRange(min=1), default=1500, help="Training steps of a starting policy.")
@settings_flags(ImproveSettings, "given", preset=True, omit=["policy", "data_root", "rollouts", "seed", "tasks"])
def command(
    out: Path,
    seeds: Sequence[int],
    jobs: int | None,
    demonstrations: int | None,
    start_steps: int,
    given: dict[str, Any],
) -> None:
    """Measure whether the tiny policy improves from its own rollouts. Other flags are `robostage train improve`'s."""
    out, jobs = out.expanduser().absolute(), jobs or usable_cores()
    settings = ImproveSettings.from_dict(_LOOP | given)
    with exclusive(out / ".lock", f"the study in {out}"):
        counts = _starting_policies(out, seeds, demonstrations, start_steps, jobs)
        loops = {seed: settings.updated({"policy": _start(out, seed, n), "seed": seed}) for seed, n in counts.items()}
        found = _loops(out, loops, jobs)
        with contextlib.redirect_stdout(io.StringIO()) as summary:
            _print_summary(out, found, counts)
        write_text(out / "summary.md", summary.getvalue())
    print(summary.getvalue())
    say(f"{out} holds these tables in summary.md, and a report.html in each seed's folder.")


if __name__ == "__main__":
    command(prog_name="python -m benchmarks.improve_study")
