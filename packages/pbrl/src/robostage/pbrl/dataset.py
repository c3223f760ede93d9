"""Preference pairs as torch datasets. A pair is stored as indices, and its segments are cut when it is read."""

import copy
import math
import warnings
from collections import UserDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch

from robostage.core.errors import SettingsError
from robostage.core.files import atomic_file
from robostage.core.progress import say
from robostage.pbrl.episodes.buffers import ReplayBuffer
from robostage.pbrl.episodes.pools import EpisodePool
from robostage.pbrl.labelling.pairs import PairMaker, Queries
from robostage.pbrl.saving.storage import PairsFolder
from robostage.pbrl.segments.sampling import segments
from robostage.pbrl.settings import PairSettings, VideoSettings

_SUFFIXES = ("", "_2")
_DATA_KEYS = {f"{key}{suffix}": (side, key) for side, suffix in enumerate(_SUFFIXES) for key in ("obs", "action")}
_META_TYPES = {"votes": torch.float32, "length": torch.int64, "beta_priori": torch.float32}


class _Segments(UserDict[str, Any]):
    """`obs`, `action`, `obs_2` and `action_2` as (pairs, L, D).

    An array is None in `data` until it is first read. From then on items come from it, and so show any edits.
    """

    def __init__(self, buffers: Sequence[ReplayBuffer], indices: np.ndarray, length: int) -> None:
        super().__init__(dict.fromkeys(_DATA_KEYS))
        self._buffers, self._indices, self._steps = buffers, indices, np.arange(length)

    def __getitem__(self, name: str) -> np.ndarray:
        self.data[name] = self.whole(name)
        return self.data[name]

    def copy(self) -> Any:
        return dict(self)

    def whole(self, name: str) -> np.ndarray:
        """Every pair's segment, without keeping the result."""
        if (array := self.data[name]) is not None:
            return array
        side, key = _DATA_KEYS[name]
        buffer, (episodes, starts) = self._buffers[side], segments(self._indices, side).T
        lengths = buffer.episode_lengths[episodes, None]
        steps = np.minimum(starts[:, None] + self._steps, lengths - 1) + buffer.episode_ends[episodes, None] - lengths
        return np.concatenate([episode[key] for episode in buffer.episodes])[steps]

    def one(self, name: str, pair: int) -> torch.Tensor:
        if (array := self.data[name]) is not None:
            return _cpu_copy(array[pair])
        side, key = _DATA_KEYS[name]
        episode, start = segments(self._indices, side)[pair]
        return torch.from_numpy(self._buffers[side].episodes[episode][key].take(start + self._steps, 0, mode="clip"))


class PrefReplayBuffer:
    """The kept pairs' arrays: segments in `data`, and the rest in `meta`, which trainers may write."""

    def __init__(self, buffers: Sequence[ReplayBuffer], indices: np.ndarray, votes: np.ndarray, length: int) -> None:
        meta = {}
        for side, suffix in enumerate(_SUFFIXES):
            meta[f"votes{suffix}"] = votes[:, side, None].astype(np.float32)
            meta[f"length{suffix}"] = np.minimum(buffers[side].episode_lengths[indices[:, 2 * side, None]], length)
            meta[f"beta_priori{suffix}"] = np.ones((len(indices), 2), np.float32)
        self.root: dict[str, Any] = {"data": _Segments(buffers, indices, length), "meta": meta}

    @property
    def data(self) -> _Segments:
        return self.root["data"]

    @property
    def meta(self) -> dict[str, Any]:
        return self.root["meta"]


