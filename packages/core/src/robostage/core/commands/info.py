import json
from pathlib import Path

import click

from robostage.core import cli


@cli.command("info")
@click.argument("path", type=Path)
@click.option("--episodes", type=cli.EpisodeList(), help="Describe only these, such as 0-39 45.")
@click.option("--cameras", type=cli.ValueList(), help="Describe only these.")
@click.option("--check", is_flag=True, help="Also read everything, check each episode, and fail on any fault.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    path: Path, episodes: tuple[int, ...] | None, cameras: tuple[str, ...] | None, check: bool, as_json: bool
) -> None:
    """Show a dataset's format, episodes, columns and cameras.

    Exits non-zero, naming them, if files are missing or damaged.
    """
    from robostage.core.checks.flags import describe_flags
    from robostage.core.errors import DatasetError, abridge
    from robostage.core.readers import open_dataset
    from robostage.core.summary import summarise

    source = open_dataset(path, episodes)
    summary = summarise(source, cameras, read_everything=check)
    click.echo(json.dumps(summary.as_json(), indent=2) if as_json else summary.as_text())
    if summary.missing_files:
        raise DatasetError(
            f"{source.path} lacks {len(summary.missing_files)} files:{abridge(summary.missing_files, 20)}",
            "Finish the download, or select what is there with --episodes and --cameras.",
        )
    if summary.faults:
        raise DatasetError(f"{source.path} cannot be read in full:{abridge(summary.faults)}")
    if faults := summary.findings.faults():
        raise DatasetError(
            f"{source.path} has faults in {len(faults)} episodes:{abridge(describe_flags(faults), 50)}",
            "`robostage review` shows them. Each stage leaves out the episodes with a fault in a camera that it uses.",
        )
    if check and summary.contradictions:
        is_uneven = "frame size" in source.notes  # which convert refuses
        advice = "Leave those episodes out." if is_uneven else "`robostage convert` writes a consistent copy."
        raise DatasetError(
            f"The metadata of {source.path} contradicts its data:{abridge(summary.contradictions)}",
            f"robostage follows the data, but other tools may not. {advice}",
        )
