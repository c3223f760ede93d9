"""A dataset as training sees it: checked, with its states and actions in memory and its pixels left on disk."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core import open_dataset
from robostage.core.devices import usable_cores
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import SettingsError, name_episodes
from robostage.core.fingerprints import fingerprint, stream_fingerprint
from robostage.core.joining import DATASET_STRIDE
from robostage.core.labels.matching import Labels, read_labels
from robostage.core.labels.selection import select_by_checks, select_by_labels
from robostage.core.labels.trimming import selected
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress, say
from robostage.core.readers.rlds import RldsSource
from robostage.core.retime.demonstration import Demonstration
from robostage.core.robot.columns import spell_places
from robostage.core.robot.names import short_name
from robostage.core.robot.recording import Recording
from robostage.core.roles import choose_cameras, choose_column, unused_commands
from robostage.core.sample import is_sample, sample_path
from robostage.train.data import mixture, points
from robostage.train.data.config import DataConfig
from robostage.train.data.conforming import conformed, match_dataset, named_like
from robostage.train.data.conventions import robot_file_of, settle_conventions
from robostage.train.data.reading import motion_digest, note_own_splits, read_episodes

# Changing any of these changes what has to be read.
READ_WITH = (
    "repo_id",
    "episodes",
    "exclude_episodes",
    "state_column",
    "action_column",
    "cameras",
    "default_prompt",
    "query_points",
    "include_track_targets",
    "state_dims",
    "action_dims",
    "tasks",
    "extra_repo_ids",
    "labels",
    "leave_out",
    "selection",
)
type Renaming = Callable[[DataConfig, EpisodeSource], DataConfig]

_MOST_READERS = 8
_QUIET_EPISODES = 200
_MEASURED_FRAMES = 300_000  # all of LIBERO


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """The episodes that a `DataConfig` selects. `config` has the columns, cameras and conventions filled in."""

    config: DataConfig
    source: EpisodeSource
    episodes: tuple[Demonstration, ...]
    _robot_states: np.ndarray = field(repr=False)
    # Results that other configs of the same episodes can reuse, by the fingerprint of what they depend on.
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    project_root: Path | None = None
    conversions: tuple[str, ...] = ()
    """What was done to make a second dataset like the first."""
    _as_stored: tuple[Demonstration, ...] | None = field(default=None, repr=False)

    @classmethod
    def open(cls, config: DataConfig, project_root: Path | None = None) -> Self:
        """Read and check every state and action, and every video's header. Decodes no video.

        RLDS is read through a copy, which is made once under `project_root`, or else in the user's cache.
        """
        first, *others = mixture.each_dataset(config)
        demos = cls._read(first, project_root)
        demos = demos.with_config(demos.config)
        if others:
            demos = demos._joined(
                config, [cls.open_like(demos.config, demos.source.path, own, project_root) for own in others]
            )
        mixture.require_tasks(config.tasks, (episode.prompt for episode in demos.episodes))
        return demos

    @classmethod
    def open_like(
        cls, first: DataConfig, first_name: object, config: DataConfig, project_root: Path | None = None
    ) -> Self:
        """A second dataset, in the order of joints, the units and the rate of the robot of `first`, or an error."""
        assert first.robot is not None
        demos = cls._read(config, project_root, lambda own, source: named_like(own, first, first_name, source))
        match = match_dataset(first, first_name, demos.config, demos.recording(), demos.source)
        cameras = zip(demos.config.cameras or (), first.cameras or (), strict=False)
        changes = [
            match.describe(),
            *(f"{own} taken for {name}" for own, name in cameras if short_name(own) != short_name(name)),
        ]
        if any(changes):
            say(f"{demos.source.path}: {', '.join(filter(None, changes))}.")
        settled = ("robot", "action_space", "gripper_columns", "relative_actions", "tracking_lag", "action_limit")
        config = demos.config.updated({name: getattr(first, name) for name in settled})
        made = cls.from_episodes(config, demos.source, [conformed(one, match, first.robot) for one in demos.episodes])
        return dataclasses.replace(
            made, conversions=(match.describe(),) * bool(match.describe()), _as_stored=demos.episodes
        )

    @classmethod
    def from_episodes(cls, config: DataConfig, source: EpisodeSource, episodes: Sequence[Demonstration]) -> Self:
        return cls(config, source, tuple(episodes), np.concatenate([episode.states for episode in episodes]))

    @classmethod
    def _read(cls, config: DataConfig, project_root: Path | None, rename: Renaming | None = None) -> Self:
        source = open_dataset(_dataset_path(config.repo_id), episodes=config.episodes)
        if config.exclude_episodes:
            if unknown := sorted(set(config.exclude_episodes).difference(config.episodes or source.indices)):
                say(f"Warning: --data.exclude-episodes names {unknown[0]}, which is not among those in use.")
            excluded = set(config.exclude_episodes)
            source.indices = [number for number in source.indices if number not in excluded]
        if config.tasks is not None:
            source.indices = mixture.episodes_of_tasks(source, config.tasks)
        config = rename(dataclasses.replace(config, repo_id=str(source.path)), source) if rename else config
        if not len(source):
            raise SettingsError(f"No episode of {source.path} is left to train on.", "Exclude fewer.")
        note_own_splits(source)
        labels = Labels() if config.selection else read_labels(source, config.labels)
        selection = config.selection or select_by_labels(source, labels, config.leave_out)
        if isinstance(source, RldsSource):
            own_file = robot_file_of(dataclasses.replace(config, repo_id=config.repo_id or str(source.path)))
            config = config.updated({"robot_file": own_file})  # the copy has none
            from robostage.train.data.converted import random_access_copy  # which loads pyarrow and OpenCV

            choose_column(source, "action", config.action_column, "--data.action-column")
            choose_column(source, "state", config.state_column, "--data.state-column")
            config = dataclasses.replace(config, cameras=choose_cameras(source, config.cameras, "--data.cameras"))
            source = random_access_copy(source, config.cameras or (), project_root)
        config = dataclasses.replace(
            config,
            repo_id=str(Path(source.path).absolute()),
            action_column=choose_column(source, "action", config.action_column, "--data.action-column"),
            state_column=choose_column(source, "state", config.state_column, "--data.state-column"),
            cameras=choose_cameras(source, config.cameras, "--data.cameras"),
        )
        if config.query_points:
            points.require_columns(source, config)
        view = selected(source, selection)
        episodes, robot_states = _read_episodes(view, config)
        if config.selection is None:
            # Only now, since a damaged file should be refused before any time goes on decoding.
            columns, flag = (config.state_column, config.action_column), "--data.leave-out"
            selection = select_by_checks(source, selection, labels, config.leave_out, config.cameras, columns, flag)
            config, left_out = dataclasses.replace(config, selection=selection), set(selection.left_out)
            if not all(kept := [episode.number not in left_out for episode in episodes]):
                robot_states = robot_states[np.repeat(kept, [len(episode.actions) for episode in episodes])]
                view, episodes = selected(source, selection), tuple(itertools.compress(episodes, kept))
        return cls(config, view, episodes, robot_states, project_root=project_root)._with_dims()

    def _with_dims(self) -> Self:
        if self.config.state_dims is None and self.config.action_dims is None:
            return self
        state, action = mixture.chosen_places(self.config, self.source)
        chosen = [
            dataclasses.replace(e, states=e.states[:, state], actions=e.actions[:, action]) for e in self.episodes
        ]
        return dataclasses.replace(self.from_episodes(self.config, self.source, chosen), project_root=self.project_root)

    def _joined(self, config: DataConfig, others: Sequence[Self]) -> Self:
        read = [self, *others]

        def numbered(each: Iterable[Sequence[Demonstration]]) -> tuple[Demonstration, ...]:
            return tuple(
                dataclasses.replace(episode, number=place * DATASET_STRIDE + episode.number)
                for place, episodes in enumerate(each)
                for episode in episodes
            )

        source = mixture.JoinedSource([each.source for each in read], [each.config.cameras or () for each in read])
        names = {
            name: getattr(self.config, name)
            for name in ("repo_id", "state_column", "action_column", "cameras", "robot_file")
        }
        names["selection"] = mixture.joined_selection([each.config.selection for each in read])
        config = dataclasses.replace(config, extra_repo_ids=tuple(str(each.config.repo_id) for each in others), **names)
        joined = dataclasses.replace(
            self.from_episodes(config, source, numbered(each.episodes for each in read)),
            project_root=self.project_root,
            conversions=tuple(line for each in others for line in each.conversions),
            _as_stored=numbered(each._as_stored or each.episodes for each in read),
        )
        return joined.with_config(config)

    def with_config(self, config: DataConfig) -> Self:
        """The same episodes under other speeds, retiming or statistics settings, with nothing read again."""
        if changed := [name for name in READ_WITH if getattr(config, name) != getattr(self.config, name)]:
            raise SettingsError(f"{', '.join(changed)} cannot change without a new read.", "Use Demonstrations.open.")
        settled = settle_conventions(config, self.recording(), self.source, self.project_root, len(self.episodes))
        return dataclasses.replace(self, config=settled)

    def recording(self) -> Recording:
        """The robot's states and the actions of whole episodes, evenly spread over a large dataset."""
        if "recording" not in self.memo:
            stride = -(-len(self._robot_states) // _MEASURED_FRAMES)
            starts = itertools.accumulate((len(episode.actions) for episode in self.episodes), initial=0)
            self.memo["recording"] = Recording.of(
                (self._robot_states[start + first : start + end], episode.actions[first:end])
                for start, episode in itertools.islice(zip(starts, self.episodes, strict=False), 0, None, stride)
                for first, end in episode.stretches()
            )
        return self.memo["recording"]

    @property
    def stored_episodes(self) -> tuple[Demonstration, ...]:
        """The episodes before any conversion. Digests are of these, so that they tell only of the files."""
        return self._as_stored or self.episodes

    @property
    def action_dim(self) -> int:
        return self.episodes[0].actions.shape[1]

    @property
    def state_dim(self) -> int:
        return self.episodes[0].states.shape[1]

    @property
    def frame_count(self) -> int:
        return len(self._robot_states)

    def handle(self, number: int) -> Episode:
        """A fresh handle on an episode, by the dataset's own number."""
        return self.source[self._positions[number]]

    def columns_fingerprint(self) -> str:
        """A digest of every state and action, and of where the episodes end."""
        if "columns" not in self.memo:
            shapes = np.array([(*episode.states.shape, *episode.actions.shape) for episode in self.stored_episodes])
            arrays = (array for episode in self.stored_episodes for array in (episode.states, episode.actions))
            self.memo["columns"] = stream_fingerprint(map(np.ascontiguousarray, itertools.chain([shapes], arrays)))
        return self.memo["columns"]

    def motions(self) -> dict[int, str]:
        """Each episode's `motion_digest`, by its number. Episodes with the same one are twins."""
        if "motions" not in self.memo:
            self.memo["motions"] = {episode.number: motion_digest(episode) for episode in self.stored_episodes}
        return self.memo["motions"]

    def fingerprint(self) -> dict[str, Any]:
        """What a resumed run must find unchanged. It holds no path, so the dataset may move."""
        return {
            "episodes": len(self.episodes),
            "frames": sum(len(episode.actions) for episode in self.stored_episodes),
            "states_and_actions": self.columns_fingerprint(),
            "prompts": fingerprint([episode.prompt for episode in self.episodes]),
            "pictures": fingerprint([episode.pictures for episode in self.episodes]),
            "files": self.source.fingerprint(),
        }

    def describe(self) -> str:
        """One line that says what is read and what it is taken to mean."""
        config = self.config
        name = "the bundled sample" if is_sample(self.source.path) else str(self.source.path)
        parts = [
            f"{' + '.join([name, *config.extra_repo_ids])}: {len(self.episodes)} episodes, {self.frame_count} frames",
            f"cameras {', '.join(config.cameras or ())}",
            f"state {'the query points' if config.query_points else config.state_column} ({self.state_dim})",
            f"actions {config.action_column} ({self.action_dim})",
        ]
        if config.action_space is not None and config.gripper_columns is not None:
            grippers = spell_places(config.gripper_columns)
            parts[-1] += f", {config.action_space}, " + (f"gripper at {grippers}" if grippers else "no gripper")
        if config.robot is not None and config.robot.parts:
            relative = ", relative to the state" if config.relative_actions else ""
            parts.append(f"parts {config.robot.describe()}{relative}")
        elif config.action_space != "delta" or config.gripper_columns is None:
            parts.append("parts unknown, so the actions are copied as they are (--data.robot-file describes them)")
        if config.robot is not None and config.robot.fps:
            parts.append(f"{config.robot.fps:g} steps a second")
        if config.tracking_lag == 0:
            parts.append("each action repeats the state of its own row, so the actions are shifted by one step")
        if left_out := unused_commands(self.source, config.action_column or ""):
            parts.append(
                f"left out: {', '.join(left_out)} (--data.action-column {config.action_column}+{left_out[0]} adds one)"
            )
        if config.retimes:
            parts.append(f"speeds {config.describe_speeds()}, {config.retime_settings().describe()}")
        else:
            parts.append("not retimed")
        if unnamed := [episode.number for episode in self.episodes if not episode.prompt]:
            parts.append(f"an empty prompt in {name_episodes(unnamed)} (--data.default-prompt gives one)")
        return "; ".join(parts)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {number: position for position, number in enumerate(self.source.indices)}


class DatasetCache:
    """Opens `Demonstrations`, and reads the same episodes only once for all the configs that share them."""

    def __init__(self) -> None:
        self._opened: dict[tuple[Any, ...], Demonstrations] = {}

    def open(self, config: DataConfig, project_root: Path | None) -> Demonstrations:
        key = tuple(getattr(config, name) for name in READ_WITH)
        if (known := self._opened.get(key)) is None:
            return self._opened.setdefault(key, Demonstrations.open(config, project_root))
        filled_in = {name: getattr(known.config, name) for name in READ_WITH}
        return known.with_config(dataclasses.replace(config, **filled_in))


def read_each[Item, Result](label: str, read: Callable[[Item], Result], episodes: Sequence[Item]) -> list[Result]:
    """`read` of each episode, on a few threads, with progress where there are many."""
    results, workers = [], min(usable_cores(), _MOST_READERS)
    with Progress(label, len(episodes), "episodes", enabled=len(episodes) > _QUIET_EPISODES) as progress:
        for result in prefetch(read, episodes, workers=workers, ahead=4 * workers):
            results.append(result)
            progress.advance()
    return results


def _dataset_path(repo_id: str | None) -> Path:
    if repo_id is None:
        return sample_path("demos")
    if not repo_id.strip():
        raise SettingsError("The dataset's path is empty.", "Give a path, or leave the flag out to use the sample.")
    return Path(repo_id)


def _read_episodes(source: EpisodeSource, config: DataConfig) -> tuple[tuple[Demonstration, ...], np.ndarray]:
    episodes, robot_states = read_episodes(source, config)
    if config.query_points:
        handles = dict(zip(source.indices, range(len(source)), strict=True))
        queries = read_each("Reading points", lambda one: points.read_queries(source[handles[one.number]]), episodes)
        episodes = [dataclasses.replace(one, states=states) for one, states in zip(episodes, queries, strict=True)]
    return tuple(episodes), robot_states
