from pathlib import Path

import click

from robostage.core import cli


@cli.command("report")
@click.argument("folder", type=click.Path(path_type=Path), required=False)
@click.option("--output-dir", type=click.Path(path_type=Path), help="FOLDER, under the name that `build` gives it.")
@click.option("--out", type=click.Path(path_type=Path), help="The page to write.  [default: FOLDER/report.html]")
def command(folder: Path | None, output_dir: Path | None, out: Path | None) -> None:
    """Write a self-contained page about the preference dataset in FOLDER. It needs no videos."""
    chosen = folder or output_dir
    if chosen is None or (folder and output_dir):
        raise click.UsageError("Give one folder: the --output-dir of `robostage pbrl build`.")

    from robostage.pbrl.report.page import write_report

    click.echo(f"The report is {write_report(chosen, out)}.")
