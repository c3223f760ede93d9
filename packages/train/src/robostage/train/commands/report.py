from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.train.evaluation.settings import ReportSettings


@cli.command("report")
@click.option("--project-root", type=click.Path(path_type=Path), default=".", help="Holds the runs and their results.")
@click.option("--out", type=click.Path(path_type=Path), help="The folder to write. Default: report/ in the root.")
@settings_flags(ReportSettings, "given")
def command(project_root: Path, out: Path | None, given: dict[str, Any]) -> None:
    """Write one page across the experiments, with its figures as JSON and CSV.

    It shows success and realised speed, clips, loss curves and replays: whichever of them the project has so far.
    """
    from robostage.train.report import write_report

    click.echo(f"Report: {write_report(project_root, ReportSettings(**given), out=out)}")
