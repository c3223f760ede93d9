"""Fills in what a `DataConfig` leaves open from its dataset's robot, and stops where a guess could go unseen."""

from dataclasses import replace
from pathlib import Path

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import SettingsError
from robostage.core.robot.columns import spell_places
from robostage.core.robot.description import Robot
from robostage.core.robot.file import usual_robot_file
from robostage.core.robot.measuring import measured
from robostage.core.robot.proposal import ask_about
from robostage.core.robot.reading import Reading, Told
from robostage.core.robot.recording import Recording
from robostage.train.data.config import DataConfig

_USUAL_HELD_OUT_SHARE, _LEAST_HELD_OUT, _MOST_HELD_OUT_SHARE = 0.02, 4, 0.15


def robot_file_of(config: DataConfig) -> Path | None:
    if config.robot_file is not None:
        return Path(config.robot_file).expanduser()
    return usual if config.repo_id and (usual := usual_robot_file(Path(config.repo_id))).is_file() else None


def read_robot(config: DataConfig, recording: Recording, source: EpisodeSource) -> Reading:
    names = ("state_column", "action_column", "state_dims", "action_dims", "action_space", "gripper_columns")
    told = Told(**{name: getattr(config, name) for name in names}, file=robot_file_of(config))
    return Reading(source, told, recording)


def settle_conventions(
    config: DataConfig, recording: Recording, source: EpisodeSource, project_root: Path | None, episodes: int
) -> DataConfig:
    """`config` with its robot, and with every setting that follows from the data and was left at None."""
    width = recording.actions.shape[1]
    config = replace(config, gripper_columns=_places(config, width))
    robot, space = config.robot, config.action_space
    if robot is None or not _agrees(robot, config, width):
        reading = read_robot(config, recording, source)
        robot = reading.robot
        if reading.doubts:
            if (
                config.relative_actions
                or config.max_speed
                or any(speed != 1 for speed in (*config.speeds, *config.statistics_speeds))
            ):
                raise ask_about(reading, recording, Path(str(config.repo_id)), project_root)
            # Deltas with an unknown gripper are still deltas. Targets beside unknown parts may not all be targets.
            robot, space = replace(robot, parts=()), space or (reading.space if reading.space == "delta" else None)
    elif not robot.motions:  # as an earlier release recorded it
        robot = replace(robot, fps=read_robot(replace(config, action_space=None), recording, source).robot.fps)
    robot = measured(replace(robot, cameras=config.cameras or (), relative_fingers=config.relative_fingers), recording)
    if config.relative_actions and not robot.relative_columns:
        raise SettingsError(
            f"Relative actions need targets that the state follows in the same unit, and those of {config.repo_id} "
            f"are: {robot.describe()}.",
            "Drop --data.relative-actions, or give each part its `state` with --data.robot-file.",
        )
    limit = None if robot.action_space == "absolute" and config.has_inherited_limit else config.action_limit
    lag = 1.0 if robot.lag is None else robot.lag
    usual = {
        "relative_actions": bool(robot.relative_columns) and not config.query_points,
        # Retiming leads a late robot only under the anchored scheme with no limit.
        "tracking_lag": lag if config.retime_scheme == "anchored" and limit is None else min(lag, 1.0),
        "held_out_share": max(_USUAL_HELD_OUT_SHARE, min(_LEAST_HELD_OUT / episodes, _MOST_HELD_OUT_SHARE)),
    }
    return config.updated(
        {name: value for name, value in usual.items() if getattr(config, name) is None}
        | {"robot": robot, "action_space": robot.action_space or space, "action_limit": limit}
        | ({"gripper_columns": robot.gripper_columns} if robot.parts else {})
    )


def _places(config: DataConfig, width: int) -> tuple[int, ...] | None:
    if outside := [column for column in config.gripper_columns or () if not -width <= column < width]:
        raise SettingsError(
            f"--data.gripper-columns has {outside[0]}, but the actions of {config.repo_id} have {width} numbers.",
            f"Give places from 0 to {width - 1}, or `none`.",
        )
    return config.gripper_columns and tuple(sorted({column % width for column in config.gripper_columns}))


def _agrees(robot: Robot, config: DataConfig, width: int) -> bool:
    """Whether a description that is already there, such as a resumed run's, still fits the flags and the data."""
    settled = (robot.action_space, robot.gripper_columns, len(robot.matching_state))
    return bool(robot.parts) and settled == (config.action_space, config.gripper_columns, width)


def ungripped_warnings(robot: Robot | None) -> list[str]:
    named = [place for place, name in enumerate(robot.action_names if robot else ()) if "gripper" in name.lower()]
    left = [place for place in named if robot and place in robot.columns_of("target", "delta")]
    return (
        [f"The actions at {spell_places(left)} are named like a gripper's, and are not taken as one."] if left else []
    )
