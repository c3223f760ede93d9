"""`python -m benchmarks.improve_study --out DIR`: does the tiny policy improve from rollouts, and from corrections?

For each task and training seed, it trains a starting policy on clean demonstrations, which succeeds about half the
time. One loop then learns with no reward, beside a control, and another from the scripted expert's corrections.
The second has a control of its own, which spends as many of the expert's frames on new demonstrations.
Expect about an hour of one core for each task and seed. The same command continues after a stop.
"""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.common import hardware, print_table
from benchmarks.study.plan import Step
from benchmarks.study.runner import core_minutes, run_chains
from robostage.core import cli, open_dataset
from robostage.core.devices import usable_cores
from robostage.core.files import exclusive, write_text
from robostage.core.flags import settings_flags
from robostage.core.progress import say
from robostage.train.checkpoint import STATISTICS_FILE, Checkpoint, run_folder, saved_steps
from robostage.train.configs.rollouts import share_beside_corrections
from robostage.train.evaluation.results import EVALUATIONS_FOLDER, SUMMARY_FILE, Evaluation
from robostage.train.evaluation.scores import Score
from robostage.train.improve.loop import advance
from robostage.train.improve.results import Results
from robostage.train.improve.settings import ImproveSettings

_CONFIG = "pi05_tiny"
_RECORDING = ("--controller=widened", "--image-size=64", "--no-video", "--workers=0")
_DATA = ("--data.online-sliding-speeds=0.75,1,1.5", "--data.no-augment", "--data.held-out-share=0")
_TRAINING = ("--device=cpu", "--num-workers=0", "--no-wandb-enabled", "--log-interval=100", "--save-interval=500")
_NEW_DEMONSTRATIONS = 60  # as many as there can be corrections, each of which is shorter
_LOOPS: dict[str, dict[str, Any]] = {
    "rollouts": {},
    "corrections": {"method": "corrections", "controls": ()},
}


@dataclass(frozen=True)
class _Task:
    demonstrations: int
    train_steps: int
    rollout_steps: int  # at least half as long again as a demonstration takes to succeed


# Nothing was tuned on `insert`, and no tuning used the reported starts.
_TASKS = {"lift": _Task(30, 1500, 120), "pick_place": _Task(160, 5000, 210), "insert": _Task(160, 10_000, 210)}


def _recording(folder: Path, task: str, episodes: int, seed: int) -> list[Step]:
    words = ("sim", "record", str(folder), f"--tasks={task}", f"--episodes={episodes}", f"--seed={seed}", *_RECORDING)
    return [] if (folder / "meta/info.json").exists() else [Step(f"record-{task}-{folder.name}", words)]


def _starting_policies(out: Path, tasks: Sequence[str], seeds: Sequence[int], jobs: int) -> dict[tuple[str, int], Path]:
    chains = [_recording(out / task / "demonstrations", task, _TASKS[task].demonstrations, 1) for task in tasks]
    chains += [_recording(out / task / "new", task, _NEW_DEMONSTRATIONS, 2) for task in tasks]
    run_chains(list(filter(None, chains)), out, jobs)
    runs = {
        (task, seed): run_folder(out / task / "starts", _CONFIG, f"seed-{seed}") for task in tasks for seed in seeds
    }
    chains = []
    for (task, seed), run in runs.items():
        if max(saved_steps(run), default=0) < (steps := _TASKS[task].train_steps):
            place = (f"--exp-name={run.name}", f"--project-root={out / task / 'starts'}")
            data = (f"--data.repo-id={out / task / 'demonstrations'}", f"--data.assets.asset-id={run.name}", *_DATA)
            budget = (f"--num-train-steps={steps}", f"--seed={seed}", *_TRAINING)
            chains.append([Step(f"train-{task}-{run.name}", ("train", "run", _CONFIG, *place, *data, *budget))])
    run_chains(chains, out, jobs)
    return runs


def _run_loops(out: Path, loops: dict[str, ImproveSettings], jobs: int) -> dict[str, Results]:
    while True:
        turns, chains = {name: advance(out / name, settings) for name, settings in loops.items()}, []
        for name, steps in turns.items():
            if isinstance(steps, list):
                alone = {"record": ("--workers=0",), "eval": ("--workers=0",)}  # so that a job takes one core
                words = [(*step.arguments, *alone.get(step.arguments[1], ())) for step in steps]
                names = [f"{name.replace('/', '-')}-{step.name}" for step in steps]
                chains.append(list(map(Step, names, words)))
        if not chains:
            return {name: results for name, results in turns.items() if isinstance(results, Results)}
        run_chains(chains, out, jobs)


