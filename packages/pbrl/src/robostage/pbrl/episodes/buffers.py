"""Low-dimensional episodes, read from a dataset or taken from a caller's own buffer."""

import contextlib
import copy
import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core import open_dataset
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.labels.marks import Label
from robostage.core.labels.matching import Labels, read_labels
from robostage.core.labels.selection import select_episodes
from robostage.core.labels.trimming import selected, spans_of
from robostage.core.prefetch import prefetch
from robostage.core.progress import track
from robostage.core.roles import choose_cameras, choose_column, find_column
from robostage.pbrl.settings import camera_names

_KEYS = ("obs", "action", "reward")
_AXIS_ANGLE_ARM = 7  # position, axis-angle and gripper


class ReplayBuffer:
    """Episodes of `obs` (T, D), `action` (T, A) and, where known, `reward` (T,). The arrays are not copied."""

    def __init__(
        self,
        episodes: Iterable[Mapping[str, Any]],
        *,
        tasks: Sequence[str] | None = None,
        source: EpisodeSource | None = None,
        name: str = "the buffer",
        labels: Labels | None = None,
    ) -> None:
        self.name, self.labels = name, labels or Labels()
        self.source = source  # where the frames are, when the buffer was read from a dataset
        self.episodes = [self._tidy(position, episode) for position, episode in enumerate(episodes)]
        self.tasks = [""] * len(self) if tasks is None else list(tasks)
        self.episode_lengths = np.array([len(episode["obs"]) for episode in self.episodes], np.int64)
        self.episode_ends = np.cumsum(self.episode_lengths)
        if len(self.tasks) != len(self):
            raise DatasetError(f"{name} has {len(self)} episodes and {len(self.tasks)} tasks.", "Give one for each.")
        self._require_one_width()

    @classmethod
    def open(
        cls,
        path: str | Path,
        *,
        obs_keys: Sequence[str] | None = None,
        action_key: str | None = None,
        reward_key: str | None = None,
        abs_action: bool = False,
        episodes: Sequence[int] | None = None,
        labels: str | Path | None = None,
        leave_out: Sequence[str] = ("faults",),
        camera: str | None = None,
    ) -> Self:
        """Read any dataset that `robostage info` knows, as its labels and the checks of `camera` leave it.

        With `abs_action`, actions of 7 numbers an arm are taken as absolute poses and given 6-D rotations.
        """
        source, marks = _reviewed(path, episodes, labels, leave_out, camera)
        if not (source.columns or obs_keys or action_key or reward_key):
            return cls._without_columns(source, marks)
        if not obs_keys:
            obs_keys = ["obs" if "obs" in source.columns else choose_column(source, "state", None, "--obs-keys")]
        action = choose_column(source, "action", action_key, "--action-key")
        reward = reward_key or find_column(source, "reward")
        source.require_columns([*obs_keys, reward] if reward else obs_keys)
        source.require_files([])

        def read(episode: Episode) -> tuple[dict[str, np.ndarray], str]:
            arrays = {"obs": _join(episode, obs_keys), "action": _join(episode, [action])}
            if abs_action:
                arrays["action"] = with_6d_rotations(arrays["action"])
            if reward:
                arrays["reward"] = episode.column(reward)
            return arrays, episode.task

        results = prefetch(read, source, workers=2, ahead=4)
        found = list(track(results, f"Reading {source.path}", len(source), "episodes"))
        tasks = [task for _, task in found]
        return cls((arrays for arrays, _ in found), tasks=tasks, source=source, name=str(source.path), labels=marks)

    @classmethod
    def of_videos(
        cls,
        path: str | Path,
        episodes: Sequence[int] | None = None,
        *,
        labels: str | Path | None = None,
        leave_out: Sequence[str] = ("faults",),
        camera: str | None = None,
    ) -> Self:
        """A buffer with no columns, of which only the frames and tasks are ever read."""
        return cls._without_columns(*_reviewed(path, episodes, labels, leave_out, camera))

    @classmethod
    def _without_columns(cls, source: EpisodeSource, labels: Labels) -> Self:
        found = [(np.empty((episode.length, 0)), episode.task) for episode in source]
        empty = ({"obs": steps, "action": steps} for steps, _ in found)
        return cls(empty, tasks=[task for _, task in found], source=source, name=str(source.path), labels=labels)

    @classmethod
    def adopt(cls, buffer: Any, name: str) -> "ReplayBuffer":
        """`buffer` itself if it is ours; else views of the episodes of a Diffusion Policy buffer, or one like it."""
        if isinstance(buffer, ReplayBuffer):
            return buffer
        if not (hasattr(buffer, "episode_ends") and hasattr(buffer, "get_episode")):
            raise DatasetError(
                f"{name} is a {type(buffer).__name__}, which lacks episode_ends or get_episode.",
                "Pass a replay buffer, such as robostage.pbrl.ReplayBuffer.open(path).",
            )
        return cls((_foreign_episode(buffer, index) for index in range(len(buffer.episode_ends))), name=name)

    def __len__(self) -> int:
        return len(self.episodes)

    def get_episode(self, index: int, keys: Iterable[str] | None = None, copy: bool = False) -> dict[str, np.ndarray]:
        episode = self.episodes[index]
        return {key: episode[key].copy() if copy else episode[key] for key in (episode if keys is None else keys)}

    def number(self, position: int) -> int:
        """The dataset's own number for an episode, which is not its position when only some were read."""
        return position if self.source is None else int(self.source.indices[position])

    def label(self, position: int) -> Label:
        return self.labels.of(self.number(position))

    def first_row(self, position: int) -> int:
        """The dataset's row at which an episode starts once it is trimmed."""
        return spans_of(self.source).get(self.number(position), (0, 0))[0]

    @property
    def numbers(self) -> list[int]:
        return [self.number(position) for position in range(len(self))]

    @property
    def has_columns(self) -> bool:
        return any(episode["obs"].size or episode["action"].size for episode in self.episodes)

    @property
    def has_rewards(self) -> bool:
        return all("reward" in episode for episode in self.episodes)

    def require_finite(self, key: str) -> None:
        for position, episode in enumerate(self.episodes):
            finite = np.isfinite(episode[key])
            if not finite.all():
                raise DatasetError(
                    f"{self._where(position)} has NaN or infinity in {key}, at step {np.argwhere(~finite)[0, 0]}.",
                    "Repair that episode, or leave it out.",
                )

    def _where(self, position: int) -> str:
        return f"Episode {self.number(position)} of {self.name}"

    def _tidy(self, position: int, episode: Mapping[str, Any]) -> dict[str, np.ndarray]:
        where = self._where(position)
        arrays = {key: np.atleast_1d(episode[key]) for key in _KEYS if episode.get(key) is not None}
        if "obs" not in arrays or "action" not in arrays:
            raise DatasetError(f"{where} has the keys {sorted(episode)}.", "It needs 'obs' and 'action'.")
        counts = {key: len(array) for key, array in arrays.items()}
        if len(set(counts.values())) > 1 or not counts["obs"]:
            raise DatasetError(f"{where} is empty or uneven; its steps are {counts}.", "Repair it, or leave it out.")
        for key, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise DatasetError(f"{where} has {array.dtype} in {key}.", "Choose a column of numbers.")
            if key != "reward":
                arrays[key] = array[:, None] if array.ndim == 1 else array
            elif array.size == len(array):
                arrays[key] = array.reshape(-1)
            else:
                raise DatasetError(f"{where} has rewards of shape {array.shape}.", "Give one number a step.")
        return arrays

    def _require_one_width(self) -> None:
        for position, episode in enumerate(self.episodes):
            for key in ("obs", "action"):
                shape, first = episode[key].shape[1:], self.episodes[0][key].shape[1:]
                if shape != first:
                    raise DatasetError(
                        f"{self._where(position)} has {key} of shape {shape}, and the first has {first}.",
                        "A pool's episodes must be alike: select those of one kind.",
                    )


