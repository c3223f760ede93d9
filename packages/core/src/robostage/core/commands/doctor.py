from pathlib import Path

import click

from robostage.core import cli


@cli.command("doctor")
@click.option("--project-root", type=Path, default=".", help="Where results will go.")
@click.option("--models/--no-models", default=True, help="Ask the Hugging Face Hub for each model.")
@click.option("--strict", is_flag=True, help="Exit non-zero if there is any gap.")
def command(project_root: Path, models: bool, strict: bool) -> None:
    """Check GPUs, containers, the renderer, disk and models."""
    from robostage.core.doctor import run_checks

    gaps = 0
    for check in run_checks(project_root, models=models):
        click.echo(check)
        gaps += bool(check.remedy)
    click.echo(f"\nGaps: {gaps}. Each matters only to the work that needs it." if gaps else "\nNo gaps.")
    if strict and gaps:
        raise SystemExit(1)
