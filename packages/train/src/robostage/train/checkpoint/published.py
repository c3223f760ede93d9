"""What the importers share: a published folder as an ordinary config, and the questions that its files leave open.

`robostage.json` in the folder answers those. Its `model` and `data` are changes to the config, and exports write them.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from robostage.core.files import read_json
from robostage.core.outputs import check_version
from robostage.core.retime.settings import STOCK_ACTION_LIMIT
from robostage.core.robot.description import NO_STATE, Robot
from robostage.core.robot.parts import ActionPart
from robostage.core.toml_files import errors_in
from robostage.train.checkpoint import migrations
from robostage.train.checkpoint.files import NOTES_FILE, TOKENIZER_FOLDER, CheckpointError
from robostage.train.checkpoint.sizes import model_sizes
from robostage.train.configs import TrainConfig, get_config
from robostage.train.data.statistics import Statistics
from robostage.train.model.config import WEIGHTS_FILE
from robostage.train.tokenizer import TOKENIZER_FILE

type Changes = dict[str, Any]

NOTES_VERSION = 1
ONLY_WEIGHTS = f"To fine-tune from the weights alone, give the path of its {WEIGHTS_FILE}."
_LIBERO_WIDTHS = (8, 7)


@dataclass(frozen=True)
class Published:
    """A policy that another library wrote. The config is named after that library."""

    config: TrainConfig
    statistics: Statistics
    camera_sizes: Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Notes:
    """The contents of a folder's `robostage.json`, which may be absent."""

    path: Path
    model: Changes = field(default_factory=dict)
    data: Changes = field(default_factory=dict)
    relative_columns: Sequence[int] | None = None
    is_export: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Notes":
        path = folder / NOTES_FILE
        with understood(path):
            stored = read_json(path) if path.exists() else {}
            check_version(path, stored.get("format_version", NOTES_VERSION), NOTES_VERSION, CheckpointError)
            if "speed_integration" in stored:
                stored = migrations.export_notes(stored)
                return cls(path, stored["model"], stored["data"], (), is_export=True)
            return cls(
                path, dict(stored.get("model", {})), dict(stored.get("data", {})), stored.get("relative_columns")
            )

    def question(self, problem: str, *answers: tuple[Changes, str]) -> CheckpointError:
        """An error that offers each of `answers`, a JSON object with the case in which it is right."""
        offered = "; or ".join(f"{json.dumps(answer)} {case}" for answer, case in answers)
        how = "Keep what it holds, and add this to" if self.path.exists() else "Write this in"
        return CheckpointError(problem, f"{how} {self.path}: {offered}. {ONLY_WEIGHTS}")


@contextmanager
def understood(path: Path) -> Iterator[None]:
    """Within the block, JSON of an unexpected shape is an error that names `path`."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        problem = f"{path} is damaged, or not in the expected layout: {error!r}."
        raise CheckpointError(problem, f"Correct it, or download it again. {ONLY_WEIGHTS}") from error


def tokenizer_beside(folder: Path) -> Path | None:
    return next((each for each in (folder / TOKENIZER_FOLDER, folder) if (each / TOKENIZER_FILE).is_file()), None)


def published_config(library: str, notes: Notes, model: Changes, data: Changes) -> TrainConfig:
    """The config for what an importer found. The notes have the last word."""
    folder = notes.path.parent
    found = {
        "model": model_sizes(folder / WEIGHTS_FILE) | {"speed_integration": "none"} | model,
        "data": {"relative_actions": False} | data,
    }
    with errors_in(folder):
        config = replace(get_config("pi05"), name=library, extends="pi05").updated(found)
    with errors_in(notes.path):
        return config.updated({"model": notes.model, "data": notes.data})


def action_settings(statistics: Statistics, relative: Sequence[int] = (), names: Sequence[str] = ()) -> Changes:
    """What a folder shows of the meaning of its actions. Where it shows nothing, they are left undescribed."""
    actions = statistics.actions
    if relative:
        rest = [column for column in range(actions.width) if column not in relative]
        parts = [ActionPart("arm", "target", tuple(relative))]
        for column in rest:
            name = names[column] if names else f"column_{column}"
            parts.append(ActionPart(name, "gripper" if "gripper" in name.lower() else "target", (column,)))
        return robot_settings(statistics, parts, names, relative) | {"relative_actions": True}
    # A gripper command that is always -1 or 1 has a mean square of 1.
    has_libero_gripper = abs(actions.mean[-1] ** 2 + actions.std[-1] ** 2 - 1) < 0.02
    if (statistics.state.width, actions.width) == _LIBERO_WIDTHS and has_libero_gripper:
        parts = [ActionPart("motion", "delta", tuple(range(6))), ActionPart("gripper", "binary_gripper", (6,))]
        return robot_settings(statistics, parts, names) | {"action_limit": STOCK_ACTION_LIMIT}
    return robot_settings(statistics, [], names)


def robot_settings(
    statistics: Statistics, parts: Sequence[ActionPart], names: Sequence[str] = (), relative: Sequence[int] = ()
) -> Changes:
    """The settings for an action of `parts`. Each of the `relative` columns counts from the state's at its place."""
    actions, state = tuple(range(statistics.actions.width)), tuple(range(statistics.state.width))
    if not set(relative) <= set(actions) & set(state):
        raise ValueError(f"the relative columns {list(relative)} are not all in both the action and the state")
    matching_state = tuple(column if column in relative else NO_STATE for column in actions)
    robot = Robot(tuple(parts), matching_state, actions, state, len(state), tuple(names))
    grippers = robot.gripper_columns if parts else None
    return {"robot": robot, "action_space": robot.action_space, "gripper_columns": grippers}