def _reviewed(
    path: str | Path,
    episodes: Sequence[int] | None,
    labels: str | Path | None,
    leave_out: Sequence[str],
    camera: str | None,
) -> tuple[EpisodeSource, Labels]:
    source = open_dataset(path, episodes)
    marks = read_labels(source, labels)
    # A policy that trains on the pairs looks through the usual cameras, whichever of them is scored.
    cameras = [name for name in camera_names(camera) if name in source.cameras]
    with contextlib.suppress(DatasetError):
        quiet = copy.copy(source)
        quiet.quiet, quiet.notes = True, {}
        cameras += choose_cameras(quiet, None, "--camera")
    return selected(source, select_episodes(source, marks, leave_out, list(dict.fromkeys(cameras)))), marks


def with_6d_rotations(actions: np.ndarray) -> np.ndarray:
    """Each arm's axis-angle as the first two rows of its rotation matrix. Other widths than 7 and 14 are kept."""
    from scipy.spatial.transform import Rotation

    if actions.shape[1] not in (_AXIS_ANGLE_ARM, 2 * _AXIS_ANGLE_ARM) or not len(actions):
        return actions
    arms = actions.reshape(-1, _AXIS_ANGLE_ARM)
    # SciPy refuses NaN. It is passed through, so that `require_finite` can name its episode and step.
    finite = np.isfinite(arms[:, 3:6]).all(axis=1, keepdims=True)
    matrices = Rotation.from_rotvec(np.where(finite, arms[:, 3:6], 0.0)).as_matrix()
    rows = np.where(finite, matrices[:, :2].reshape(-1, 6), np.nan)
    widened = np.concatenate([arms[:, :3], rows, arms[:, 6:]], axis=1)
    return widened.reshape(len(actions), -1).astype(np.result_type(actions, np.float32))


def _join(episode: Episode, names: Sequence[str]) -> np.ndarray:
    columns = [episode.column(name) for name in names]
    return np.concatenate([column.reshape(len(column), int(np.prod(column.shape[1:]))) for column in columns], axis=1)


def _foreign_episode(buffer: Any, index: int) -> Mapping[str, Any]:
    parameters = inspect.signature(buffer.get_episode).parameters
    options = {"copy": False} if "copy" in parameters else {}
    # Ask for our keys only, with rewards and then without, so that the buffer does not read its images.
    for keys in (_KEYS, _KEYS[:2]) if "keys" in parameters else ():
        try:
            return buffer.get_episode(index, keys=list(keys), **options)
        except KeyError:
            continue
    episode = buffer.get_episode(index, **options)
    return {**episode, "obs": episode["state"]} if "obs" not in episode and "state" in episode else episode
