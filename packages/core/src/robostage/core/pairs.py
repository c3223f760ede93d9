"""Reading saved preference pairs, which one stage writes and another trains on.

A pair names two segments by episode and start. The frames stay in the datasets that it was drawn from.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import read_json
from robostage.core.fingerprints import bytes_fingerprint, file_fingerprint
from robostage.core.labels.trimming import TrimmedEpisode, trimmed
from robostage.core.outputs import check_version
from robostage.core.roles import find_column

FORMAT, VERSION = "robostage-pbrl", 2  # version 1 is still written where no episode is trimmed
MANIFEST = "manifest.json"
PROGRESS_FILES = ("progress_1.parquet", "progress_2.parquet")
FILES = ("pairs.npz", "val_pairs.npz", "queries.npz", "val_queries.npz", "episodes.npz", "previews.npz")
TIE = -1
_SECTIONS = {"task_name", "settings", "inputs", "pools", "references", "training", "validation", "files"}
_REBUILD = "Run `robostage pbrl build` again, or restore the folder from a copy."
_ARM, _ARM_WITH_6D_ROTATION = 7, 10

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Segments:
    """One segment of each of N pairs. Every array is (N,)."""

    pools: np.ndarray  # 0 or 1
    episodes: np.ndarray  # the datasets' own numbers
    starts: np.ndarray  # the datasets' own rows, whatever was trimmed
    lengths: np.ndarray  # real steps, which are fewer than the sequence length in a short episode

    def __len__(self) -> int:
        return len(self.pools)


@dataclass(frozen=True)
class SavedPairs:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        folder = Path(folder).expanduser()
        folder = folder.parent if folder.name in (MANIFEST, *FILES) else folder
        if not (folder / MANIFEST).is_file():
            raise DatasetError(
                f"{folder} holds no finished preference dataset: {MANIFEST} is missing.",
                "Give the --output-dir of a finished `robostage pbrl build`.",
            )
        manifest = read_json(folder / MANIFEST)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise DatasetError(f"{folder / MANIFEST} is not that of a preference dataset.", "Choose another folder.")
        check_version(folder / MANIFEST, manifest.get("version"), VERSION)
        if missing := _SECTIONS - manifest.keys():
            raise DatasetError(f"{folder / MANIFEST} lacks {', '.join(sorted(missing))}.", _REBUILD)
        return cls(folder, manifest)

    def is_intact(self, file: str) -> bool:
        path = self.folder / file
        return path.is_file() and file_fingerprint(path) == self.manifest["files"].get(file)

    def arrays(self, file: str) -> Arrays:
        if not self.is_intact(file):
            raise DatasetError(f"{self.folder / file} is missing, damaged or from another build.", _REBUILD)
        with np.load(self.folder / file, allow_pickle=False) as archive:
            return dict(archive)

    def winners_and_losers(self, validation: bool = False) -> tuple[Segments, Segments]:
        """The preferred segment of each kept pair, and the other. Ties state no preference, and are left out."""
        pairs = self.arrays("val_pairs.npz" if validation else "pairs.npz")
        rows = np.flatnonzero(pairs["label"] != TIE)
        starts = pairs["indices"][:, 1::2] + self.first_rows(pairs["source_episodes"])
        lengths = np.concatenate([pairs["length"], pairs["length_2"]], axis=1)
        preferred = pairs["label"][rows].astype(np.int64)
        winners, losers = (
            Segments(side, pairs["source_episodes"][rows, side], starts[rows, side], lengths[rows, side])
            for side in (preferred, 1 - preferred)
        )
        return winners, losers

    def trims(self, pool: int) -> dict[int, tuple[int, int]]:
        return {number: (start, end) for number, start, end in self.manifest["pools"][pool].get("trims", ())}

    def first_rows(self, episodes: np.ndarray) -> np.ndarray:
        """For (pairs, 2) numbers of episodes, the rows at which those start in their pools."""
        firsts = np.zeros_like(episodes)
        for pool in (0, 1):
            for number, (start, _) in self.trims(pool).items():
                firsts[episodes[:, pool] == number, pool] = start
        return firsts

    def require_unchanged(self, pool: int, source: EpisodeSource, action_column: str) -> None:
        """Refuse `source` unless it still holds the episodes of pool 0 or 1. It may have moved, or gained episodes."""
        if change := self._change(pool, trimmed(source, self.trims(pool)), action_column):
            raise DatasetError(
                f"{source.path} is not as it was when the pairs in {self.folder} were labelled: {change}.",
                "Restore the dataset, or label it again with `robostage pbrl build --overwrite`.",
            )

    def _change(self, pool: int, source: EpisodeSource, action_column: str) -> str | None:
        described, arrays = self.manifest["pools"][pool], self.arrays("episodes.npz")
        suffix = "_2" if pool and "episode_ends_2" in arrays else ""
        actions = np.split(arrays[f"action{suffix}"], arrays[f"episode_ends{suffix}"][:-1])
        positions = {number: position for position, number in enumerate(source.indices)}
        digests = described.get("digests", {})  # the first release recorded none
        for number, labelled in zip(described["episodes"], actions, strict=True):
            if number not in positions:
                return f"episode {number} is gone"
            episode = source[positions[number]]
            if isinstance(episode, TrimmedEpisode) and episode.whole.length < episode.rows.stop:
                return f"episode {number} has become shorter"
            if episode.length != len(labelled):
                return f"episode {number} has {episode.length} steps, and had {len(labelled)}"
            if not _same_actions(episode.column(action_column).reshape(len(labelled), -1), labelled):
                return f"episode {number} has other actions in {action_column!r}"
            for name, digest in digests.get(str(number), {}).items():
                if name in source.cameras and episode.camera_fingerprint(name) != digest:
                    return f"episode {number} has other frames in {name!r}"
                if name in source.columns and _column_digest(episode.column(name)) != digest:
                    return f"episode {number} has other values in {name!r}"
        return None


def state_digests(source: EpisodeSource, position: int) -> dict[str, str]:
    """The digest of an episode's state, for a manifest. RLDS gets none, since its frames would be read again too."""
    name = find_column(source, "state") if source.random_access else None
    return {name: _column_digest(source[position].column(name))} if name else {}


def _column_digest(values: np.ndarray) -> str:
    return bytes_fingerprint(values.tobytes())


def _same_actions(now: np.ndarray, labelled: np.ndarray) -> bool:
    if labelled.size * _ARM == now.size * _ARM_WITH_6D_ROTATION:  # built with --abs-action, which rewrites rotations
        kept = [0, 1, 2, -1]
        now, labelled = now.reshape(-1, _ARM)[:, kept], labelled.reshape(-1, _ARM_WITH_6D_ROTATION)[:, kept]
    return np.array_equal(now.astype(np.float32), labelled.astype(np.float32))
