"""The saved dataset: plain arrays, and a manifest that is written last and holds their digests."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file, read_json, write_json
from robostage.core.fingerprints import file_fingerprint
from robostage.core.outputs import check_version
from robostage.pbrl import selection
from robostage.pbrl.buffers import ReplayBuffer
from robostage.pbrl.pairs import Queries

FORMAT, VERSION = "robostage-pbrl", 1
MANIFEST, REPORT = "manifest.json", "report.html"
FILES = ("pairs.npz", "val_pairs.npz", "queries.npz", "val_queries.npz", "episodes.npz", "previews.npz")
_SECTIONS = {"task_name", "settings", "inputs", "pools", "references", "training", "validation", "files"}
_REBUILD = "Run `robostage pbrl build` again, or restore the folder from a copy."

type Arrays = dict[str, np.ndarray]


def kept_arrays(queries: Queries, buffers: Sequence[ReplayBuffer], length: int) -> Arrays:
    indices, scores = queries.indices[queries.kept], queries.scores[queries.kept]
    numbers = [np.array([buffer.number(place) for place in range(len(buffer))]) for buffer in buffers]
    return {
        "indices": indices,
        "votes": scores[:, :1].astype(np.float32),
        "votes_2": scores[:, 1:].astype(np.float32),
        "label": selection.labels(scores),
        "length": np.minimum(buffers[0].episode_lengths[indices[:, :1]], length),
        "length_2": np.minimum(buffers[1].episode_lengths[indices[:, 2:3]], length),
        "source_episodes": np.stack([numbers[0][indices[:, 0]], numbers[1][indices[:, 2]]], axis=1),
    }


def query_arrays(queries: Queries) -> Arrays:
    names = ("indices", "scores", "kept", "true_votes", "reward_gained")
    return {name: getattr(queries, name) for name in names if getattr(queries, name) is not None}


def episode_arrays(buffers: Sequence[ReplayBuffer]) -> Arrays:
    """Each pool's episodes joined along time. The second pool is left out when it is the first."""
    arrays = {}
    for buffer, suffix in zip(buffers[: 1 if buffers[0] is buffers[1] else 2], ("", "_2"), strict=False):
        arrays[f"episode_ends{suffix}"] = buffer.episode_ends
        for key in ("obs", "action", "reward") if buffer.has_rewards else ("obs", "action"):
            arrays[key + suffix] = np.concatenate([episode[key] for episode in buffer.episodes])
    return arrays


def save(folder: Path, manifest: Mapping[str, Any], files: Mapping[str, Mapping[str, Any]]) -> None:
    """Replace what `folder` holds. Until every new file is on the disk, an earlier dataset there stays whole."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        staging = Path(name)
        for file in FILES:
            with atomic_file(staging / file) as partial:
                np.savez(partial, **files[file])
        digests = {file: file_fingerprint(staging / file) for file in FILES}
        write_json(staging / MANIFEST, {"format": FORMAT, "version": VERSION, **manifest, "files": digests})
        (folder / REPORT).unlink(missing_ok=True)
        for file in (*FILES, MANIFEST):
            (staging / file).replace(folder / file)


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

    def queries(self, validation: bool = False) -> Queries:
        prefix = "val_" if validation else ""
        self.arrays(f"{prefix}pairs.npz")  # checks its digest: pairs come from the queries, so an edit would be lost
        return Queries(**self.arrays(f"{prefix}queries.npz"), curves={})

    def buffers(self) -> tuple[ReplayBuffer, ReplayBuffer]:
        arrays = self.arrays("episodes.npz")

        def pool(suffix: str) -> ReplayBuffer:
            ends = arrays[f"episode_ends{suffix}"]
            keys = [key for key in ("obs", "action", "reward") if key + suffix in arrays]
            spans = zip([0, *ends[:-1]], ends, strict=True)
            return ReplayBuffer({key: arrays[key + suffix][start:end] for key in keys} for start, end in spans)

        first = pool("")
        return first, pool("_2") if "episode_ends_2" in arrays else first
