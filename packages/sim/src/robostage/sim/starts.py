"""The initial state of an episode, and how to read it from a dataset."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.core.fingerprints import to_jsonable
from robostage.core.outputs import check_version
from robostage.sim.tasks import LIBERO_STEP_CAPS, libero_suite

_VERSION = 1


@dataclass(frozen=True)
class Start:
    """The same start and the same actions give the same episode."""

    state: tuple[float, ...]  # time, qpos and qvel: robosuite's flattened state
    # Bodies without joints are no part of that state. Each has a position and a quaternion, w first.
    fixtures: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    opening: float = 1.0  # the fingers' set point, from -1 (shut) to 1
    settle_steps: int = 0  # steps with no motion and an open gripper, before the episode

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **to_jsonable(self)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        try:
            check_version("A starting state", value["version"], _VERSION)
            fixtures = {name: tuple(map(float, pose)) for name, pose in value["fixtures"].items()}
            return cls(tuple(map(float, value["state"])), fixtures, float(value["opening"]), int(value["settle_steps"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DatasetError(f"A starting state is damaged ({error!r}).", "Record the episode again.") from error


def recorded_start(episode: Episode) -> tuple[str, Start]:
    """The task's name and the start of an episode from `robostage sim record` or from LIBERO's HDF5 files."""
    metadata = episode.metadata
    if "task_name" in metadata and "start" in metadata:
        start = metadata["start"]
        return str(metadata["task_name"]), Start.from_json(json.loads(start) if isinstance(start, str) else start)
    if episode.source.format == "hdf5" and "states" in episode.source.columns:
        return _libero_task(episode), _libero_start(episode)
    raise DatasetError(
        f"There is no simulator state in {episode}, so it cannot be replayed.",
        "Use a dataset from `robostage sim record` or LIBERO's own HDF5 files; its LeRobot and RLDS copies lack it.",
    )


def _libero_task(episode: Episode) -> str:
    named = Path(str(episode.metadata.get("bddl_file_name", "")))
    stems = (named.stem, episode.source.path.stem.removesuffix("_demo"))
    tasks = [task for suite in LIBERO_STEP_CAPS for task in libero_suite(suite)]
    # Two of LIBERO's suites have a task of the same file name, so try the suite in the episode's path first.
    tasks.sort(key=lambda task: task.suite != named.parent.name)
    for stem in stems:
        for task in tasks:
            if task.file_stem == stem:
                return task.name
    raise DatasetError(
        f"Neither the bddl_file_name nor the file name of {episode} is that of a LIBERO task.",
        "Only LIBERO's tasks and robostage's own can be replayed. Keep LIBERO's file names.",
    )


def _libero_start(episode: Episode) -> Start:
    state = tuple(episode.column("states")[0].astype(float).tolist())
    if "model_file" not in episode.metadata:
        return Start(state)
    try:
        bodies = ElementTree.fromstring(episode.metadata["model_file"]).findall("worldbody/body")
    except ElementTree.ParseError as error:
        raise DatasetError(f"The model_file of {episode} is not XML: {error}.", "Download it again.") from error
    poses = {body.get("name", ""): f"{body.get('pos', '0 0 0')} {body.get('quat', '1 0 0 0')}" for body in bodies}
    return Start(state, {name: tuple(map(float, pose.split())) for name, pose in poses.items()})
