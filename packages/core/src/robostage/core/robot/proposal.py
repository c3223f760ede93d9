"""A filled-in robot file and a plot of each column, for the user to confirm."""

import json
import math
import re
from pathlib import Path

import numpy as np

from robostage.core.cache import cache_folder
from robostage.core.errors import SettingsError
from robostage.core.files import atomic_file, write_text
from robostage.core.fingerprints import fingerprint
from robostage.core.robot.columns import spell_places
from robostage.core.robot.description import NO_STATE, Robot
from robostage.core.robot.file import usual_robot_file
from robostage.core.robot.reading import Reading
from robostage.core.robot.recording import Recording

_HEADER = """\
# These parts are a guess from the numbers. Compare them with the plot beside this file, and correct them.
# The kinds are target, delta, gripper, binary_gripper, flag, angle, euler, axis_angle, quaternion and rotation_6d.
version = 1
"""
_TRAINING_FLAG = "--data.robot-file"
_ROWS_DRAWN, _PLOTS_IN_A_ROW = 1500, 4


def ask_about(
    reading: Reading, recording: Recording, dataset: Path, project_root: Path | None, flag: str | None = _TRAINING_FLAG
) -> SettingsError:
    """The error for a reading with doubts. `flag` takes a robot file, and only training has flags for each doubt."""
    folder = cache_folder("robots") if project_root is None else Path(project_root).absolute() / "robots"
    file, plot = write_proposal(folder, dataset, reading.robot, recording)
    flags = [doubt.flag if flag == _TRAINING_FLAG else "" for doubt in reading.doubts]
    given = f"give it with {flag}, or " if flag else ""
    return SettingsError(
        f"Retiming needs to know what the {recording.actions.shape[1]} numbers in the actions of {dataset} mean, and "
        f"only their values tell. {' '.join(doubt.problem for doubt in reading.doubts)} "
        f"The best guess is: {reading.robot.describe()}.",
        f"Compare {file} with the plot {plot}, and correct it if need be. Then {given}save "
        f"it as {usual_robot_file(dataset)}." + (f" Or give {', and '.join(flags)}." if all(flags) else ""),
    )


def write_proposal(folder: Path, dataset: Path, robot: Robot, recording: Recording) -> tuple[Path, Path]:
    """The file and the plot. A file that is already there may have been corrected, so it is kept."""
    text = _HEADER + "".join(_part_table(robot, place) for place in range(len(robot.parts)))
    stem = re.sub(r"[^\w-]", "_", dataset.name)[:80]
    file = folder / f"{stem}-{fingerprint([str(dataset), text])[:6]}.toml"
    if not file.exists():
        write_text(file, text)
    _draw(file.with_suffix(".png"), robot, recording)
    return file, file.with_suffix(".png")


def _part_table(robot: Robot, place: int) -> str:
    part = robot.parts[place]
    values = {"kind": part.kind, "columns": spell_places(robot.action_dims[column] for column in part.columns)}
    optional = {"degrees": part.degrees, "turn": part.turn, "unit": part.unit}
    lines = [f"{key} = {json.dumps(value)}" for key, value in (values | optional).items() if value]
    return "\n".join(["", f"[parts.{json.dumps(part.name, ensure_ascii=False)}]", *lines, ""])


def _draw(path: Path, robot: Robot, recording: Recording) -> None:
    from matplotlib.figure import Figure

    width, shown = len(robot.action_dims), slice(_ROWS_DRAWN)
    rows = math.ceil(width / _PLOTS_IN_A_ROW)
    figure = Figure(figsize=(3.2 * _PLOTS_IN_A_ROW, 0.4 + 1.7 * rows), layout="constrained")
    figure.suptitle(
        "Each number of the action in blue, and the state that follows it in grey. Lines part the episodes."
    )
    parts = {column: part for part in robot.parts for column in part.columns}
    for column in range(width):
        axes, part = figure.add_subplot(rows, _PLOTS_IN_A_ROW, column + 1), parts[column]
        for start in np.flatnonzero(np.diff(recording.stretch[shown])):
            axes.axvline(start, color="0.9", linewidth=0.8)
        if (follower := robot.matching_state[column]) != NO_STATE:
            axes.plot(recording.states[shown, follower], color="0.6", linewidth=1)
        axes.plot(recording.actions[shown, column], color="C0", linewidth=1)
        name = f" {robot.action_names[column]}" if robot.action_names else ""
        colour = "black" if part.is_pose or part.kind == "delta" else "C3"
        axes.set_title(f"{robot.action_dims[column]}{name}: {part.kind}", fontsize=9, color=colour, parse_math=False)
        axes.tick_params(labelsize=7)
    with atomic_file(path) as partial:
        figure.savefig(partial, dpi=90)
