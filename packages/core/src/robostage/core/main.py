"""The `robostage` command. Each installed package adds its part through an entry point."""

from importlib.metadata import entry_points

import click

_ENTRY_POINTS = "robostage.commands"


class _InstalledCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(entry_points(group=_ENTRY_POINTS).names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return next((point.load() for point in entry_points(group=_ENTRY_POINTS, name=cmd_name)), None)


@click.group("robostage", cls=_InstalledCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="robostage-core", prog_name="robostage")
def main() -> None:
    """Robot demonstrations to world-model datasets, speed-commanded policies and preference pairs."""
