"""Several datasets of one robot as one source, under the names that a conversion gives them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.conversion.plan import Plan
from robostage.core.episodes import ColumnSpec, Episode, EpisodeSource, evenly_spread
from robostage.core.errors import SettingsError
from robostage.core.joining import DATASET_STRIDE, JoinedEpisode, Members
from robostage.core.progress import say
from robostage.core.robot.description import Robot
from robostage.core.robot.file import usual_robot_file
from robostage.core.robot.matching import Conversion, match_robots
from robostage.core.robot.measuring import measured
from robostage.core.robot.reading import Reading, Told
from robostage.core.robot.recording import Recording, time_columns

_STATE, _ACTION = "observation.state", "action"
_EPISODES_TO_COMPARE = 100


class MergedSource(EpisodeSource):
    """The first dataset decides the order of the joints and their units."""

    format = "merged"

    def __init__(self, sources: Sequence[EpisodeSource], plans: Sequence[Plan]) -> None:
        first, plan = sources[0], plans[0]
        _require_alike(sources, plans)
        every = dict.fromkeys(name for each in plans for name in each.columns)
        shared = [name for name in every if all(name in each.columns for each in plans)]
        if lost := [name for name in every if name not in shared]:
            say(f"Warning: these columns are not in every dataset, and are left out: {', '.join(lost)}.")
        self.path, self.fps, self.info = first.path, plan.fps, getattr(first, "info", {})
        self.random_access = all(source.random_access for source in sources)
        self.cameras = {name: first.cameras[camera] for name, camera in plan.cameras.items()}
        self.names = {name: first.names[plan.columns[name]] for name in shared if plan.columns[name] in first.names}
        self.columns = {name: _widest(name, sources, plans) for name in shared}
        if any(map(time_columns, sources)):
            self.columns = {**self.columns, "timestamp": ColumnSpec((), "float64")}
        self._members = Members(sources)
        self.indices = self._members.indices
        self._own_names = [
            own.columns | own.cameras | dict(zip(["timestamp"], time_columns(source), strict=False))
            for source, own in zip(sources, plans, strict=True)
        ]
        robot = _robot(first, plan) if _STATE in shared and _ACTION in shared else None
        later = zip(sources[1:], plans[1:], strict=True)
        self._conversions = [{}, *(_conversions(first, plan, robot, source, own, shared) for source, own in later)]

    def _episode(self, index: int) -> Episode:
        place, own = self._members.find(index)
        return _MergedEpisode(self, index, own, self._own_names[place], self._conversions[place])


def _require_alike(sources: Sequence[EpisodeSource], plans: Sequence[Plan]) -> None:
    def cameras(source: EpisodeSource, plan: Plan) -> str:
        sizes = ((name, *source.cameras[camera]) for name, camera in sorted(plan.cameras.items()))
        return ", ".join(f"{name} at {width}x{height}" for name, height, width in sizes) or "none"

    first, seen = sources[0], set[Path]()
    for source, plan in zip(sources, plans, strict=True):
        if source.path.resolve() in seen:
            raise SettingsError(f"{source.path} is given twice.", "Name it once.")
        seen.add(source.path.resolve())
        if max(source.indices) >= DATASET_STRIDE:
            raise SettingsError(
                f"{source.path} numbers its episodes past {DATASET_STRIDE:,}.", "Convert it alone first."
            )
        if plan.fps != plans[0].fps:
            raise SettingsError(
                f"{source.path} has {plan.fps:g} steps a second, and {first.path} has {plans[0].fps:g}.",
                "Keep them apart. Training resamples a mixture, which --data.extra-repo-ids gives.",
            )
        if (own := cameras(source, plan)) != (wanted := cameras(first, plans[0])):
            raise SettingsError(
                f"The cameras of {source.path} are {own}, and those of {first.path} are {wanted}.",
                "Choose those that both have with --cameras, or keep the datasets apart.",
            )
        for role in (name for name in (_STATE, _ACTION) if (name in plan.columns) != (name in plans[0].columns)):
            raise SettingsError(f"Only one of {source.path} and {first.path} has {role!r}.", "Keep them apart.")


def _widest(name: str, sources: Sequence[EpisodeSource], plans: Sequence[Plan]) -> ColumnSpec:
    specs = [source.columns[plan.columns[name]] for source, plan in zip(sources, plans, strict=True)]
    for source, spec in zip(sources, specs, strict=True):
        if (spec.shape or (1,)) != (specs[0].shape or (1,)):
            raise SettingsError(
                f"{name!r} has the shape {spec.shape} in {source.path}, and {specs[0].shape} in {sources[0].path}.",
                "Merge only datasets of one robot.",
            )
    return ColumnSpec(specs[0].shape, np.result_type(*(spec.dtype for spec in specs)).name)


def _conversions(
    first: EpisodeSource, plan: Plan, robot: Robot | None, source: EpisodeSource, own: Plan, shared: Sequence[str]
) -> dict[str, Conversion]:
    """`robot` is that of `first`, if the datasets have states and actions."""
    found = {}
    for name in shared:
        wanted, offered = first.names.get(plan.columns[name]), source.names.get(own.columns[name])
        if wanted and offered and wanted != offered:
            found[name] = Conversion.by_name(wanted, offered, (len(wanted), len(offered)), f"{name} of {source.path}")
    if robot is not None:
        match = match_robots(robot, _robot(source, own), first.path, source.path)
        if changes := match.describe():
            say(f"{source.path}: {changes}.")
        found |= {_STATE: match.state, _ACTION: match.action}
    return {name: each for name, each in found.items() if each.reorders or each.rescales}


def _robot(source: EpisodeSource, plan: Plan) -> Robot:
    state, action, file = plan.columns[_STATE], plan.columns[_ACTION], usual_robot_file(source.path)
    episodes = map(source.__getitem__, evenly_spread(len(source), _EPISODES_TO_COMPARE))
    recording = Recording.of((_rows(episode, state), _rows(episode, action)) for episode in episodes if episode.length)
    reading = Reading(source, Told(state, action, file=file if file.is_file() else None), recording)
    return replace(measured(reading.comparable_robot(), recording), fps=plan.fps)


def _rows(episode: Episode, column: str) -> np.ndarray:
    # The writer refuses what is not finite, and names the step.
    return np.nan_to_num(episode.column(column).reshape(episode.length, -1).astype(np.float32), posinf=0, neginf=0)


class _MergedEpisode(JoinedEpisode):
    """`names` go from the output's to the dataset's own, and `conversions` make a column like the first dataset's."""

    def __init__(
        self,
        source: MergedSource,
        index: int,
        own: Episode,
        names: Mapping[str, str],
        conversions: Mapping[str, Conversion],
    ) -> None:
        super().__init__(source, index, own, names)
        self._names, self._conversions = names, conversions

    def __str__(self) -> str:
        return f"{self._own} ({self.index} for --episodes)"

    def step_tasks(self, column: str = "task_index") -> list[str] | None:
        return self._own.step_tasks(self._names.get(column, column))

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._own.metadata

    def probe_camera(self, camera: str) -> int:
        return self._own.probe_camera(self._names[camera])

    def encoded_frames(self, camera: str) -> Iterator[bytes | memoryview] | None:
        return self._own.encoded_frames(self._names[camera])

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return self._own.missing_files([self._names[camera] for camera in cameras])

    def _column(self, name: str) -> np.ndarray:
        spec = self.source.columns[name]
        if name not in self._names:  # the timestamps, which only other datasets have
            return np.arange(self.length) / (self.source.fps or 1)
        values = self._own.column(self._names[name]).astype(spec.dtype)
        if conversion := self._conversions.get(name):
            rows = values.reshape(self.length, -1)
            values = conversion(rows) if conversion.rescales else rows[:, conversion.places]
        return values.reshape(self.length, *spec.shape)
