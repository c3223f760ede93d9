import dataclasses
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.files import write_json
from robostage.train.flags import resolve_run, run_flags


@cli.command("bench")
@click.argument("config")
@click.option("--timed-steps", type=click.IntRange(min=1), default=5, help="Training steps to time.")
@click.option("--chunk/--no-chunk", default=True, help="Also time one served chunk.")
@click.option(
    "--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="Also write the figures here."
)
@run_flags
def command(timed_steps: int, chunk: bool, json_file: Path | None, options: dict[str, Any], **given: Any) -> None:
    """Price a run of CONFIG on this machine: samples a second, memory, hours in all, and the time for one chunk.

    It takes the flags of `train run`, and torchrun can start it. The weights are random, and so is the data unless
    --data.repo-id is given. It writes no checkpoint.
    """
    config, run_options = resolve_run(options={"exp_name": "bench"} | options, **given)
    from robostage.train.bench import price_run

    if price := price_run(config, run_options, steps=timed_steps, with_chunk=chunk):
        click.echo(price.describe())
        if json_file:
            write_json(json_file, {"format_version": 1, **dataclasses.asdict(price)})
