"""Which shards of an output can stay: those that are whole, and hold what the source has now."""

import itertools
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from robostage.core.conversion.plan import Plan
from robostage.core.conversion.shards import STEPS_CHECKSUM, source_checksum
from robostage.core.conversion.steps import Steps
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, name_episodes
from robostage.core.progress import say
from robostage.core.readers.parquet import reading
from robostage.core.video import video_index
from robostage.core.writers import lerobot_v3 as v3

type Entries = list[dict[str, Any]]


def finished_shards(source: EpisodeSource, out: Path, plan: Plan) -> list[Entries]:
    """The rows of each such shard's episode table. Episodes from other data are refused, since they would be lost."""
    shards: list[Entries] = []
    while all(file.is_file() for file in _shard_files(out, plan, len(shards))):
        try:
            shards.append(_whole_shard(out, plan, len(shards)))
        except DatasetError as error:
            say(f"{error.problem} It is converted again, with the files after it.")
            break
    changed, mistaken, episodes = [], [], iter(source)
    for shard, entries in enumerate(shards):
        for entry in entries:
            episode = next(episodes, None)
            saved = entry["source_episode"], entry["source_checksum"]
            if episode is None or (episode.index, source_checksum(episode, plan)) != saved:
                changed.append(entry["source_episode"])
            elif Steps.of(episode, plan.annotations, plan.fps).checksum() != entry.get(STEPS_CHECKSUM, 0):
                if STEPS_CHECKSUM in entry:
                    changed.append(entry["source_episode"])
                mistaken.append(shard)
    if changed:
        raise SettingsError(
            f"{out} holds {name_episodes(changed)} from other data than is now selected of {source.path}.",
            "Use the same source, --episodes and labels again, or choose another output.",
        )
    if mistaken:
        say(f"An earlier release lost tasks or gaps in time from {out}, so that part is converted again.")
    return shards[: min(mistaken, default=len(shards))]


def drop_later_files(out: Path, plan: Plan, shards: int) -> None:
    """What an earlier attempt left past the last whole shard. It may hold episodes that are no longer selected."""
    for shard in itertools.count(shards):
        if not (left := [file for file in _shard_files(out, plan, shard) if file.exists()]):
            return
        for file in left:
            file.unlink()


def _shard_files(out: Path, plan: Plan, shard: int) -> list[Path]:
    place = v3.shard_place(shard)
    videos = (v3.VIDEO_PATH.format(video_key=name, **place) for name in plan.videos)
    return [out / name for name in (v3.EPISODES_PATH.format(**place), v3.DATA_PATH.format(**place), *videos)]


def _whole_shard(out: Path, plan: Plan, shard: int) -> Entries:
    table, data, *videos = _shard_files(out, plan, shard)
    with reading(table), pq.ParquetFile(table) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
        entries = file.read(columns, use_threads=False).to_pylist()
    with reading(data), pq.ParquetFile(data) as file:
        if file.metadata.num_rows != sum(entry["length"] for entry in entries):
            raise DatasetError(f"{data} has lost or gained rows.")
    for name, video in zip(plan.videos, videos, strict=True):
        if len(video_index(video)) != round(entries[-1][f"videos/{name}/to_timestamp"] * (plan.fps or 1)):
            raise DatasetError(f"{video} has lost or gained frames.")
    return entries
