"""`python -m benchmarks.study --out DIR`: record, train, evaluate and report."""

import contextlib
import io
import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.study.plan import RUNS, Study
from benchmarks.study.runner import run_chains
from benchmarks.study.summary import copy_pictures, finished_evaluations, print_summary
from robostage.core import cli
from robostage.core.devices import usable_cores
from robostage.core.files import exclusive, write_text
from robostage.core.progress import say

_COUNT = click.IntRange(min=1)
_SEED = click.IntRange(min=0)


@cli.command("study")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), required=True, help="Gets everything.")
@click.option("--only", type=cli.ValueList(click.Choice(RUNS)), default=",".join(RUNS), help="The runs, in order.")
@click.option("--jobs", type=_COUNT, help="Runs at a time, each on one thread. Default: one a core.")
@click.option("--episodes", type=_COUNT, default=Study.episodes, help="Demonstrations to record.")
@click.option("--long-steps", type=_COUNT, default=Study.long_steps, help="For range_wide and range_base.")
@click.option("--short-steps", type=_COUNT, default=Study.short_steps, help="For each of the other runs.")
@click.option("--starts", type=_COUNT, default=Study.starts, help="Episodes of each run at each speed.")
@click.option("--start-seed", type=_SEED, default=Study.start_seed, help="Tune on another one than you report.")
@click.option("--training-seed", type=_SEED, default=Study.training_seed, help="The same for every run.")
@click.option("--dry-run", is_flag=True, help="Print the commands and write nothing.")
def command(out: Path, only: Sequence[str], jobs: int | None, dry_run: bool, **sizes: int) -> None:
    """Measure whether the tiny model moves at the speed that it is told. The same command continues after a stop."""
    study = Study(out.expanduser().absolute(), **sizes)
    chains = [[study.train(run), study.evaluate(run)] for run in dict.fromkeys(only)]
    if dry_run:
        reports = dict.fromkeys(map(study.report, only))
        for step in (study.record(), *(step for chain in chains for step in chain), *reports):
            print(shlex.join(["robostage", *step.arguments]))
        return

    jobs = jobs or usable_cores()
    with exclusive(study.out / ".lock", f"the study in {study.out}"):
        run_chains([[study.record()]], study.out, jobs)
        run_chains(chains, study.out, jobs)
        reports = dict.fromkeys(map(study.report, finished_evaluations(study)))
        run_chains([[report] for report in reports], study.out, jobs)
        copy_pictures(study)
        with contextlib.redirect_stdout(io.StringIO()) as summary:
            print_summary(study)
        write_text(study.out / "summary.md", summary.getvalue())
    print(summary.getvalue())
    say(f"{study.out} holds these tables in summary.md, images/, and report/report.html in long/ and short/.")


if __name__ == "__main__":
    command(prog_name="python -m benchmarks.study")
