"""The shapes that a config's batches must have."""

from collections.abc import Mapping
from types import EllipsisType

from torch import Tensor

from robostage.core.errors import RobostageError, abridge
from robostage.train.configs import TrainConfig
from robostage.train.model.inputs import Observation, Targets

type TargetArrays = Tensor | Mapping[str, Tensor]
type _Pattern = tuple[int | EllipsisType, ...]


class SchemaError(RobostageError):
    """A batch is not what its config promises."""


def target_arrays(targets: Targets) -> TargetArrays:
    """The targets as openpi's loader gives them: the actions alone, or a dict once there are tracks."""
    return targets.actions if targets.tracks is None else {"actions": targets.actions, "track_targets": targets.tracks}


def validate_schema(config: TrainConfig, observation: Observation, targets: TargetArrays) -> None:
    """Raise `SchemaError` with the expected and the actual value of everything that is wrong."""
    speeds = (len(config.data.speeds),) if config.data.shared_prefix else ()
    chunk = (config.batch_size, *speeds, config.model.action_horizon)
    faults = [] if observation.images else ["observation.image: expected at least 1 image, actual 0"]
    faults += _shape_fault("observation.state", (config.batch_size, ...), observation.state)
    if not config.data.include_track_targets:
        faults += _shape_fault("targets", (*chunk, ...), targets)
    elif isinstance(targets, Mapping):
        faults += _shape_fault("targets[actions]", (*chunk, ...), targets.get("actions"))
        tracks = (*chunk, config.model.track_head_dim)
        faults += _shape_fault("targets[track_targets]", tracks, targets.get("track_targets"))
    else:
        faults.append(
            f"targets: expected a dict with actions of shape {_spelled((*chunk, ...))} and track_targets of shape "
            f"{(*chunk, config.model.track_head_dim)}, actual one array of shape {tuple(targets.shape)}"
        )
    if faults:
        raise SchemaError(
            f"The batch does not have the schema of {config.name}:{abridge(faults)}", "Do not train on it."
        )


def _shape_fault(name: str, pattern: _Pattern, found: TargetArrays | None) -> list[str]:
    """Nothing, or one line. An ellipsis at the end of `pattern` stands for one axis or more."""
    if isinstance(found, Tensor):
        shape = tuple(found.shape)
        fixed = len(pattern) - 1
        if shape == pattern or (pattern[-1] is ... and len(shape) > fixed and shape[:fixed] == pattern[:fixed]):
            return []
        actual = str(shape)
    elif found is None:
        actual = "missing"
    else:
        actual = f"a dict of { {key: tuple(value.shape) for key, value in found.items()} }"
    return [f"{name}: expected shape {_spelled(pattern)}, actual {actual}"]


def _spelled(pattern: _Pattern) -> str:
    return str(pattern).replace("Ellipsis", "...")
