"""A conversion from its checks to info.json. After a kill, the same call goes on from the last whole shard."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from robostage.core.conversion.plan import Plan, make_plan
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.conversion.shards import ShardWriter, source_checksum
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, SettingsError, abridge, name_episodes
from robostage.core.files import write_json
from robostage.core.outputs import claim_output
from robostage.core.pictures import decode_image
from robostage.core.progress import Progress, say
from robostage.core.readers import open_dataset
from robostage.core.readers.parquet import reading
from robostage.core.readers.rlds import RldsSource
from robostage.core.scan import scan_dataset
from robostage.core.writers import lerobot_v3 as v3

RECORD_FILE, INFO_FILE = "meta/conversion.json", "meta/info.json"
_FORMAT_VERSION = 1
_SAMPLED_EPISODES, _SAMPLED_SIDE = 32, 48


def convert_dataset(path: str | Path, out: str | Path, settings: ConvertSettings | None = None) -> Path:
    """Write the dataset at `path` to the folder `out` as LeRobot v3.0, and return that folder."""
    settings = settings or ConvertSettings()
    return convert_source(open_dataset(path, settings.episodes), Path(out).expanduser().absolute(), settings)


def convert_source(source: EpisodeSource, out: Path, settings: ConvertSettings) -> Path:
    here, there = source.path.resolve(), out.resolve()
    if here.is_relative_to(there) or (there.is_relative_to(here) and source.format.startswith(("lerobot", "zarr"))):
        raise SettingsError(f"The output {out} overlaps the source {source.path}.", "Choose a folder apart from it.")
    plan = make_plan(source, settings)
    _check_source(source, plan)
    features = plan.features(source)
    # The record lists no episodes. Finished ones are compared one by one, so a rerun may leave out a later, broken one.
    record = {"version": _FORMAT_VERSION, "source": source.format, "plan": plan, "features": features}
    record |= {"instruction": settings.instruction, "crf": settings.crf if plan.videos else None}
    with claim_output(out, RECORD_FILE, record):
        shards, entries = _finished_shards(out, plan)
        _require_same_episodes(source, out, plan, entries)
        if (out / INFO_FILE).is_file() and len(entries) == len(source):
            say(f"{out} is already complete.")
            return out
        (out / INFO_FILE).unlink(missing_ok=True)
        _drop_later_files(out, plan, shards)
        say(f"Converting {source.path} to {out}. {plan.describe()}")
        writer = ShardWriter(source, out, plan, settings, entries)
        with Progress("Converting", len(source), "episodes", done=len(entries)) as progress:
            while len(entries) < len(source):
                writer.write(shards, progress)
                shards += 1
        if unnamed := [entry["source_episode"] for entry in entries if not entry["tasks"][0] and not settings.verbatim]:
            say(f"Warning: there is no task text in {name_episodes(unnamed)}. --instruction gives one to all such.")
        frames = entries[-1]["dataset_to_index"]
        v3.write_tasks(out, list(writer.tasks))
        if not settings.verbatim:
            pixels = {name: _sample_pixels(source, camera) for name, camera in plan.cameras.items()}
            v3.write_statistics(out, shards, frames, features, pixels)
        write_json(out / INFO_FILE, _info(source, plan, features, entries, len(writer.tasks)))
    return out


def _check_source(source: EpisodeSource, plan: Plan) -> None:
    """Find missing and damaged files from their headers now, before hours of conversion."""
    cameras = list(plan.cameras.values())
    if isinstance(source, RldsSource):
        faults = source.lost_episodes()
    else:
        source.require_files(cameras)
        faults = list(dict.fromkeys(scan_dataset(source, [], cameras).faults.values()))
    if faults:
        raise DatasetError(
            f"{source.path} cannot be read in full:{abridge(faults)}", "Mend those files, or select the other episodes."
        )


def _shard_files(out: Path, plan: Plan, shard: int) -> list[Path]:
    place = v3.shard_place(shard)
    videos = (v3.VIDEO_PATH.format(video_key=name, **place) for name in plan.videos)
    return [out / name for name in (v3.EPISODES_PATH.format(**place), v3.DATA_PATH.format(**place), *videos)]


def _finished_shards(out: Path, plan: Plan) -> tuple[int, list[dict[str, Any]]]:
    shards, entries = 0, []
    while all(file.is_file() for file in _shard_files(out, plan, shards)):
        table = _shard_files(out, plan, shards)[0]
        with reading(table), pq.ParquetFile(table) as file:
            entries += file.read(use_threads=False).to_pylist()
        shards += 1
    return shards, entries


def _drop_later_files(out: Path, plan: Plan, shards: int) -> None:
    """What an earlier attempt left past the last whole shard. It may hold episodes that are no longer selected."""
    for shard in itertools.count(shards):
        if not (left := [file for file in _shard_files(out, plan, shard) if file.exists()]):
            return
        for file in left:
            file.unlink()


def _require_same_episodes(source: EpisodeSource, out: Path, plan: Plan, entries: list[dict[str, Any]]) -> None:
    changed = [
        entry["source_episode"]
        for entry, episode in zip(entries, itertools.chain(source, itertools.repeat(None)), strict=False)
        if episode is None
        or (episode.index, source_checksum(episode, plan)) != (entry["source_episode"], entry["source_checksum"])
    ]
    if changed:
        raise SettingsError(
            f"{out} holds {name_episodes(changed)} from other data than is now selected of {source.path}.",
            "Use the same source and --episodes again, or choose another output.",
        )


def _sample_pixels(source: EpisodeSource, camera: str) -> np.ndarray:
    def middle_frame(episode: Episode) -> np.ndarray:
        if source.random_access or (stored := episode.encoded_frames(camera)) is None:
            return episode.frames(camera, [episode.length // 2])[0]
        return decode_image(next(itertools.islice(stored, episode.length // 2, None)), f"A frame of {episode}")

    stride = max(1, min(source.cameras[camera]) // _SAMPLED_SIDE)
    positions = np.unique(np.linspace(0, len(source) - 1, _SAMPLED_EPISODES).astype(int)).tolist()
    return np.concatenate([middle_frame(source[place])[::stride, ::stride].reshape(-1, 3) for place in positions])


def _info(
    source: EpisodeSource, plan: Plan, features: dict[str, Any], entries: list[dict[str, Any]], tasks: int
) -> dict[str, Any]:
    # lerobot's splits are ranges. Where the source's are not, each episode's is in the column source_split.
    runs = [(split or "train", len(list(run))) for split, run in itertools.groupby(e["source_split"] for e in entries)]
    runs = runs if len(dict(runs)) == len(runs) else [("train", len(entries))]
    ends = itertools.accumulate(count for _, count in runs)
    return {
        "codebase_version": "v3.0",
        "robot_type": getattr(source, "info", {}).get("robot_type"),
        "total_episodes": len(entries),
        "total_frames": entries[-1]["dataset_to_index"],
        "total_tasks": tasks,
        "chunks_size": v3.CHUNK_FILES,
        "fps": plan.fps,
        "splits": {split: f"{end - count}:{end}" for (split, count), end in zip(runs, ends, strict=True)},
        "data_path": v3.DATA_PATH,
        "video_path": v3.VIDEO_PATH if plan.videos else None,
        "features": features,
    }
