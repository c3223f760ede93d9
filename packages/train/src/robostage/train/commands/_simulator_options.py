"""The flags and the report of crashes that several commands share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from robostage.core.errors import RobostageError, abridge

if TYPE_CHECKING:
    from robostage.train.evaluation import Outcome

workers_option = click.option(
    "--workers", type=int, help="Simulator processes; 0 runs in this one. Default: one a core, up to 16."
)
tokenizer_option = click.option(
    "--tokenizer", metavar="FILE", help="PaliGemma's tokenizer.model. Default: the checkpoint's, else the Hub's."
)
fast_paths_option = click.option(
    "--fast-paths/--no-fast-paths", default=True, help="On a GPU: compiled layers and CUDA graphs."
)
libero_assets_option = click.option(
    "--libero-assets",
    envvar="LIBERO_ASSETS",
    show_envvar=True,
    metavar="FOLDER",
    help="LIBERO's assets. Default: where LIBERO keeps them, downloading them if need be.",
)


def refuse_crashes(outcomes: Iterable["Outcome"]) -> None:
    """End with an error that lists the episodes in which the simulator failed, if there are any."""
    crashes = [f"{one.task}, start {one.start}, {one.speed:g}x: {one.crash}" for one in outcomes if one.crash]
    if crashes:
        raise RobostageError(
            f"The simulator crashed in {len(crashes)} episodes, which count as neither success nor failure:"
            f"{abridge(crashes)}",
            "The other results are saved. Run the same command to try these again.",
        )
