"""The flags and the report of crashes that several commands share."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from robostage.core.errors import RobostageError, abridge
from robostage.core.flags import settings_flags
from robostage.core.robot.speeds import spell_speed
from robostage.train.evaluation.settings import NAME_HELP, RunSelection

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


def policy_options[Function: Callable[..., Any]](function: Function) -> Function:
    """The flags of `eval` and `record` that say how the policy and the simulator run."""
    device = click.option("--device", default="auto", help="Where the policy runs: auto, cpu, cuda or cuda:<number>.")
    name = click.option("--name", help=NAME_HELP)
    return device(fast_paths_option(tokenizer_option(name(libero_assets_option(workers_option(function))))))


def run_options[Function: Callable[..., Any]](function: Function) -> Function:
    """The arguments of `chosen_policies`."""
    checkpoints = click.argument("checkpoints", nargs=-1, type=click.Path())
    text = "Holds checkpoints/, and gets the results. Default: a given checkpoint's own, else the current folder."
    root = click.option("--project-root", type=click.Path(path_type=Path), help=text)
    step = click.option("--step", type=int, help="The step of each run. Default: the newest.")
    return checkpoints(root(settings_flags(RunSelection, "selection")(step(function))))


def chosen_policies(
    given: Sequence[str], project_root: Path | None, selection: dict[str, Any], step: int | None
) -> list[str | Path]:
    """Those that were given, or else the selected runs of the project."""
    from robostage.train.evaluation.policies import is_server
    from robostage.train.evaluation.runs import checkpoint_at, find_trained_runs

    if given and any(selection.values()):
        raise click.UsageError("Give checkpoints, or select runs with --only, --exclude and --train-config; not both.")
    if step is not None and any(map(is_server, given)):
        raise click.UsageError("--step cannot choose what a server runs.")
    sources: Sequence[str | Path] = given or find_trained_runs(project_root or Path(), RunSelection(**selection))
    return [source if is_server(source) else checkpoint_at(Path(source), step) for source in sources]


def refuse_crashes(outcomes: Iterable["Outcome"]) -> None:
    """End with an error that lists the episodes in which the simulator failed, if there are any."""
    crashes = [f"{one.task}, start {one.start}, {spell_speed(one.speed)}: {one.crash}" for one in outcomes if one.crash]
    if crashes:
        raise RobostageError(
            f"The simulator crashed in {len(crashes)} episodes, which count as neither success nor failure:"
            f"{abridge(crashes)}",
            "The other results are saved. Run the same command to try these again.",
        )
