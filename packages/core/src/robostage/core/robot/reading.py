"""Works out what the numbers in an action mean. Retiming with the wrong meaning would corrupt every target, unseen.

A robot's file comes first, then the flags, the dataset's names and a known layout. The numbers can tell targets from
deltas. They cannot be trusted to tell a gripper from a joint or a switch, so there they only make a proposal.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import SettingsError
from robostage.core.robot.columns import Columns, spell_places
from robostage.core.robot.description import NO_STATE, Robot
from robostage.core.robot.file import RobotFile
from robostage.core.robot.grippers import gripper_part, is_a_switch, rests_at_its_ends
from robostage.core.robot.layouts import known_layout
from robostage.core.robot.names import is_telling, is_velocity, read_name
from robostage.core.robot.numbers import Comparison
from robostage.core.robot.parts import ROTATION_WIDTHS, ActionPart, ActionSpace
from robostage.core.robot.recording import Recording
from robostage.core.robot.rotations import find_rotations, find_wrapping_angles

_NARROWEST_ARM = 4  # with its gripper
_HAND_AND_GRIPPER = 7
_NEARLY_NO_TURN = 0.95  # the w of a quaternion that turns by under 36 degrees
_MOST_RADIANS = 4.04 * np.pi  # a joint may turn twice, and any more is another unit


@dataclass(frozen=True)
class Told:
    """What the user has said of a dataset's robot. `gripper_columns` are places within the chosen action."""

    state_column: str | None
    action_column: str | None
    state_dims: tuple[str, ...] | None = None
    action_dims: tuple[str, ...] | None = None
    action_space: ActionSpace | None = None
    gripper_columns: tuple[int, ...] | None = None
    file: Path | None = None


@dataclass(frozen=True)
class Doubt:
    """Something that only the numbers suggest, and the flag that would settle it if there is one."""

    problem: str
    flag: str = ""


