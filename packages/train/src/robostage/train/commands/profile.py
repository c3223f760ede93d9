from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.flags import settings_flags
from robostage.core.robot.speeds import USUAL_CEILING
from robostage.core.settings import declared_settings
from robostage.train.commands._shared import libero_assets_option, workers_option
from robostage.train.data.config import DataConfig
from robostage.train.evaluation.settings import SearchSettings

_OF_THE_DATA = (
    *("episodes", "exclude_episodes", "tasks", "labels", "leave_out", "cameras", "state_column", "action_column"),
    *("state_dims", "action_dims", "action_space", "gripper_columns", "robot_file"),
    *("max_speed", "auto", "action_limit", "gripper_dwell", "tracking_lag"),
)


@cli.command("profile")
@click.argument("dataset", required=False, type=click.Path(path_type=Path))
@click.option("--project-root", type=click.Path(path_type=Path), default=".", help="Results go to profiles/ in it.")
@click.option("--search", is_flag=True, help="Speed each phase up until replays in the simulator fail.")
@settings_flags(SearchSettings, "searching")
@settings_flags(DataConfig, "data", omit=[name for name in declared_settings(DataConfig) if name not in _OF_THE_DATA])
@libero_assets_option
@workers_option
def command(
    dataset: Path | None,
    project_root: Path,
    search: bool,
    searching: dict[str, Any],
    data: dict[str, Any],
    libero_assets: str | None,
    workers: int | None,
) -> None:
    """Draw where the speed auto slows down in DATASET, which by default is the bundled sample.

    The profile comes from the data and from the precise spans that `robostage review` has marked, or from a search.
    """
    config = DataConfig.from_dict({"repo_id": dataset, "max_speed": USUAL_CEILING} | data)
    settings = SearchSettings(**searching, libero_assets=libero_assets)
    if searching and not search:
        raise click.UsageError(f"--{next(iter(searching)).replace('_', '-')} is only for --search.")
    from robostage.core.outputs import claim_output
    from robostage.core.retime.profile_file import PROFILE_FILE, write_profiles
    from robostage.train.data import Demonstrations
    from robostage.train.data.speeds import DataSpeeds
    from robostage.train.evaluation.speed_search import search_profiles
    from robostage.train.inspection.profile_picture import draw_profiles

    demos = Demonstrations.open(config, project_root)
    out = project_root / "profiles" / (dataset.resolve().name if dataset else "sample")
    with claim_output(out):
        if search:
            write_profiles(out / PROFILE_FILE, search_profiles(demos, settings, workers))
            demos = demos.with_config(demos.config.updated({"auto": {"profile": out / PROFILE_FILE}}))
            demos.memo.clear()
            click.echo(f"To train with it, give --data.auto.profile {out / PROFILE_FILE}")
        draw_profiles(picture := out / ("searched.png" if demos.config.auto.profile else "profile.png"), demos)
    click.echo(f"Speed of the retimed data: {DataSpeeds.measure(demos).describe()}\nPicture: {picture}")
