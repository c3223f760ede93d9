"""The sample lists and statistics that Ctrl-World's loader starts from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file, write_json
from robostage.preprocess.layout import SOURCE_KEY, SPLITS, VIEWS, Entry, annotated_entries, sample_count

STATISTICS = "stat.json"


@dataclass
class Listing:
    """For each split, the number of samples of each listed episode; and the ids of unfinished episodes."""

    samples: dict[str, dict[str, int]] = field(default_factory=lambda: {split: {} for split in SPLITS})
    left_out: list[str] = field(default_factory=list)


def meta_folder(root: Path, meta_dir: str | None) -> Path:
    return Path(meta_dir or root / "meta_info") / root.name


def sample_list_path(folder: Path, split: str) -> Path:
    return folder / f"{split}_sample.json"


def state_percentiles(states: np.ndarray) -> np.ndarray:
    """The 1st and the 99th percentile of each column, as two rows."""
    return np.percentile(states, [1, 99], axis=0)


def write_meta(root: Path, folder: Path, seed: int, damaged: set[str]) -> Listing:
    """List every finished episode of `root`, from this run or an earlier one, but for the ids in `damaged`."""
    listing, training = Listing(), []
    for entry in annotated_entries(root):
        states = None if entry.id in damaged else _finished_states(entry)
        if states is None:
            listing.left_out.append(entry.id)
            continue
        listing.samples[entry.split][entry.id] = count = sample_count(len(states))
        if entry.split == "train":
            training.append(states[:count])
    if training:
        low, high = state_percentiles(np.concatenate(training))
        write_json(folder / STATISTICS, {"state_01": low.tolist(), "state_99": high.tolist()})
    else:
        (folder / STATISTICS).unlink(missing_ok=True)
    for split, counts in listing.samples.items():
        _write_samples(sample_list_path(folder, split), list(counts), list(counts.values()), seed)
    return listing


def _finished_states(entry: Entry) -> np.ndarray | None:
    try:
        annotation = entry.read_annotation()
    except DatasetError:
        return None
    whole = SOURCE_KEY in annotation and all(entry.latent_path(view).is_file() for view in VIEWS)
    return np.array(annotation["states"]) if whole and "states" in annotation else None


def _write_samples(path: Path, ids: Sequence[str], counts: Sequence[int], seed: int) -> None:
    # From arrays, a line at a time: as dictionaries, a large dataset's samples would take gigabytes.
    episodes = np.repeat(np.arange(len(ids)), np.array(counts, np.int64))
    starts = np.cumsum([0, *counts])
    quoted = [json.dumps(episode_id) for episode_id in ids]
    with atomic_file(path) as partial, partial.open("w", encoding="ascii") as file:
        file.write("[")
        for line, sample in enumerate(np.random.default_rng(seed).permutation(len(episodes))):
            episode = episodes[sample]
            file.write(
                f'{"," if line else ""}\n{{"episode_id": {quoted[episode]}, "frame_ids": [{sample - starts[episode]}]}}'
            )
        file.write("\n]\n")
