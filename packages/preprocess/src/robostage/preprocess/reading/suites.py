"""Finding the datasets (suites) under a path, and giving each episode an id, a split and a rank."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from robostage.core import open_dataset
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, abridge, choices_hint
from robostage.core.hub import local_dataset
from robostage.core.labels.trimming import trimmed
from robostage.core.readers.rlds import RldsSource, find_rlds
from robostage.core.roles import LIBERO_FPS
from robostage.preprocess.layout import Entry, episode_id
from robostage.preprocess.manifest import begun_suites
from robostage.preprocess.migrations import began_as_a_pose, began_without_masks
from robostage.preprocess.reading.mapping import SourceMapping, choose_mapping, state_names
from robostage.preprocess.settings import LIBERO_SUITES, PreprocessSettings

_HELD_OUT = ("val", "valid", "validation", "eval", "test")


@dataclass(frozen=True)
class Suite:
    """One source dataset. Its episodes' ids start with `name`."""

    name: str
    source: EpisodeSource
    mapping: SourceMapping
    fps: float | None

    @property
    def state_names(self) -> list[str]:
        return state_names(self.mapping, self.source)


@dataclass(frozen=True)
class Job:
    """One episode to convert."""

    suite: Suite
    position: int
    entry: Entry
    weight: int
    split_is_known: bool = True
    trim: tuple[int, int] | None = None
    is_left_out: bool = False

    def open(self) -> Episode:
        source = self.suite.source
        episode = trimmed(source, {source.indices[self.position]: self.trim} if self.trim else {})[self.position]
        if not self.split_is_known and episode.length:  # reading the length raises first if the episode is lost
            raise DatasetError(
                f"Whether {episode} is held out depends on how many episodes the damaged last shard had.",
                "Download that shard or dataset_info.json again.",
            )
        return episode


def find_suites(root: Path, wanted: Sequence[str] | None) -> dict[str, Path]:
    """The datasets to convert, by name. `root` is one dataset, or a folder of them."""
    if not (root := local_dataset(root)).exists():
        raise DatasetError(f"{root} does not exist.", "Point --rlds-dir at a dataset, or at a folder of RLDS suites.")
    found = dict(find_rlds(root)) if root.is_dir() else {}
    if not wanted:
        libero = {name: found[name] for name in LIBERO_SUITES if name in found}
        return libero or found or {_bare_name(root): root}
    if not found and list(wanted) == [_bare_name(root)]:
        return {wanted[0]: root}
    if root.is_dir():
        # A suite may be in any format, or have lost every shard; opening it tells which.
        children = {_bare_name(child): child for child in sorted(root.glob("[!.]*"))}
        found = {name: children[name] for name in wanted if name in children} | found if found else children
    for name in wanted:
        if name not in found:
            raise SettingsError(f"{root} has no suite {name!r}.", choices_hint(name, found))
    return {name: found[name] for name in wanted}


def open_suites(paths: dict[str, Path], settings: PreprocessSettings) -> tuple[list[Suite], list[str]]:
    """The suites that can be opened, and why each of the others cannot."""
    if settings.name is not None and len(paths) > 1:
        raise SettingsError(f"--name names one dataset, and there are {len(paths)}.", "Choose one with --suites.")
    suites: dict[str, Suite] = {}
    failures, begun = [], begun_suites(settings.output_dir)
    for folder_name, path in paths.items():
        try:
            source = open_dataset(path)
        except DatasetError as error:
            if len(paths) == 1:
                raise
            failures.append(f"suite {folder_name}: {error}")
            continue
        name = settings.name or folder_name.removesuffix("_no_noops")
        if name in suites:
            raise SettingsError(
                f"{suites[name].source.path} and {path} would both give ids that start with {name!r}.",
                "Convert them one at a time with --suites, and give one another --name.",
            )
        fps = settings.fps or source.fps or (LIBERO_FPS if folder_name.startswith("libero_") else None)
        mapping = choose_mapping(source, settings, fps, was_pose=began_as_a_pose(begun.get(name)))
        suites[name] = Suite(name, source, mapping, fps)
    if not suites:
        raise DatasetError(f"No suite of {settings.rlds_dir} can be read:{abridge(failures)}")
    return list(suites.values()), failures


def choose_splits(own: Sequence[str | None], val_ratio: float) -> list[str]:
    """Each episode's split: by the dataset's own held-out split if it has one, else the last share is `val`."""
    held_out = [split in _HELD_OUT for split in own]
    if not any(held_out) and val_ratio > 0:
        count = max(1, int(len(own) * val_ratio))
        held_out = [position >= len(own) - count for position in range(len(own))]
    return ["val" if held else "train" for held in held_out]


def plan_jobs(suite: Suite, settings: PreprocessSettings) -> list[Job]:
    """The suite's jobs. Ids and splits come from the whole suite, so a selection never changes them."""
    source = suite.source
    selected = set(source.indices if settings.episodes is None else settings.episodes)
    if unknown := sorted(selected.difference(source.indices)):
        raise SettingsError(
            f"{source.path} has no episode {unknown[0]}.",
            f"Give --episodes from {min(source.indices)} to {max(source.indices)}.",
        )
    own = [episode.split for episode in source]
    splits, unmarked = (choose_splits(each, settings.val_ratio) for each in (own, [None] * len(own)))
    if began_without_masks(settings.output_dir, suite.name, source, splits, unmarked):
        own, splits = [None] * len(own), unmarked
    # If the last shard is damaged, the suite may have more episodes than it seems to. Those at its end, which the ratio
    # holds out, might then really be train episodes.
    by_ratio = not any(split in _HELD_OUT for split in own)
    doubtful = by_ratio and isinstance(source, RldsSource) and not source.count_is_exact
    if by_ratio and not doubtful and "train" not in splits:
        raise SettingsError(
            f"The only episode of {source.path} would be held out, leaving none to train on.", "Add --val-ratio 0."
        )
    return [
        Job(
            suite,
            position,
            Entry(settings.output_dir, split, episode_id(suite.name, episode.index)),
            _weight(episode),
            split_is_known=not (doubtful and split == "val"),
        )
        for position, (episode, split) in enumerate(zip(source, splits, strict=True))
        if episode.index in selected
    ]


def balance(weights: Sequence[float], processes: int) -> list[list[int]]:
    """Each rank's positions in `weights`, sorted. Heaviest first, each position goes to the least loaded rank."""
    loads = [(0.0, rank) for rank in range(processes)]
    shares: list[list[int]] = [[] for _ in range(processes)]
    for position in sorted(range(len(weights)), key=lambda position: -weights[position]):
        load, rank = heapq.heappop(loads)
        shares[rank].append(position)
        heapq.heappush(loads, (load + weights[position], rank))
    return [sorted(share) for share in shares]


def share_jobs(jobs: Sequence[Job], finished: set[str], rank: int, processes: int) -> list[Job]:
    """One rank's jobs.

    Each suite is shared out by itself, since formats weigh episodes in other units. So are its finished episodes, which
    cost little.
    """
    groups: dict[tuple[bool, str], list[Job]] = {}
    for job in jobs:
        groups.setdefault((job.entry.id in finished, job.suite.name), []).append(job)
    return [
        group[position]
        for turn, group in enumerate(groups.values())
        for position in balance([job.weight for job in group], processes)[(rank + turn) % processes]
    ]


def _weight(episode: Episode) -> int:
    try:
        return max(1, episode.weight)
    except DatasetError:
        return 1  # the rank that gets this episode will report the damage


def _bare_name(path: Path) -> str:
    return re.sub(r"(\.(zarr|zip|hdf5|h5))+$", "", path.name).lstrip(".")
