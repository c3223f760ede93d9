"""A dataset as training sees it: checked, with its states and actions in memory and its pixels left on disk."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core import open_dataset
from robostage.core.devices import usable_cores
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import SettingsError, name_episodes
from robostage.core.fingerprints import fingerprint, stream_fingerprint
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress, say
from robostage.core.readers.rlds import RldsSource
from robostage.core.robot.columns import spell_places
from robostage.core.roles import choose_cameras, choose_column
from robostage.core.sample import is_sample, sample_path
from robostage.train.data import mixture, points
from robostage.train.data.config import DATASET_STRIDE, DataConfig
from robostage.train.data.conventions import settle_conventions
from robostage.train.data.reading import Demonstration, note_own_splits, read_episodes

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
)
_MOST_READERS = 8
_QUIET_EPISODES = 200
_EVIDENCE_FRAMES = 300_000  # all of LIBERO


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """The episodes that a `DataConfig` selects. `config` has the columns, cameras and conventions filled in."""

    config: DataConfig
    source: EpisodeSource
    episodes: tuple[Demonstration, ...]
    _robot_states: np.ndarray = field(repr=False)
    # Results that other configs of the same episodes can reuse, by the fingerprint of what they depend on.
    memo: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def open(cls, config: DataConfig, project_root: Path | None = None) -> Self:
        """Read and check every state and action, and every video's header. Decodes no video.

        RLDS is read through a copy, which is made once under `project_root`, or else in the user's cache.
        """
        read: list[Self] = []
        for own in mixture.each_dataset(config):
            read.append(cls._read(own, read[0].config if read else None, project_root)._with_dims())
        demos = cls._joined(config, read) if config.extra_repo_ids else read[0]
        mixture.require_tasks(config.tasks, (episode.prompt for episode in demos.episodes))
        return demos.with_config(demos.config)

    @classmethod
    def from_episodes(cls, config: DataConfig, source: EpisodeSource, episodes: Sequence[Demonstration]) -> Self:
        return cls(config, source, tuple(episodes), np.concatenate([episode.states for episode in episodes]))

    @classmethod
    def _read(cls, config: DataConfig, first: DataConfig | None, project_root: Path | None) -> Self:
        source = open_dataset(_dataset_path(config.repo_id), episodes=config.episodes)
        if config.exclude_episodes:
            if unknown := sorted(set(config.exclude_episodes).difference(config.episodes or source.indices)):
                say(f"Warning: --data.exclude-episodes names {unknown[0]}, which is not among those in use.")
            excluded = set(config.exclude_episodes)
            source.indices = [number for number in source.indices if number not in excluded]
        if config.tasks is not None:
            source.indices = mixture.episodes_of_tasks(source, config.tasks)
        config = mixture.named_like(config, first, source)
        if not len(source):
            raise SettingsError(f"No episode of {source.path} is left to train on.", "Exclude fewer.")
        note_own_splits(source)
        if isinstance(source, RldsSource):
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
        episodes, robot_states = _read_episodes(source, config)
        return cls(config, source, episodes, robot_states)

    def _with_dims(self) -> Self:
        if self.config.state_dims is None and self.config.action_dims is None:
            return self
        state, action = mixture.chosen_places(self.config, self.source)
        chosen = [
            dataclasses.replace(e, states=e.states[:, state], actions=e.actions[:, action]) for e in self.episodes
        ]
        return self.from_episodes(self.config, self.source, chosen)

    @classmethod
    def _joined(cls, config: DataConfig, read: Sequence[Self]) -> Self:
        mixture.require_alike([(each.config, each.source, *each.evidence()) for each in read])
        source = mixture.JoinedSource([each.source for each in read], [each.config.cameras or () for each in read])
        episodes = [
            dataclasses.replace(episode, number=place * DATASET_STRIDE + episode.number)
            for place, each in enumerate(read)
            for episode in each.episodes
        ]
        names = {
            name: getattr(read[0].config, name) for name in ("repo_id", "state_column", "action_column", "cameras")
        }
        paths = tuple(str(each.config.repo_id) for each in read[1:])
        return cls.from_episodes(dataclasses.replace(config, extra_repo_ids=paths, **names), source, episodes)

    def with_config(self, config: DataConfig) -> Self:
        """The same episodes under other speeds, retiming or statistics settings, with nothing read again."""
        if changed := [name for name in READ_WITH if getattr(config, name) != getattr(self.config, name)]:
            raise SettingsError(f"{', '.join(changed)} cannot change without a new read.", "Use Demonstrations.open.")
        return dataclasses.replace(self, config=settle_conventions(config, *self.evidence(), self.source))

    def evidence(self) -> tuple[np.ndarray, np.ndarray]:
        """The robot's states and the actions of whole episodes, evenly spread over a large dataset."""
        if "evidence" not in self.memo:
            self.memo["evidence"] = self._spread()
        return self.memo["evidence"]

    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        stride = -(-len(self._robot_states) // _EVIDENCE_FRAMES)
        starts = itertools.accumulate((len(episode.actions) for episode in self.episodes), initial=0)
        chosen = list(itertools.islice(zip(starts, self.episodes, strict=False), 0, None, stride))
        states = [self._robot_states[start : start + len(episode.actions)] for start, episode in chosen]
        return np.concatenate(states), np.concatenate([episode.actions for _, episode in chosen])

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
            shapes = np.array([(*episode.states.shape, *episode.actions.shape) for episode in self.episodes])
            arrays = (array for episode in self.episodes for array in (episode.states, episode.actions))
            self.memo["columns"] = stream_fingerprint(map(np.ascontiguousarray, itertools.chain([shapes], arrays)))
        return self.memo["columns"]

    def fingerprint(self) -> dict[str, Any]:
        """What a resumed run must find unchanged. It holds no path, so the dataset may move."""
        return {
            "episodes": len(self.episodes),
            "frames": self.frame_count,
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
    path = Path(repo_id).expanduser()
    hub_home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface")
    downloaded = Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser() / path
    # A Hub id such as physical-intelligence/libero means the copy that lerobot downloaded.
    return downloaded if not os.path.exists(path) and os.path.isdir(downloaded) else path


def _read_episodes(source: EpisodeSource, config: DataConfig) -> tuple[tuple[Demonstration, ...], np.ndarray]:
    episodes, robot_states = read_episodes(source, config)
    if config.query_points:
        handles = dict(zip(source.indices, range(len(source)), strict=True))
        queries = read_each("Reading points", lambda one: points.read_queries(source[handles[one.number]]), episodes)
        episodes = [dataclasses.replace(one, states=states) for one, states in zip(episodes, queries, strict=True)]
    return tuple(episodes), robot_states
