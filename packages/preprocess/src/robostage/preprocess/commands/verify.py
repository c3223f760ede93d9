from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import DatasetError


@cli.command("verify")
@click.argument("root", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--meta-dir", type=click.Path(path_type=Path), help="Ctrl-World's dataset_meta_info_path, if not found.")
@click.option("--dataset-cfg", show_default="DIR's name", help="Ctrl-World's dataset_cfgs: the sample lists' folder.")
@click.option("--down-sample", type=int, show_default="what the data implies", help="The value in your config.py.")
def command(root: Path, **flags: Any) -> None:
    """Check a Ctrl-World dataset by its loader's rules.

    It reads every file that training would, whichever tool wrote them, and changes none.
    """
    from robostage.preprocess.checking.dataset import verify

    verdict = verify(root, **flags)
    click.echo(verdict)
    if not verdict.ok:
        faults = sum(finding.fatal for finding in verdict.findings)
        raise DatasetError(
            f"{verdict.root} fails {faults} of the checks.",
            "If robostage or the older preprocess_libero.py wrote it, `robostage preprocess run` on it remakes what is "
            "missing or damaged.",
        )
