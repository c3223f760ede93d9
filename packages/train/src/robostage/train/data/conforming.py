"""Rewrites a second dataset's episodes in the first one's order of joints, units and rate."""

from dataclasses import replace

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import SettingsError
from robostage.core.retime.demonstration import Demonstration
from robostage.core.robot.description import Robot
from robostage.core.robot.file import camera_aliases, usual_robot_file
from robostage.core.robot.matching import Match, OtherRobot, match_robots
from robostage.core.robot.measuring import measured
from robostage.core.robot.names import match_cameras
from robostage.core.robot.recording import Recording
from robostage.core.roles import find_column
from robostage.train.data.config import DataConfig
from robostage.train.data.conventions import read_robot, robot_file_of
from robostage.train.retime import Retimer, RetimeSettings


def named_like(config: DataConfig, first: DataConfig, first_name: object, source: EpisodeSource) -> DataConfig:
    """`config` with the columns and cameras of `source` that stand for those of `first`."""

    def column(role: str, name: str | None) -> str | None:
        for own in (name, f"observation.{name}") if name else ():
            if set(own.split("+")) <= set(source.columns):
                return own
        # One that was chosen on purpose is not swapped for the usual one, and is refused later.
        is_usual = name in (None, "observation.state", "state", "obs", "qpos")
        return None if role == "action" else name if not is_usual else find_column(source, "state")

    cameras = first.cameras and match_cameras(
        first.cameras, list(source.cameras), camera_aliases(robot_file_of(config))
    )
    if first.cameras and not cameras:
        raise SettingsError(
            f"{first_name} has the cameras {', '.join(first.cameras)}, and it is not clear which of "
            f"{', '.join(source.cameras) or 'none'} those are in {source.path}.",
            f'Say so in {usual_robot_file(source.path)}, under [cameras], with lines such as top = "fixed".',
        )
    state, action = column("state", first.state_column), column("action", first.action_column)
    return replace(config, cameras=cameras, state_column=state, action_column=action)


def match_dataset(
    first: DataConfig, first_name: object, config: DataConfig, recording: Recording, source: EpisodeSource
) -> Match:
    """How a dataset that was read with `config` becomes one of the robot of `first`."""
    assert first.robot is not None
    reading = read_robot(replace(config, action_space=None, gripper_columns=None), recording, source)
    if None not in (reading.space, first.action_space) and reading.space != first.action_space:
        raise OtherRobot(
            f"The actions of {source.path} are {reading.space}, and those of {first_name} are {first.action_space}.",
            "Use data of one robot, whose actions are of one kind.",
        )
    match = match_robots(first.robot, measured(reading.comparable_robot(), recording), first_name, source.path)
    if match.pace != 1 and not first.robot.parts:
        raise SettingsError(
            f"{source.path} has another rate than {first_name}, and resampling it needs to know what the actions mean.",
            "Describe them with --data.robot-file.",
        )
    return match


def conformed(episode: Demonstration, match: Match, robot: Robot) -> Demonstration:
    if not match.describe():
        return episode
    episode = replace(episode, states=match.state(episode.states), actions=match.action(episode.actions))
    if match.pace == 1:
        return episode
    times, actions = [], []
    for first, end in episode.stretches():
        retimed = Retimer(episode.actions[first:end], RetimeSettings(parts=robot.parts)).episode(match.pace)
        retimed.actions[:, robot.velocity_columns] /= np.diff(retimed.times)[:, None]
        # A state is not blended across a gap, so the last of a stretch is held.
        times.append(np.minimum(first + retimed.times[:-1], end - 1))
        actions.append(retimed.actions)
    when, gaps = np.concatenate(times), np.cumsum([len(each) for each in times[:-1]], dtype=int)
    return replace(
        episode,
        states=_states_at(episode.states, when),
        actions=np.concatenate(actions),
        gaps=tuple(gaps.tolist()),
        rows=when.round().astype(np.intp),
    )


def _states_at(states: np.ndarray, times: np.ndarray) -> np.ndarray:
    before, after = states[np.floor(times).astype(np.intp)], states[np.ceil(times).astype(np.intp)]
    blended = before + (after - before) * (times % 1)[:, None]
    # A number that jumps across half its range has wrapped or switched, and never had the values between.
    jumps = np.abs(after - before) > np.ptp(states, axis=0) / 2
    return np.where(jumps, states[times.round().astype(np.intp)], blended).astype(states.dtype)