def _on_new_demonstrations(out: Path, name: str, settings: ImproveSettings, results: Results) -> tuple[str, list[Step]]:
    """What the control beside these corrections learns from, and its steps that are left.

    It gets the fewest new demonstrations that have as many frames, with the same share of samples and steps.
    """
    root, task, start = out / f"{name}-new", name.split("/")[0], Checkpoint.open(settings.policy)
    lengths = np.cumsum([episode.length for episode in open_dataset(out / task / "new")])
    count = int(lengths.searchsorted(sum(one.corrected_frames for one in results.variants[0].rounds))) + 1
    write_text(root / "assets" / _CONFIG / "start" / STATISTICS_FILE, start.norm_stats_path.read_text("utf-8"))
    demonstrated = sum(episode.length for episode in open_dataset(out / task / "demonstrations"))
    share = share_beside_corrections(demonstrated, int(lengths[count - 1]))
    data = (f"--data.repo-id={out / task / 'demonstrations'}", f"--data.extra-repo-ids={root / 'new'}", *_DATA)
    mixture = (f"--data.weights={share},{1 - share}", "--data.assets.asset-id=start")
    place = ("--exp-name=new", f"--project-root={root}", f"--pytorch-weight-path={start.path}")
    budget = (f"--num-train-steps={settings.rounds * settings.train_steps}", f"--seed={settings.seed}", *_TRAINING)
    protocol = (f"--starts={settings.starts}", f"--seed={settings.start_seed}", "--speeds=1", "--videos=0")
    commands = {
        "record": (
            "sim",
            "record",
            str(root / "new"),
            f"--tasks={task}",
            f"--episodes={count}",
            "--seed=2",
            *_RECORDING,
        ),
        "train": ("train", "run", _CONFIG, *place, *data, *mixture, *budget),
        "eval": (
            "train",
            "eval",
            str(run_folder(root, _CONFIG, "new")),
            f"--project-root={root}",
            "--workers=0",
            *protocol,
        ),
    }
    steps = [Step(f"{name.replace('/', '-')}-new-{kind}", words) for kind, words in commands.items()]
    return f"{count} new demonstrations, of {lengths[count - 1]:,} frames", [] if _evaluation(root) else steps


def _evaluation(root: Path) -> Evaluation | None:
    return next(
        (Evaluation.open(file.parent) for file in root.glob(f"{EVALUATIONS_FOLDER}/*/*/*/{SUMMARY_FILE}")), None
    )


def _success(score: Score | None) -> str:
    if score is None or score.success_interval is None:
        return "none"
    low, high = score.success_interval
    return f"{score.successes}/{score.episodes} ({100 * low:.0f} to {100 * high:.0f}%)"


def _realised(score: Score) -> str:
    interval = " ({:.2f} to {:.2f})".format(*score.realised_interval) if score.realised_interval else ""
    return "unknown" if score.realised_speed is None else f"{score.realised_speed:.2f}{interval}"


def _print_loop(name: str, results: Results) -> None:
    method, rows = results.variants[0], []
    for arm in results.variants:
        right = [f"{one.label_accuracy:.0f}%" for one in arm.rounds if one.label_accuracy is not None]
        gain, successes = arm.rounds[arm.chosen].over_start, [_success(one.reported) for one in arm.rounds]
        rows.append([arm.name, *successes, arm.chosen, gain or "", arm.behind_method or "", ", ".join(right)])
    rounds = ["Start", *(f"Round {one.number}" for one in method.rounds[1:])]
    header = ["Arm", *rounds, "Chosen", "Its gain", f"{method.name} leads by", "Labels right"]
    print_table(f"{name}: success on the reported starts", header, rows)
    if results.speeds:
        rows = [[f"{one.speed:g}x", _success(one), _realised(one), one.paired_starts] for one in results.speeds]
        print_table("The chosen policy's speed", ["Commanded", "Success", "Realised", "Paired starts"], rows)
    print("", *results.verdict, sep="\n")
    if corrected := sum(one.corrected_rollouts for one in method.rounds):
        print(
            f"{corrected} rollouts were corrected, for {sum(one.corrected_frames for one in method.rounds):,} frames."
        )


@cli.command("improve_study")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), required=True, help="Gets everything.")
@click.option("--tasks", type=cli.ValueList(click.Choice(list(_TASKS))), default=",".join(_TASKS))
@click.option("--seeds", type=cli.ValueList(click.IntRange(min=0)), default="1,2", help="Training seeds.")
@click.option("--loops", type=cli.ValueList(click.Choice(list(_LOOPS))), default=",".join(_LOOPS))
@click.option("--jobs", type=click.IntRange(min=1), help="Loops at a time, each on one core. Default: one a core.")
@settings_flags(
    ImproveSettings,
    "given",
    preset=True,
    omit=["policy", "data_root", "rollouts", "trials", "progress", "seed", "tasks"],
)
def command(
    out: Path, tasks: Sequence[str], seeds: Sequence[int], loops: Sequence[str], jobs: int | None, given: dict[str, Any]
) -> None:
    """Measure whether the tiny policy improves from its own rollouts. Other flags are `robostage train improve`'s."""
    out, jobs = out.expanduser().absolute(), jobs or usable_cores()
    with exclusive(out / ".lock", f"the study in {out}"):
        planned = {}
        for (task, seed), run in _starting_policies(out, tasks, seeds, jobs).items():
            own = {"policy": run, "seed": seed, "train_args": "--num-workers=0"}
            for loop in loops:
                # The expert needs time to finish, so a corrected rollout runs to the task's cap.
                length = {"rollout_steps": _TASKS[task].rollout_steps} if loop == "rollouts" else {}
                planned[f"{task}/{loop}-{seed}"] = ImproveSettings.from_dict(_LOOPS[loop] | own | length | given)
        found = _run_loops(out, planned, jobs)
        controls = {
            name: _on_new_demonstrations(out, name, settings, found[name])
            for name, settings in planned.items()
            if settings.method == "corrections"
        }
        run_chains([steps for _, steps in controls.values() if steps], out, jobs)
        with contextlib.redirect_stdout(io.StringIO()) as summary:
            for name, results in found.items():
                _print_loop(name, results)
                if name in controls and (evaluation := _evaluation(out / f"{name}-new")):
                    print(f"From {controls[name][0]}: {_success(evaluation.scores()[0])}.")
            print(f"\nThe steps took {sum(core_minutes(out).values()):.0f} core-minutes, on {hardware()}.")
        write_text(out / "summary.md", summary.getvalue())
    print(summary.getvalue())
    say(f"{out} holds these tables in summary.md, and a report.html in each loop's folder.")


if __name__ == "__main__":
    command(prog_name="python -m benchmarks.improve_study")
