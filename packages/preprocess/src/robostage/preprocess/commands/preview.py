from pathlib import Path
from typing import Any

import click

from robostage.core import cli

_PATH = click.Path(path_type=Path)


@cli.command("preview")
@click.argument("root", metavar="DIR", type=_PATH)
@click.option("--out", type=_PATH, show_default="DIR/preview.html", help="The page to write.")
@click.option("--ids", type=cli.ValueList(), help="The episodes to show, by id.")
@click.option("--count", default=3, help="Without --ids, show this many, spread over the dataset.")
@click.option("--frames", default=3, help="Frames to show of each episode.")
@click.option("--svd-path", show_default="the one that encoded DIR", help="The VAE to decode with.")
@click.option("--rlds-dir", "--dataset", type=_PATH, help="Where the source is now, if it has moved.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
def command(root: Path, **flags: Any) -> None:
    """Draw source frames beside decoded latents.

    It writes one HTML page, with each episode's state curves.
    """
    from robostage.preprocess.checking.preview import preview

    click.echo(f"Wrote {preview(root, **flags)}")
