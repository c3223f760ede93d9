"""The saved dataset: plain arrays, and a manifest that is written last and holds their digests."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core import pairs
from robostage.core.files import atomic_file, write_json
from robostage.core.fingerprints import file_fingerprint
from robostage.core.pairs import FORMAT, MANIFEST, PROGRESS_FILES, VERSION, Arrays
from robostage.pbrl.episodes.buffers import ReplayBuffer
from robostage.pbrl.episodes.pools import EpisodePool, distinct
from robostage.pbrl.episodes.videos import DatasetVideo
from robostage.pbrl.labelling.pairs import Queries
from robostage.pbrl.saving.migration import migrated
from robostage.pbrl.segments import selection
from robostage.pbrl.segments.sampling import segments

REPORT = "report.html"


def kept_arrays(queries: Queries, buffers: Sequence[ReplayBuffer], length: int) -> Arrays:
    indices, scores = queries.indices[queries.kept], queries.scores[queries.kept]
    numbers = [np.array(buffer.numbers) for buffer in buffers]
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
    for buffer, suffix in zip(distinct(buffers), ("", "_2"), strict=False):
        arrays[f"episode_ends{suffix}"] = buffer.episode_ends
        for key in ("obs", "action", "reward") if buffer.has_rewards else ("obs", "action"):
            arrays[key + suffix] = np.concatenate([episode[key] for episode in buffer.episodes])
    return arrays


def episode_digests(pool: EpisodePool, side: int, kept: np.ndarray, *, from_video: bool) -> dict[str, dict[str, str]]:
    """Digests of the state and the scored cameras of each episode in `kept`. A trainer checks its data by them."""
    source, digests = pool.buffer.source, {}
    for position in np.unique(segments(kept, side)[:, 0]).tolist():
        found = {} if source is None else pairs.state_digests(source, position)
        for video in pool.videos(position) if from_video else ():
            if isinstance(video, DatasetVideo):
                video.check()
                found[video.camera] = video.content
        digests[str(pool.buffer.number(position))] = found
    return digests


def save(folder: Path, manifest: Mapping[str, Any], files: Mapping[str, Mapping[str, Any] | bytes]) -> None:
    """Replace what `folder` holds. Until every new file is on the disk, an earlier dataset there stays whole."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        staging = Path(name)
        for file, content in files.items():
            with atomic_file(staging / file) as partial:
                if isinstance(content, bytes):
                    partial.write_bytes(content)
                else:
                    np.savez(partial, **content)
        digests = {file: file_fingerprint(staging / file) for file in files}
        version = VERSION if any("trims" in pool for pool in manifest["pools"]) else 1
        write_json(staging / MANIFEST, {"format": FORMAT, "version": version, **manifest, "files": digests})
        for outdated in {REPORT, *PROGRESS_FILES} - files.keys():
            (folder / outdated).unlink(missing_ok=True)
        for file in (*files, MANIFEST):
            (staging / file).replace(folder / file)


def recorded_video(folder: Path) -> dict[str, Any]:
    """The video settings of the finished build in `folder`. Empty if there is none, or if it used rewards."""
    return (PairsFolder.open(folder).manifest["settings"]["video"] or {}) if (folder / MANIFEST).is_file() else {}


class PairsFolder(pairs.SavedPairs):
    """Core's reader, which here also migrates an old manifest and gives the arrays as this stage's classes."""

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        saved = super().open(folder)
        return cls(saved.folder, migrated(saved.manifest))

    def queries(self, validation: bool = False) -> Queries:
        prefix = "val_" if validation else ""
        self.arrays(f"{prefix}pairs.npz")  # refuses an edited file, whose edits would otherwise be ignored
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
