"""A dataset as training sees it: checked, with its states and actions in memory and its pixels left on disk."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core import open_dataset
from robostage.core.devices import usable_cores
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, abridge
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress, say
from robostage.core.roles import choose_cameras, choose_column
from robostage.core.sample import is_sample, sample_path
from robostage.train.data import mixture, points
from robostage.train.data.config import DATASET_STRIDE, DataConfig
from robostage.train.data.conventions import settle_conventions
from robostage.train.data.dims import spell_places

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


@dataclass(frozen=True)
class Demonstration:
    """One episode without its pixels. With `query_points`, its states are those points."""

    number: int  # the dataset's own
    prompt: str
    states: np.ndarray  # (T, state_dim) float32
    actions: np.ndarray  # (T, action_dim) float32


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
    def open(cls, config: DataConfig) -> Self:
        """Read and check every state and action. Decodes no image."""
        read: list[Self] = []
        for own in mixture.each_dataset(config):
            read.append(cls._read(own, read[0].config if read else None)._with_dims())
        demos = cls._joined(config, read) if config.extra_repo_ids else read[0]
        mixture.require_tasks(config.tasks, (episode.prompt for episode in demos.episodes))
        return demos.with_config(demos.config)

    @classmethod
    def from_episodes(cls, config: DataConfig, source: EpisodeSource, episodes: Sequence[Demonstration]) -> Self:
        return cls(config, source, tuple(episodes), np.concatenate([episode.states for episode in episodes]))

    @classmethod
    def _read(cls, config: DataConfig, first: DataConfig | None) -> Self:
        source = open_dataset(_dataset_path(config.repo_id), episodes=config.episodes)
        if config.exclude_episodes:
            if unknown := sorted(set(config.exclude_episodes).difference(config.episodes or source.indices)):
                say(f"Warning: --data.exclude-episodes names {unknown[0]}, which is not among those in use.")
            excluded = set(config.exclude_episodes)
            source.indices = [number for number in source.indices if number not in excluded]
        if config.tasks is not None:
            source.indices = mixture.episodes_of_tasks(source, config.tasks)
        config = mixture.named_like(config, first, source)
        if not source.random_access:
            raise DatasetError(
                f"{source.path} is {source.format}, which cannot give one frame without reading its whole episode.",
                "Train on a LeRobot, HDF5 or zarr copy of it.",
            )
        config = dataclasses.replace(
            config,
            repo_id=str(Path(source.path).absolute()),
            action_column=choose_column(source, "action", config.action_column, "--data.action-column"),
            state_column=choose_column(source, "state", config.state_column, "--data.state-column"),
            cameras=choose_cameras(source, config.cameras, "--data.cameras"),
        )
        if config.query_points:
            points.require_columns(source, config)
        source.require_files(config.cameras)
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

    def evidence(self) -> tuple[np.ndarray, np.ndarray]:
        """The robot's states and the actions of whole episodes, for working out what they mean."""
        return self._robot_states, np.concatenate([episode.actions for episode in self.episodes])

    def with_config(self, config: DataConfig) -> Self:
        """The same episodes under other speeds, retiming or statistics settings, with nothing read again."""
        if changed := [name for name in READ_WITH if getattr(config, name) != getattr(self.config, name)]:
            raise SettingsError(f"{', '.join(changed)} cannot change without a new read.", "Use Demonstrations.open.")
        return dataclasses.replace(self, config=settle_conventions(config, *self.evidence(), self.source))

    @property
    def action_dim(self) -> int:
        return self.episodes[0].actions.shape[1]

    @property
    def state_dim(self) -> int:
        return self.episodes[0].states.shape[1]

    @property
    def frame_count(self) -> int:
        return sum(len(episode.actions) for episode in self.episodes)

    def handle(self, number: int) -> Episode:
        """A fresh handle on an episode, by the dataset's own number."""
        return self.source[self._positions[number]]

    def columns_fingerprint(self) -> str:
        """A digest of every state and action, and of where the episodes end."""
        if "columns" not in self.memo:
            shapes = np.array([(*episode.states.shape, *episode.actions.shape) for episode in self.episodes])
            arrays = [array for episode in self.episodes for array in (episode.states, episode.actions)]
            self.memo["columns"] = bytes_fingerprint(*(array.tobytes() for array in (shapes, *arrays)))
        return self.memo["columns"]

    def fingerprint(self) -> dict[str, Any]:
        """What a resumed run must find unchanged. It holds no path, so the dataset may move."""
        return {
            "episodes": len(self.episodes),
            "frames": self.frame_count,
            "states_and_actions": self.columns_fingerprint(),
            "prompts": fingerprint([episode.prompt for episode in self.episodes]),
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
            parts.append(f"parts {config.robot.describe()}" + ", relative to the state" * config.relative_actions)
        if config.retimes:
            parts.append(f"speeds {config.describe_speeds()}, {config.retime_settings().describe()}")
        else:
            parts.append("not retimed")
        if unnamed := sum(not episode.prompt for episode in self.episodes):
            parts.append(f"{unnamed} episodes have an empty prompt (--data.default-prompt gives them one)")
        return "; ".join(parts)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {number: position for position, number in enumerate(self.source.indices)}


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
    def read(position: int) -> tuple[Demonstration, np.ndarray] | None:
        episode = source[position]
        if not episode.length:
            return None
        robot_states = _numbers(episode, config.state_column, "--data.state-column")
        states = points.read_queries(episode) if config.query_points else robot_states
        prompt = episode.task if episode.task.strip() else config.default_prompt or ""
        actions = _numbers(episode, config.action_column, "--data.action-column")
        return Demonstration(episode.index, prompt, states, actions), robot_states

    found = [result for result in read_each("Reading actions", read, range(len(source))) if result is not None]
    if not found:
        raise DatasetError(f"{source.path} has no frames to train on.", "Choose a dataset with recorded episodes.")

    faults = [
        f"episode {episode.number}, step {np.argmin(finite)}, column {name!r}"
        for episode, robot_states in found
        for name, values in ((config.action_column, episode.actions), (config.state_column, robot_states))
        if not (finite := np.isfinite(values).all(axis=1)).all()
    ]
    if faults:
        raise DatasetError(
            f"{source.path} has NaN or infinite values, which would ruin the loss. They start at:{abridge(faults)}",
            "Repair those episodes, or choose the others with --data.episodes.",
        )
    return tuple(episode for episode, _ in found), np.concatenate([states for _, states in found])


def _numbers(episode: Episode, name: str | None, flag: str) -> np.ndarray:
    assert name is not None
    values = episode.column(name)
    if values.dtype.kind not in "fiub" or not values.size:
        raise DatasetError(f"In {episode}, column {name!r} holds no numbers.", f"Name another with {flag}.")
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values.reshape(len(values), -1), dtype=np.float32)