class Reading:
    """`robot` is the best guess, and is certain only where there are no `doubts`."""

    def __init__(self, source: EpisodeSource, told: Told, recording: Recording) -> None:
        self._told, self._recording, self._actions = told, recording, recording.actions
        whole_action, whole_state = (
            Columns.of(source, told.action_column, "action"),
            Columns.of(source, told.state_column, "state"),
        )
        self._whole_action = whole_action
        self._action = action = whole_action.chosen(told.action_dims, "--data.action-dims")
        self._state = state = whole_state.chosen(told.state_dims, "--data.state-dims")
        self._comparison = Comparison(recording.states, recording.actions, action, state)
        by_place = dict(zip(action.dims, recording.actions.T, strict=True))
        self._layout = known_layout(source, len(whole_action.dims), recording.states, by_place, len(whole_state.dims))
        self._file = RobotFile.read(told.file, whole_action, whole_state) if told.file else RobotFile()
        self._labels = _read_labels(action)
        self._found: list[ActionPart] = []
        self.doubts: list[Doubt] = []
        self.space: ActionSpace | None = None
        """Of most of the motion, if that is certain."""
        self._take_parts()
        self.robot = Robot(
            tuple(sorted(self._found, key=lambda part: min(part.columns))),
            tuple(map(self._matching_state, range(len(action.dims)))),
            action.dims,
            state.dims,
            len(whole_state.dims),
            action.names,
            state.names,
            self._file.rate or self._layout.rate or source.fps,
        )

    def comparable_robot(self) -> Robot:
        """The robot to match with another source's. It has no parts if even the kind of its motion is a guess."""
        return self.robot if self.space or not self.doubts else replace(self.robot, parts=())

    def named(self, role: str) -> list[int]:
        return [column for column, (_, own) in enumerate(self._labels) if own == role]

    def _matching_state(self, column: int) -> int:
        [part] = (part for part in self._found if column in part.columns)
        told = self._file.matching_state.get(self._action.dims[column])
        given = self._state.dims.index(told) if told in self._state.dims else self._comparison.named[column]
        if part.kind == "delta" or (
            part.kind == "target" and given != NO_STATE and self._comparison.is_in_other_units(column, given)
        ):
            return NO_STATE
        return self._comparison.follower(column) if given == NO_STATE else given

    def _take_parts(self) -> None:
        told = self._told
        self._take_from_file()
        if told.gripper_columns is not None:
            self._take_grippers(column for column in self._free() if column in told.gripper_columns)
        elif self.named("gripper") or any(part.is_gripper for part in self._found):
            self._take_grippers(self._free("gripper"))
        else:
            self._take_grippers(self._unnamed_at(self._layout.grippers))
        self._take_by_label([*self._free("flag"), *self._unnamed_at(self._layout.flags)], "flag")
        if told.action_space is None:
            self._take_by_label(self._free("delta"), "delta")
        if told.action_space != "delta":
            for part in find_rotations(self._actions, self._free()):
                (name,) = self._by_label(part.columns[:1], "rotation")
                self._add(replace(part, name=name))
        if self._free():
            self._take_motion()

    def _free(self, role: str | None = None) -> list[int]:
        taken = {column for part in self._found for column in part.columns}
        columns = self.named(role) if role else range(len(self._labels))
        return [column for column in columns if column not in taken]

    def _unnamed_at(self, dims: Iterable[int]) -> list[int]:
        """The free columns at these places of the dataset's action, whose own names say nothing of them."""
        names, grouped = self._action.names, {column for group in self._action.groups.values() for column in group}
        columns = [column for column in self._free() if self._action.dims[column] in dims and column not in grouped]
        return [column for column in columns if not (names and is_telling(names[column]))]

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
        what = {"flag": "flags", "delta": "motion", "target": "arm" if len(self._labels) > 3 else "position"}[kind]
        for name, own in self._by_label(columns, what).items():
            names = [self._action.names[column] if self._action.names else name for column in own]
            unit = "per_second" if kind == "delta" and (is_velocity(name) or all(map(is_velocity, names))) else None
            self._add(ActionPart.from_dict({"name": name, "kind": kind, "columns": own, "unit": unit}))

    def _take_grippers(self, columns: Iterable[int]) -> None:
        for name, own in self._by_label(columns, "gripper").items():
            # Columns that no name ties together may be two grippers of two kinds.
            for each in [own] if set(own) <= set(self.named("gripper")) else [(column,) for column in own]:
                opened, closed = self._layout.open_and_closed or (None, None)
                self._add(replace(gripper_part(name, self._actions, each), open=opened, closed=closed))

    def _take_from_file(self) -> None:
        dims = self._action.dims
        for part in self._file.parts:
            columns = tuple(dims.index(dim) for dim in part.columns if dim in dims)
            if part.kind in ROTATION_WIDTHS and 0 < len(columns) < len(part.columns):
                raise SettingsError(f"--data.action-dims splits the rotation {part.name!r}.", "Take all of it or none.")
            if not columns:
                continue
            is_radians = part.unit == "radians" or (part.kind in ("angle", "euler", "axis_angle") and not part.degrees)
            if is_radians and not part.turn and (most := np.abs(self._actions[:, columns]).max()) > _MOST_RADIANS:
                raise SettingsError(
                    f"In {self._told.file}, the part {part.name!r} is in radians, and its numbers reach {most:.4g}.",
                    'Give it unit = "degrees" or, for an angle in some other unit, the `turn` that makes a circle.',
                )
            if part.kind == "delta" and not self._file.matching_state.keys() & part.columns:
                remedy = f"Make it a target in {self._told.file}. If both are velocities, give the part its `state`."
                self._refuse_contradiction(columns, "delta", remedy)
            ends = gripper_part(part.name, self._actions, columns, part.kind) if part.is_gripper else part
            self._add(replace(part, columns=columns, low=ends.low, high=ends.high))

    def _refuse_contradiction(self, columns: Iterable[int], space: ActionSpace, remedy: str) -> None:
        # A base's velocity can be close to a velocity in the state, and is still summed.
        columns = [column for column in columns if column not in self.named("delta")]
        if columns and self._comparison.action_space(columns) not in (None, space):
            looks = "stay close to the state, as targets do" if space == "delta" else "follow the state's change"
            kind = "deltas" if space == "delta" else "targets"
            raise SettingsError(
                f"The actions at {spell_places(columns)} are said to be {kind}, but they {looks}.", remedy
            )

    def _take_motion(self) -> None:
        told, motion = self._told, self._free()
        if told.action_space:
            remedy = "Leave --data.action-space out. If it is right, describe the parts with --data.robot-file."
            self._refuse_contradiction(motion, told.action_space, remedy)
        self.space = told.action_space or self._space_of(motion)
        space = self.space or ("absolute" if self._comparison.tracks_state(motion) else "delta")
        self._take_unnamed_grippers(space)
        self._take_unnamed_switches(space)
        if space == "delta":
            self._doubt_unit_deltas()
            self._take_by_label(self._free(), "delta")
            return
        self._take_named_rotations()
        for part in find_wrapping_angles(self._actions, self._free(), self._recording.followed(1)):
            self._add(replace(part, name=self._action.names[part.columns[0]] if self._action.names else part.name))
        is_by_numbers = told.action_space is None and self._comparison.action_space(motion) is not None
        if is_by_numbers and (odd := [each for each in self._free() if not self._comparison.could_be_target(each)]):
            problem = (
                f"Most are targets, but nothing in the state follows {spell_places(odd)}, which may be velocities."
            )
            self.doubts.append(Doubt(problem, "--data.action-space absolute"))
            self._take_by_label(odd, "delta")
        self._take_by_label(self._free(), "target")

    def _space_of(self, motion: list[int]) -> ActionSpace | None:
        if space := self._comparison.action_space(motion):
            return space
        if any(part.is_rotation for part in self._found):
            return "absolute"  # a position goes with its rotation
        if not np.ptp(self._actions[:, motion], axis=0).any() and self.named("delta"):
            return "delta"
        if self._layout.space == "absolute" or (self._layout.space and not self._comparison.tracks_state(motion)):
            return self._layout.space
        problem = "They could be targets or changes of pose."
        self.doubts.append(Doubt(problem, "--data.action-space absolute or --data.action-space delta"))
        return None

    def _take_unnamed_grippers(self, space: ActionSpace) -> None:
        grippers = [part for part in self._found if part.is_gripper]
        if self._told.gripper_columns is not None or len(self._whole_action.dims) < _NARROWEST_ARM:
            return
        unnamed, last = self._unnamed_at(self._action.dims), len(self._labels) - 1
        likely = [column for column in unnamed if rests_at_its_ends(self._actions[:, column])]
        if space == "delta":
            # A motion that is seldom used rests at zero, and a gripper comes after its hand's six numbers.
            likely = [column for column in likely if (self._action.dims[column] + 1) % _HAND_AND_GRIPPER == 0]
        elif grippers and all(rests_at_its_ends(self._actions[:, part.columns[0]]) for part in grippers):
            likely = likely if self.named("gripper") else []  # the layout is borne out
        values = self._actions[:, last]
        if (
            space == "delta"
            and likely == [last]
            and last + 1 == _HAND_AND_GRIPPER
            and (values.min(), values.max()) == (0, 1)
        ):
            self._take_grippers(likely)  # the layout of Open X-Embodiment
            return
        sides = {label for label, _ in self._labels} & {"left", "right"}
        gripped = {self._labels[column][0] for part in grippers for column in part.columns}
        is_left_out = not grippers and any(role == "gripper" for _, role in _read_labels(self._whole_action))
        if not likely and (is_left_out or (grippers and not (sides & gripped and sides - gripped))):
            return
        likely = likely or [column for column in self._free() if rests_at_its_ends(self._actions[:, column])]
        found = f"The numbers suggest {spell_places(likely)}." if likely else "Nor do the numbers suggest one."
        problem = f"Nothing names {'every' if grippers else 'a'} gripper. {found}"
        self.doubts.append(Doubt(problem, "--data.gripper-columns, with their places or `none`"))
        self._take_grippers(likely)

    def _take_unnamed_switches(self, space: ActionSpace) -> None:
        """A sum or a blend of a switch's two values would be neither."""
        if len(self._labels) <= _HAND_AND_GRIPPER and any(part.is_gripper for part in self._found):
            return  # a hand or an arm needs all the rest
        unnamed = self._unnamed_at(self._action.dims) if len(self._labels) >= _NARROWEST_ARM else []
        if switches := [column for column in unnamed if is_a_switch(self._actions[:, column], space == "delta")]:
            self.doubts.append(Doubt(f"The values at {spell_places(switches)} look like those of a switch."))
            self._take_by_label(switches, "flag")

    def _take_named_rotations(self) -> None:
        for kind in ("euler", "axis_angle"):
            for name, columns in self._by_label(self._free(kind), "rotation").items():
                if len(columns) == ROTATION_WIDTHS[kind]:
                    degrees = bool(np.abs(self._actions[:, columns]).max() > 2.02 * np.pi)
                    self._add(ActionPart(name, kind, self._as_roll_pitch_yaw(columns), degrees))

    def _as_roll_pitch_yaw(self, columns: tuple[int, ...]) -> tuple[int, ...]:
        names = {column: self._action.names[column].lower() if self._action.names else "" for column in columns}
        found = [column for word in ("roll", "pitch", "yaw") for column, name in names.items() if word in name]
        return tuple(found) if sorted(found) == sorted(columns) else columns

    def _doubt_unit_deltas(self) -> None:
        for part in self._found if self._told.file is None else ():
            steps = np.abs(self._actions[:, part.columns])
            if part.kind == "quaternion" and steps[:, (0, -1)].min(axis=0).max() > _NEARLY_NO_TURN:
                problem = (
                    f"{spell_places(part.columns)} seem to be a change of rotation as a quaternion, which cannot be "
                    "added up and must be stored as an axis-angle."
                )
                self.doubts.append(Doubt(problem))


def _read_labels(action: Columns) -> list[tuple[str, str]]:
    """Each column's part, by the dataset's group or by the side in its name, and the role that those give it."""
    labels = [read_name(name) for name in action.names] or [("", "motion")] * len(action.dims)
    for group, columns in action.groups.items():
        for column in columns:
            role = read_name(group)[1]
            labels[column] = (group, labels[column][1] if role == "motion" else role)
    return labels
