"""`robostage train report`."""

from pathlib import Path
from typing import Any

import click

from robostage.core import cli


@cli.command("report")
@click.option("--project-root", type=click.Path(path_type=Path), default=".", help="Holds the runs and their results.")
@click.option("--out", type=click.Path(path_type=Path), help="The folder to write. Default: report/ in the root.")
@click.option("--only", type=cli.ValueList(), help="Experiments, or runs by name. Default: all.")
@click.option("--exclude", type=cli.ValueList(), help="Experiments or runs to leave out.")
@click.option("--train-config", help="Only the runs of this config.")
@click.option("--all-steps", is_flag=True, help="Show every evaluated step of a run, not only the newest.")
@click.option("--clip-speeds", type=cli.ValueList(float), help="The speeds to play side by side. Default: all.")
@click.option("--gif", is_flag=True, help="Also write each clip as a GIF.")
def command(project_root: Path, out: Path | None, **given: Any) -> None:
    """Write one page across the experiments, with its figures as JSON and CSV.

    It shows success and realised speed, clips, loss curves and replays: whichever of them the project has so far.
    """
    from robostage.train.report import ReportSettings, write_report

    click.echo(f"Report: {write_report(project_root, ReportSettings(**given), out=out)}")
