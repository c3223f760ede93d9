import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import import_extra
from robostage.core.flags import settings_flags
from robostage.core.review.settings import ReviewSettings


@cli.command("review")
@click.argument("datasets", metavar="DATASET...", type=Path, nargs=-1)
@click.option("--dataset", type=Path, help="The same as DATASET.")
@click.option("--rollouts", type=cli.ValueList(Path), help="More of them, with commas between.")
@settings_flags(ReviewSettings, "given")
def command(
    datasets: tuple[Path, ...], dataset: Path | None, rollouts: tuple[Path, ...] | None, given: dict[str, Any]
) -> None:
    """Watch a dataset's episodes in a local page, worst first, and mark them. The dataset is never changed.

    Training, pbrl, preprocess and convert read the marks. Give several recordings to compare their trials.
    """
    settings = ReviewSettings.from_dict(given)
    if not (paths := [*datasets, *filter(None, [dataset]), *(rollouts or ())]):
        raise click.UsageError("Name a dataset. `robostage sample demos` writes one to try.")
    import_extra("flask", "core[review]", "The review page")
    from robostage.core.review.server import ReviewServer
    from robostage.core.review.session import Session

    session, stopped = Session(paths, settings), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    with ReviewServer(session, settings.port) as server:
        click.echo(f"Open {server.url}")
        click.echo(f"Each mark is saved at once, in {', '.join(str(each.store.file) for each in session.datasets)}.")
        click.echo("Ctrl-C stops the server.")
        if settings.browser and sys.stdout.isatty() and (sys.platform != "linux" or os.environ.get("DISPLAY")):
            click.launch(server.url)
        stopped.wait()
