"""Choosing tasks and dimensions, and joining several datasets into one."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, abridge
from robostage.core.fingerprints import fingerprint
from robostage.core.joining import DATASET_STRIDE, JoinedEpisode, Members
from robostage.core.labels.file import NO_LABELS
from robostage.core.labels.settings import Selection
from robostage.core.robot.columns import Columns
from robostage.train.data.config import DataConfig

_EPISODE_LISTS = ("episodes", "exclude_episodes")


def each_dataset(config: DataConfig) -> Iterator[DataConfig]:
    """A config for reading each dataset alone, with its own episode numbers."""
    for name in _EPISODE_LISTS if config.extra_repo_ids else ():
        if (last := max(getattr(config, name) or [0])) // DATASET_STRIDE > len(config.extra_repo_ids):
            raise SettingsError(
                f"--data.{name.replace('_', '-')} has {last}, and none of the datasets has that episode.",
                f"Episode n of the k-th extra dataset has the number k * {DATASET_STRIDE} + n.",
            )
    for place, repo_id in enumerate((config.repo_id, *config.extra_repo_ids)):
        own = replace(
            config, repo_id=repo_id, extra_repo_ids=(), weights=(), robot_file=None if place else config.robot_file
        )
        for name in _EPISODE_LISTS if config.extra_repo_ids else ():
            if listed := getattr(config, name):
                numbers = tuple(number % DATASET_STRIDE for number in listed if number // DATASET_STRIDE == place)
                own = own.updated({name: numbers or (None if name == "episodes" else ())})
        if config.extra_repo_ids:
            labels = config.labels if not place or config.labels == NO_LABELS else None
            own = replace(own, labels=labels, selection=config.selection and _own_selection(config.selection, place))
        yield own


def _own_selection(joined: Selection, place: int) -> Selection:
    def own(entries: Iterable[tuple[int, ...]]) -> tuple[tuple[int, ...], ...]:
        return tuple((number % DATASET_STRIDE, *rest) for number, *rest in entries if number // DATASET_STRIDE == place)

    left_out = tuple(number for (number,) in own((number,) for number in joined.left_out))
    return Selection(left_out, own(joined.trims), own(joined.precise), joined.is_checked)


def joined_selection(selections: Sequence[Selection | None]) -> Selection:
    each = [(place * DATASET_STRIDE, one or Selection()) for place, one in enumerate(selections)]
    return Selection(
        tuple(first + number for first, one in each for number in one.left_out),
        tuple((first + number, *span) for first, one in each for number, *span in one.trims),
        tuple((first + number, *span) for first, one in each for number, *span in one.precise),
        all(one.is_checked for _, one in each),
    )


def episodes_of_tasks(source: EpisodeSource, patterns: Sequence[str]) -> list[int]:
    """The episodes whose task has one of `patterns` in it, or fits it as a wildcard pattern. Case plays no part."""
    tasks = {episode.index: episode.task for episode in source}
    matching = {task for task in set(tasks.values()) if any(_matches(task, pattern) for pattern in patterns)}
    if not matching:
        raise SettingsError(
            f"--data.tasks matches no episode of {source.path}.",
            f"Its tasks are:{abridge(sorted(set(tasks.values())))}",
        )
    return [number for number, task in tasks.items() if task in matching]


def require_tasks(patterns: Sequence[str] | None, prompts: Iterable[str]) -> None:
    """Refuse a pattern that chose nothing, since it is probably mistyped."""
    tasks = sorted(set(prompts)) if patterns else []
    for pattern in patterns or ():
        if not any(_matches(task, pattern) for task in tasks):
            raise SettingsError(
                f"--data.tasks has {pattern!r}, which is in no task.", f"The others chose:{abridge(tasks)}"
            )


def _matches(task: str, pattern: str) -> bool:
    task, pattern = task.casefold(), pattern.casefold()
    return pattern in task or fnmatch.fnmatchcase(task, pattern)


def chosen_places(config: DataConfig, source: EpisodeSource) -> tuple[list[int], list[int]]:
    """The places of the state and of the action that `config` keeps."""
    state = Columns.of(source, config.state_column, "state").chosen(config.state_dims, "--data.state-dims")
    action = Columns.of(source, config.action_column, "action").chosen(config.action_dims, "--data.action-dims")
    return list(state.dims), list(action.dims)


class JoinedSource(EpisodeSource):
    """Several datasets as one, under the first one's camera names. Episode n of extra one k is k million + n."""

    def __init__(self, sources: Sequence[EpisodeSource], cameras: Sequence[Sequence[str]]) -> None:
        first = sources[0]
        for source in (source for source in sources if max(source.indices) >= DATASET_STRIDE):
            raise DatasetError(f"{source.path} numbers its episodes past {DATASET_STRIDE:,}.", "Train on it alone.")
        self.format, self.path, self.columns, self.fps = first.format, first.path, first.columns, first.fps
        self.names, self.info = first.names, getattr(first, "info", {})
        self.cameras = {name: first.cameras[name] for name in cameras[0]}
        self._members = Members(sources)
        self.indices = self._members.indices
        self._cameras = [dict(zip(cameras[0], own, strict=True)) for own in cameras]

    def fingerprint(self) -> str:
        return fingerprint([source.fingerprint() for source in self._members.sources])

    def _episode(self, index: int) -> Episode:
        place, own = self._members.find(index)
        return JoinedEpisode(self, index, own, self._cameras[place])
