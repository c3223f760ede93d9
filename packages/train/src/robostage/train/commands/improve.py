import shlex
from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.train.improve.settings import ImproveSettings, controls_need_a_simulator

_TORCHRUN = ("python", "-m", "robostage.train.training.torchrun", "--standalone")


@cli.command("improve")
@click.option("--project-root", type=click.Path(path_type=Path), required=True, help="Gets everything of this loop.")
@settings_flags(ImproveSettings, "given")
@click.option("--no-controls", is_flag=True, help="Run the method alone.")
@click.option("--processes", default="1", help="Training processes: a number, or `gpu` for one on each.")
@click.option("--steps-file", hidden=True, help="For tools/improve.sh: a file in the project root for the commands.")
def command(
    project_root: Path, given: dict[str, Any], no_controls: bool, processes: str, steps_file: str | None
) -> None:
    """Plan rounds in which a policy learns from its own rollouts, and report on them once they are done.

    This prints the commands that are left. `make improve` runs them, each in its own stage, until there are none.
    """
    if processes != "gpu" and not (processes.isdecimal() and int(processes)):
        raise click.BadParameter("it must be a number above 0, or gpu.", param_hint="--processes")
    if given.get("rollouts") and given.get("controls"):  # even the default one, which the settings cannot tell
        raise controls_need_a_simulator()
    given |= {"controls": ()} if no_controls else {}
    ImproveSettings.from_dict(given)  # so that a mistake is found before the slow imports
    from robostage.core.files import write_text
    from robostage.train.improve.loop import advance, recorded_method

    settings = ImproveSettings.from_dict(recorded_method(project_root) | given)
    outcome = advance(project_root, settings)
    commands = []
    for step in outcome if isinstance(outcome, list) else ():
        is_spread = processes != "1" and step.arguments[:2] == ("train", "run")
        launcher = (*_TORCHRUN, f"--nproc-per-node={processes}", "-m", "--", "robostage.core")
        commands.append((step, [*(launcher if is_spread else ["robostage"]), *step.arguments]))
    if steps_file:
        # Each word ends in a NUL and each command in one more, so a path may hold any character.
        lines = ("\0".join([step.name, step.stage, *words, "", ""]) for step, words in commands)
        write_text(project_root.expanduser() / steps_file, "".join(lines))
    elif commands:
        click.echo("# Run these, and then this command again.")
        click.echo("\n".join(shlex.join(words) for _, words in commands))
    if not isinstance(outcome, list):
        report = f"Report: {project_root / 'report.html'}"
        untried = [f"The policy to try next: {outcome.untried}"] if outcome.untried else []
        click.echo("\n".join([*outcome.verdict, f"The policy to use: {outcome.policy}", *untried, report]))
