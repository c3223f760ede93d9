import dataclasses
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.files import write_json
from robostage.train.configs.flags import run_flags
from robostage.train.configs.resolve import resolve_run
from robostage.train.model.config import MOST_FLOW_STEPS


@cli.command("bench")
@click.argument("config")
@click.option("--timed-steps", type=click.IntRange(min=1), default=5, help="Training steps to time.")
@click.option("--chunk/--no-chunk", default=True, help="Also time one served chunk.")
@click.option(
    "--flow-steps", type=click.IntRange(1, MOST_FLOW_STEPS), help="Euler steps for that chunk. Default: the config's."
)
@click.option(
    "--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="Also write the figures here."
)
@run_flags
def command(
    timed_steps: int, chunk: bool, flow_steps: int | None, json_file: Path | None, options: dict[str, Any], **given: Any
) -> None:
    """Estimate a run of CONFIG on this machine: samples a second, memory, hours in all, and the time for one chunk.

    It takes the flags of `train run`, and torchrun can start it. The weights are random, and so is the data unless
    --data.repo-id is given. It writes no checkpoint.
    """
    config, run_options = resolve_run(options={"exp_name": "bench"} | options, **given)
    from robostage.train.data import Demonstrations

    demos = Demonstrations.open(config.data, run_options.project_root) if config.data.repo_id else None
    from robostage.train.training.bench import estimate_run

    if estimate := estimate_run(config, run_options, demos, steps=timed_steps, with_chunk=chunk, flow_steps=flow_steps):
        click.echo(estimate.describe())
        if json_file:
            write_json(json_file, {"format_version": 1, **dataclasses.asdict(estimate)})