class PreferencePairs(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Labelled pairs of segments. `load_pairs` and `PbrlLowdimDataset` make them."""

    def __init__(
        self, buffers: Sequence[ReplayBuffer], queries: Queries, *, sequence_length: int, pseudo_preference: bool
    ) -> None:
        self._buffers = buffers
        self.sequence_length, self.pseudo_preference = sequence_length, pseudo_preference
        self._validation: Queries | None = None
        self._set_pairs(queries)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        pair, buffer = range(len(self))[index], self.pref_replay_buffer
        item = {name: buffer.data.one(name, pair) for name in _DATA_KEYS}
        for key, dtype in _META_TYPES.items():
            for name in (key + suffix for suffix in _SUFFIXES):
                item[name] = _cpu_copy(buffer.meta[name][pair]).to(dtype).reshape(-1)
        return item

    def construct_pref_data(self) -> dict[str, np.ndarray]:
        """Every item's arrays, with a pair axis first."""
        meta = {
            name: values if isinstance(values, np.ndarray) else _cpu_copy(values).numpy()
            for name, values in self.pref_replay_buffer.meta.items()
        }
        for name in ("votes", "votes_2"):
            meta[name] = meta[name].astype(np.float32, copy=False).reshape(len(self), 1)
        return self.pref_replay_buffer.data.copy() | meta

    def get_all_actions(self) -> torch.Tensor:
        """The first segments' actions, then the second ones', as (2 * pairs, L, D)."""
        return torch.from_numpy(np.concatenate([self.pref_replay_buffer.data.whole(f"action{s}") for s in _SUFFIXES]))

    def get_validation_dataset(self) -> Self:
        """Pairs from the held-out episodes, labelled and kept by the same rule. Empty if none are held out."""
        if self._validation is None:
            self._validation = self._label_validation()
        validation = copy.copy(self)
        validation._set_pairs(self._validation)
        return validation

    def _label_validation(self) -> Queries:
        return Queries(np.empty((0, 4), np.int64), np.empty((0, 2)), np.empty(0, bool))

    def _set_pairs(self, queries: Queries) -> None:
        self.indices = queries.indices[queries.kept]
        votes = queries.scores[queries.kept]
        self.pref_replay_buffer = PrefReplayBuffer(self._buffers, self.indices, votes, self.sequence_length)
        self.train_mask = np.ones(len(self), bool)
        self.retained_pairs = len(self)
        self.retention_rate = 100 * len(self) / max(len(queries.kept), 1)
        self.accuracy, self.gain_accuracy, self.true_ties = 0.0, 0.0, 0
        if self.pseudo_preference:
            with_votes, with_gain = queries.agreement("level"), queries.agreement("gain")
            self.accuracy, self.true_ties = (with_votes.percent, with_votes.ties) if with_votes else (math.nan, 0)
            self.gain_accuracy = with_gain.percent if with_gain else math.nan


class PbrlLowdimDataset(PreferencePairs):
    """Pairs of segments from two replay buffers, with votes from their rewards or from video.

    It replaces the class of PGPG (arXiv 2610.25692): the arguments before `*` are the same, and by default the labels.
    """

    def __init__(
        self,
        replay_buffer_1: Any,
        replay_buffer_2: Any,
        abs_action: bool = True,
        sequence_length: int = 1,
        gamma: float = 0.999,
        num_queries: int = 1,
        seed: int = 42,
        gpu_device: str = "cuda:0",
        dense_reward: bool = False,
        val_ratio_data1: float | None = None,
        val_ratio_data2: float | None = None,
        dataset_1_path: str | Path | None = None,
        dataset_2_path: str | Path | None = None,
        task_name: str = "can_lowdim",
        pseudo_preference: bool = False,
        replay_buffer_expert: Any = None,
        dataset_expert_path: str | Path | None = None,
        feature_extractor: str = "r3m_resnet18",
        context_num: int = 3,
        seg_margin: float = 0.6,
        min_progress: float = 0.0,
        n_demos_for_preference: int = 10,
        *,
        published: bool = True,
        scorer: str = "orca",
        target: Literal["gain", "level"] = "gain",
        keep: float | None = None,
        same_task: bool = False,
        camera: str | None = None,
        encoder_weights: str | Path | None = None,
        cache_dir: str | Path | None = None,
        indices_dir: str | Path | None = None,
    ) -> None:
        if not abs_action:
            raise SettingsError(
                "PbrlLowdimDataset takes only abs_action=True.", "For other actions, use `robostage pbrl build`."
            )
        by_margin = pseudo_preference and keep is None
        settings = PairSettings(
            sequence_length=sequence_length,
            num_queries=num_queries,
            gamma=gamma,
            seed=seed,
            val_ratio_data1=val_ratio_data1 or 0.0,
            val_ratio_data2=val_ratio_data2 or 0.0,
            same_task=same_task,
            keep=keep,
            seg_margin=seg_margin if by_margin else None,
            min_progress=min_progress if by_margin or (pseudo_preference and min_progress) else None,
        )
        self.gpu_device, self.dense_reward, self.task_name = gpu_device, dense_reward, task_name
        first = ReplayBuffer.adopt(replay_buffer_1, "replay_buffer_1")
        second = first if replay_buffer_2 is replay_buffer_1 else ReplayBuffer.adopt(replay_buffer_2, "replay_buffer_2")
        pools = EpisodePool(first, dataset_1_path, camera), EpisodePool(second, dataset_2_path, camera)
        video = expert = None
        if pseudo_preference:
            video = VideoSettings(
                scorer=scorer,
                target=target,
                feature_extractor=feature_extractor,
                encoder_weights=encoder_weights,
                camera=camera,
                context_num=context_num,
                n_demos_for_preference=n_demos_for_preference,
                published=published,
                device=_gpu_or_cpu(gpu_device),
                cache_dir=cache_dir,
            )
            if replay_buffer_expert is not None:
                buffer = ReplayBuffer.adopt(replay_buffer_expert, "replay_buffer_expert")
                expert = EpisodePool(buffer, dataset_expert_path, camera)
        self._maker = PairMaker(pools, settings, video, expert)
        if video is None and self._maker.rewards_are_zero:
            warnings.warn("Every reward is zero, so every pair is a tie. Try pseudo_preference=True.", stacklevel=2)
        drawn = self._maker.draw()
        if indices_dir is not None:
            self._save_indices(Path(indices_dir), drawn)
        queries = self._maker.training_pairs(drawn)
        super().__init__((first, second), queries, sequence_length=sequence_length, pseudo_preference=pseudo_preference)
        if pseudo_preference:
            accuracy = queries.agreement("level") or "unknown (no rewards)"
            say(f"Kept {len(self):,} of {num_queries:,} pairs. Agreement with the true votes: {accuracy}.")

    def _label_validation(self) -> Queries:
        return self._maker.validation_pairs(self._maker.draw(validation=True))

    def _save_indices(self, folder: Path, drawn: np.ndarray) -> None:
        task, (first, second) = self.task_name, self._maker.counts
        name = f"pair_{task}_nQ{len(drawn)}_L{self._maker.settings.sequence_length}_{first}_{second}.npz"
        with atomic_file(folder / task / name) as partial:
            np.savez(partial, indices=drawn)


def load_pairs(folder: str | Path) -> PreferencePairs:
    """The training pairs that `robostage pbrl build` saved. It needs neither the source datasets nor their videos."""
    saved = PairsFolder.open(folder)
    pairs = PreferencePairs(
        saved.buffers(),
        saved.queries(),
        sequence_length=saved.manifest["settings"]["pairs"]["sequence_length"],
        pseudo_preference=saved.manifest["settings"]["video"] is not None,
    )
    pairs._validation = saved.queries(validation=True)
    return pairs


def _cpu_copy(values: Any) -> torch.Tensor:
    """A copy on the CPU, of whatever a trainer put in the buffer."""
    return values.detach().cpu().clone() if torch.is_tensor(values) else torch.from_numpy(np.array(values))


def _gpu_or_cpu(name: str) -> str:
    if str(name).startswith("cuda") and not torch.cuda.is_available():
        return "cpu"
    return str(name)
