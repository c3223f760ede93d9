"""Works out what the numbers in an action mean. Retiming with the wrong meaning would corrupt every target, unseen.

A robot's file comes first, then the flags, then the dataset's names, then its numbers.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import SettingsError
from robostage.core.robot.columns import Columns, spell_places
from robostage.core.robot.description import NO_STATE, Robot
from robostage.core.robot.evidence import Comparison, read_name
from robostage.core.robot.file import read_parts
from robostage.core.robot.grippers import gripper_part, is_two_valued, rests_at_its_ends
from robostage.core.robot.parts import ROTATION_WIDTHS, ActionPart, ActionSpace
from robostage.core.robot.rotations import find_rotations, find_wrapping_angles
from robostage.train.data.config import DataConfig

_LIBERO_ACTIONS, _LIBERO_STATE = 7, 8
_NARROWEST_ARM = 5  # with its gripper
_LEAST_SHARE_HELD = 0.02  # a rarer second value is a sparse motion, not a gripper's other command
_NEARLY_NO_TURN = 0.95  # the w of a quaternion that turns by under 36 degrees
_OR_A_FILE = "If its parts differ, describe them in a file, with --data.robot-file."


class UnclearActions(SettingsError):
    """The data does not say what its actions mean."""


def settle_conventions(
    config: DataConfig, states: np.ndarray, actions: np.ndarray, source: EpisodeSource
) -> DataConfig:
    """`config` with its robot, action space and gripper columns filled in, where the data leaves no doubt.

    Where it does and the run needs them, this raises and says what the data looks like.
    """
    config = replace(config, gripper_columns=_places(config, actions.shape[1]))
    is_needed = config.relative_actions or any(speed != 1 for speed in (*config.speeds, *config.statistics_speeds))
    robot = config.robot
    if robot is None or not _agrees(robot, config, actions.shape[1]):
        reading = Reading(config, states, actions, source)
        try:
            robot = reading.robot(reading.parts())
        except UnclearActions:
            if is_needed:
                raise
            # Deltas with an unknown gripper are still deltas. Targets beside unknown parts may not all be targets.
            plain = reading.space if reading.space == "delta" else None
            return replace(config, robot=reading.robot([]), action_space=config.action_space or plain)
    if config.relative_actions and not robot.relative_columns:
        raise SettingsError(
            f"Relative actions need targets that the state follows, and those of {config.repo_id} are: "
            f"{robot.describe()}.",
            "Drop --data.relative-actions, or give each part its `state` with --data.robot-file.",
        )
    limit = None if robot.action_space == "absolute" and config.has_inherited_limit else config.action_limit
    return replace(
        config, robot=robot, action_space=robot.action_space, gripper_columns=robot.gripper_columns, action_limit=limit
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


class Reading:
    """One attempt to read the meaning of `actions`, which like `states` are the chosen numbers of whole episodes."""

    def __init__(self, config: DataConfig, states: np.ndarray, actions: np.ndarray, source: EpisodeSource) -> None:
        self._config, self._states, self._actions, self._fps = config, states, actions, source.fps
        self._whole_action = Columns.of(source, config.action_column, "action")
        self._whole_state = Columns.of(source, config.state_column, "state")
        self._action = self._whole_action.chosen(config.action_dims, "--data.action-dims")
        self._state = self._whole_state.chosen(config.state_dims, "--data.state-dims")
        self._comparison = Comparison(states, actions, self._action, self._state)
        self._matching_state = dict(enumerate(self._comparison.named))
        self._found: list[ActionPart] = []
        self.space: ActionSpace | None = None  # of most of the motion, once `parts` has got that far
        self._width = actions.shape[1]
        self._labels = self._read_labels()

    def parts(self) -> list[ActionPart]:
        self._found = []
        if self._config.robot_file is not None:
            self._take_from_file(Path(self._config.robot_file).expanduser())
        if self._config.gripper_columns is not None:
            self._take_grippers(column for column in self._free() if column in self._config.gripper_columns)
        else:
            self._take_grippers(
                self._free("gripper") or [each for each in self._free() if self._is_libero_gripper(each)]
            )
        self._take_by_label(self._free("flag"), "flag")
        if self._config.action_space is None:
            self._take_by_label(self._free("delta"), "delta")
        if self._config.action_space != "delta":
            self._take_rotations()
        if self._free():
            self._take_motion()
        return sorted(self._found, key=lambda part: min(part.columns))

    def robot(self, parts: Iterable[ActionPart]) -> Robot:
        parts = tuple(parts)
        deltas = {column for part in parts if part.kind == "delta" for column in part.columns}
        matching_state = [
            NO_STATE if column in deltas else given if given != NO_STATE else self._comparison.follower(column)
            for column, given in sorted(self._matching_state.items())
        ]
        action, state, state_width = self._action, self._state, len(self._whole_state.dims)
        return Robot(
            parts, tuple(matching_state), action.dims, state.dims, state_width, action.names, state.names, self._fps
        )

    def evident_space(self, columns: Iterable[int]) -> ActionSpace | None:
        """What the numbers alone say of `columns`."""
        return self._comparison.action_space(list(columns))

    def named(self, role: str) -> list[int]:
        return [column for column, (_, own) in enumerate(self._labels) if own == role]

    def _read_labels(self) -> list[tuple[str, str]]:
        """Each column's part, by the dataset's group or by the side in its name, and the role that those give it."""
        labels = [read_name(name) for name in self._action.names] or [("", "motion")] * self._width
        for group, columns in self._action.groups.items():
            for column in columns:
                role = read_name(group)[1]
                labels[column] = (group, labels[column][1] if role == "motion" else role)
        return labels

    def _free(self, role: str | None = None) -> list[int]:
        taken = {column for part in self._found for column in part.columns}
        return [column for column in (self.named(role) if role else range(self._width)) if column not in taken]

    def _by_label(self, columns: Iterable[int], what: str) -> dict[str, tuple[int, ...]]:
        groups: dict[str, tuple[int, ...]] = {}
        for column in columns:
            label = self._labels[column][0]
            name = label if label in self._action.groups else f"{label}_{what}".lstrip("_")
            groups[name] = (*groups.get(name, ()), column)
        return groups

    def _add(self, part: ActionPart) -> None:
        is_taken = any(other.name == part.name for other in self._found)
        self._found.append(replace(part, name=f"{part.name}_{min(part.columns)}") if is_taken else part)

    def _take_by_label(self, columns: Iterable[int], kind: str) -> None:
        what = {"flag": "flags", "delta": "motion", "target": "arm" if self._width > 3 else "position"}[kind]
        for name, own in self._by_label(columns, what).items():
            self._add(ActionPart.from_dict({"name": name, "kind": kind, "columns": own}))

    def _take_grippers(self, columns: Iterable[int]) -> None:
        for name, own in self._by_label(columns, "gripper").items():
            # Columns that no name ties together may be two grippers of two kinds.
            for each in [own] if set(own) <= set(self.named("gripper")) else [(column,) for column in own]:
                self._add(gripper_part(name, self._actions, each))

    def _take_from_file(self, path: Path) -> None:
        parts, matching_state = read_parts(path, self._whole_action, self._whole_state)
        dims, state_dims = self._action.dims, self._state.dims
        for part in parts:
            columns = tuple(dims.index(dim) for dim in part.columns if dim in dims)
            if part.kind in ROTATION_WIDTHS and 0 < len(columns) < len(part.columns):
                raise SettingsError(f"--data.action-dims splits the rotation {part.name!r}.", "Take all of it or none.")
            if columns and part.is_gripper:
                self._add(gripper_part(part.name, self._actions, columns, part.kind))
            elif columns:
                self._add(replace(part, columns=columns))
        for dim, other in matching_state.items():
            if dim in dims and other in state_dims:
                self._matching_state[dims.index(dim)] = state_dims.index(other)

    def _is_libero_gripper(self, column: int) -> bool:
        is_last = column + 1 == self._width == _LIBERO_ACTIONS
        return is_last and bool(np.all(np.abs(np.abs(self._actions[:, column]) - 1) < 1e-3))

    def _take_rotations(self) -> None:
        for part in find_rotations(self._actions, self._free()):
            (name,) = self._by_label(part.columns[:1], "rotation")
            self._add(replace(part, name=name))

    def _take_motion(self) -> None:
        config, motion = self._config, self._free()
        self.space = space = config.action_space or self._space_of(motion)
        if config.gripper_columns is None and config.robot_file is None:
            self._take_unnamed_grippers(space)
        if space == "delta":
            self._refuse_unit_deltas()
            self._take_by_label(self._free(), "delta")
            return
        self._take_named_rotations()
        for part in find_wrapping_angles(self._actions, self._free()):
            self._add(replace(part, name=self._action.names[part.columns[0]] if self._action.names else part.name))
        is_by_numbers = config.action_space is None and self.evident_space(motion) is not None
        if is_by_numbers and (odd := [each for each in self._free() if not self._comparison.could_be_target(each)]):
            raise UnclearActions(
                f"Most actions of {config.repo_id} are targets, but nothing in the state follows those at "
                f"{spell_places(odd)}, which may be velocities.",
                f"Give --data.action-space absolute if they are targets too. {_OR_A_FILE}",
            )
        self._take_by_label(self._free(), "target")

    def _space_of(self, motion: list[int]) -> ActionSpace:
        if space := self.evident_space(motion):
            return space
        if any(part.is_rotation for part in self._found):
            return "absolute"  # a position goes with its rotation
        if not np.ptp(self._actions[:, motion], axis=0).any() and self.named("delta"):
            return "delta"
        tracks_state = self._comparison.tracks_state(motion)
        if (
            self._is_libero_gripper(self._width - 1)
            and len(self._whole_state.dims) == _LIBERO_STATE
            and not tracks_state
        ):
            return "delta"
        raise UnclearActions(
            f"Retiming needs to know what the actions of {self._config.repo_id} mean, and they are not in LIBERO's "
            f"conventions: they have {self._width} numbers, from {self._actions.min():.3g} to {self._actions.max():.3g}"
            + (", and stay close to the state, as targets do." if tracks_state else "."),
            "Give --data.action-space absolute if they are targets, or --data.action-space delta if they are changes "
            f"of pose. {_OR_A_FILE}",
        )

    def _take_unnamed_grippers(self, space: ActionSpace) -> None:
        if space == "delta" and any(part.is_gripper for part in self._found):
            return  # whatever else has two values is then a motion that is seldom used
        # A gripper comes last in its arm's numbers, and two arms have half of them each.
        arms = 2 if self._width % 2 == 0 and self._width >= 2 * _NARROWEST_ARM else 1
        is_unnamed = self._width >= _NARROWEST_ARM and not any(part.is_gripper for part in self._found)
        ends = [self._width * (arm + 1) // arms - 1 for arm in range(arms) if is_unnamed]
        for column in self._free():
            values = self._actions[:, column]
            share_high = np.mean(values > (values.min() + values.max()) / 2)
            switches = is_two_valued(values) and _LEAST_SHARE_HELD < share_high < 1 - _LEAST_SHARE_HELD
            if (switches and space == "absolute") or (column in ends and (switches or rests_at_its_ends(values))):
                self._take_grippers([column])
        if space == "delta" and not any(part.is_gripper for part in self._found):
            switching = [str(column) for column in self._free() if is_two_valued(self._actions[:, column])]
            raise UnclearActions(
                f"Retiming must not add up a gripper command, and cannot tell which of the {self._width} numbers in "
                f"the actions of {self._config.repo_id} are one."
                + (f" Only two values occur at: {', '.join(switching)}." if switching else ""),
                "Give their places, counted from 0, with --data.gripper-columns, or give --data.gripper-columns none.",
            )

    def _take_named_rotations(self) -> None:
        for kind in ("euler", "axis_angle"):
            for name, columns in self._by_label(self._free(kind), "rotation").items():
                if len(columns) == ROTATION_WIDTHS[kind]:
                    degrees = bool(np.abs(self._actions[:, columns]).max() > 2.02 * np.pi)
                    self._add(ActionPart(name, kind, self._as_roll_pitch_yaw(columns), degrees))

    def _as_roll_pitch_yaw(self, columns: tuple[int, ...]) -> tuple[int, ...]:
        names = [self._action.names[column].lower() if self._action.names else "" for column in columns]
        found = [
            column
            for word in ("roll", "pitch", "yaw")
            for column, name in zip(columns, names, strict=True)
            if word in name
        ]
        return tuple(found) if sorted(found) == sorted(columns) else columns

    def _refuse_unit_deltas(self) -> None:
        for part in self._found:
            steps = np.abs(self._actions[:, part.columns])
            is_small = part.kind == "quaternion" and steps[:, (0, -1)].min(axis=0).max() > _NEARLY_NO_TURN
            if is_small and self._config.robot_file is None:
                raise UnclearActions(
                    f"In the actions of {self._config.repo_id}, {spell_places(part.columns)} seem to be a change of "
                    "rotation as a quaternion, which cannot be added up.",
                    "Store it as an axis-angle. If it is the rotation itself, say so with --data.robot-file.",
                )


def contradictions(config: DataConfig, states: np.ndarray, actions: np.ndarray, source: EpisodeSource) -> list[str]:
    """A line for each way in which the data disagrees with what the run takes it to mean."""
    if config.action_space is None or config.gripper_columns is None:
        return []
    reading, found = Reading(config, states, actions, source), []
    motion = tuple(column for column in range(actions.shape[1]) if column not in config.gripper_columns)
    parts = config.robot.parts if config.robot else ()
    claims = {kind: [c for part in parts if part.kind == kind for c in part.columns] for kind in ("delta", "target")}
    for kind, columns in claims.items():
        # A base's velocity can be close to a velocity in the state, and is still summed.
        columns = [column for column in columns if kind == "target" or column not in reading.named("delta")]
        evident = reading.evident_space(columns) if columns else None
        if evident == ("absolute" if kind == "delta" else "delta"):
            looks = "stay close to the state, as targets do" if kind == "delta" else "follow the state's change"
            found.append(
                f"The actions at {spell_places(columns)} are taken as {kind}s, as told, but they {looks}. If so, "
                f"retiming corrupts them: use --data.action-space {evident}."
            )
    if left := [column for column in reading.named("gripper") if column in motion]:
        found.append(f"The actions at {spell_places(left)} are named like a gripper's, and are not taken as one.")
    return found
