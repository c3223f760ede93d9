"""A conversion from its checks to info.json. After a kill, the same call goes on from the last whole shard."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.conversion.descriptions import copy_descriptions
from robostage.core.conversion.finished import drop_later_files, finished_shards
from robostage.core.conversion.merging import MergedSource
from robostage.core.conversion.plan import Plan, make_plan, with_source_times
from robostage.core.conversion.retimed import RetimedSource
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.conversion.shards import KEYFRAME_INTERVAL, STEPS_CHECKSUM, ShardWriter, sample_pixels
from robostage.core.episodes import EpisodeSource, evenly_spread
from robostage.core.errors import DatasetError, SettingsError, abridge, name_episodes
from robostage.core.files import read_json, write_json
from robostage.core.joining import Members
from robostage.core.labels.file import NO_LABELS
from robostage.core.labels.matching import read_labels
from robostage.core.labels.selection import select_by_checks, select_by_labels
from robostage.core.labels.settings import Selection
from robostage.core.labels.trimming import selected
from robostage.core.outputs import claim_output, saved_record
from robostage.core.progress import Progress, say
from robostage.core.readers import open_dataset, selection
from robostage.core.readers.lerobot_tables import read_tasks
from robostage.core.readers.rlds import RldsSource
from robostage.core.recorded_policy import recorded_speeds
from robostage.core.retime.dataset import DatasetRetimer, RetimingChoices
from robostage.core.robot.speeds import stored_speed
from robostage.core.roles import choose_column
from robostage.core.scan import scan_dataset
from robostage.core.writers import lerobot_v3 as v3

RECORD_FILE, INFO_FILE = "meta/conversion.json", "meta/info.json"
_FORMAT_VERSION = 2
_SAMPLED_EPISODES = 32
_USUALLY_LEFT_OUT = ("faults", "failures")


def convert_dataset(
    path: str | Path | Sequence[str | Path], out: str | Path, settings: ConvertSettings | None = None
) -> Path:
    """Write the dataset at `path`, or several of one robot, to the folder `out` as LeRobot v3.0, and return `out`."""
    settings, out = settings or ConvertSettings(), Path(out).expanduser().absolute()
    first, *others = [path] if isinstance(path, str | Path) else path
    settings.require("labels", not others or settings.labels in (None, NO_LABELS), "left out with several datasets")
    settings.require("speeds", not (others and settings.speeds), "left out with several datasets: merge them first")
    sources = [open_dataset(each, None if others else settings.episodes) for each in (first, *others)]
    for source in sources:
        _require_apart(source, out)
    saved = saved_record(out / RECORD_FILE, _FORMAT_VERSION)
    if settings.leave_out is None:  # an earlier release left nothing out, and its output goes on as it began
        settings = settings.updated({"leave_out": saved.get("leave_out") if saved else _USUALLY_LEFT_OUT})
    if not others:
        return _convert(_cleaned(sources[0], settings, saved), out, settings)
    every = Members(sources).indices
    cleaned = [_cleaned(source, settings, None) for source in sources]
    merged = MergedSource(cleaned, [make_plan(source, settings) for source in cleaned])
    if settings.episodes is not None:
        left_out = set(every).difference(merged.indices)
        merged.indices = selection(merged, [number for number in settings.episodes if number not in left_out])
    return _convert(merged, out, replace(settings, cameras=None, state_column=None, action_column=None))


def _cleaned(source: EpisodeSource, settings: ConvertSettings, saved: dict[str, Any] | None) -> EpisodeSource:
    """`source` as its labels and the checks leave it."""
    labels, leave_out = read_labels(source, settings.labels), settings.leave_out or ()
    chosen = select_by_labels(source, labels, leave_out)
    selected(source, chosen)
    # What would stop the conversion is found before any time goes on decoding.
    plan = make_plan(source, settings, Plan(**saved["plan"]) if saved else None)
    _check_source(source, plan)
    columns = plan.columns.get("observation.state"), plan.columns.get("action")
    cameras = list(plan.cameras.values())
    chosen = select_by_checks(source, chosen, labels, leave_out, cameras, columns, "--leave-out")
    return _retimed(selected(source, chosen), settings, chosen) if settings.speeds else selected(source, chosen)


def _retimed(source: EpisodeSource, settings: ConvertSettings, chosen: Selection) -> RetimedSource:
    state = choose_column(source, "state", settings.state_column, "--state-column")
    action = choose_column(source, "action", settings.action_column, "--action-column")
    if any(speed != 1 for episode in source for speed in recorded_speeds(episode)):
        raise SettingsError(f"{source.path} is already at other speeds than 1x.", "Retime the original episodes.")
    choices = RetimingChoices("--", state, action, settings.robot_file, settings.action_limit, settings.profile)
    retimer = DatasetRetimer(source, choices, chosen)
    say(retimer.describe(list(settings.speeds)))
    return RetimedSource(source, retimer, settings.speeds, action, settings.instruction)


def convert_source(source: EpisodeSource, out: Path, settings: ConvertSettings) -> Path:
    """Write every selected episode of `source`, whatever its labels say."""
    _require_apart(source, out)
    _check_source(source, make_plan(source, settings))
    return _convert(source, out, settings)


def _convert(source: EpisodeSource, out: Path, settings: ConvertSettings) -> Path:
    saved = saved_record(out / RECORD_FILE, _FORMAT_VERSION)
    begun = Plan(**saved["plan"]) if saved else None
    plan = with_source_times(make_plan(source, settings, begun), source, begun)
    features = plan.features(source)
    # The record lists no episodes. Finished ones are compared one by one, so a rerun may leave out a later, broken one.
    record = {"version": _FORMAT_VERSION, "source": source.format, "plan": plan, "features": features}
    record |= {"instruction": settings.instruction, "crf": settings.crf if plan.videos else None}
    record |= {"leave_out": settings.leave_out and sorted(settings.leave_out)}
    record |= {"speeds": list(map(stored_speed, settings.speeds))} if settings.speeds else {}
    with claim_output(out, RECORD_FILE, record):
        finished = finished_shards(source, out, plan)
        shards, entries = len(finished), list(itertools.chain(*finished))
        writer = ShardWriter(source, out, plan, settings, entries)
        for shard, end in enumerate(itertools.accumulate(map(len, finished))):
            if STEPS_CHECKSUM not in finished[shard][0]:
                writer.add_statistics(shard, range(end - len(finished[shard]), end))
        if not settings.verbatim:
            copy_descriptions(source, out, {old: new for new, old in (plan.columns | plan.cameras).items()})
        if len(entries) == len(source) and _has_metadata(out, settings):
            say(f"{out} is already complete.")
            return out
        (out / INFO_FILE).unlink(missing_ok=True)
        drop_later_files(out, plan, shards)
        say(f"Converting {source.path} to {out}. {plan.describe()}")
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
        for name in plan.videos:  # lerobot encodes with these when it cuts a video, so that the parts can be joined
            encoder = {"video.g": KEYFRAME_INTERVAL, "video.crf": settings.crf, "video.extra_options": {"bf": "0"}}
            features[name]["info"] |= encoder
        write_json(out / INFO_FILE, _info(source, plan, features, entries, len(writer.tasks)))
    return out


def _require_apart(source: EpisodeSource, out: Path) -> None:
    here, there = source.path.resolve(), out.resolve()
    if here.is_relative_to(there) or (there.is_relative_to(here) and source.format.startswith(("lerobot", "zarr"))):
        raise SettingsError(f"The output {out} overlaps the source {source.path}.", "Choose a folder apart from it.")


def _has_metadata(out: Path, settings: ConvertSettings) -> bool:
    try:
        read_json(out / INFO_FILE)
        if not settings.verbatim:
            read_json(out / "meta/stats.json")
        return bool(read_tasks(out / "meta")[1])
    except DatasetError:
        return False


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


def _sample_pixels(source: EpisodeSource, camera: str) -> np.ndarray:
    positions = evenly_spread(len(source), _SAMPLED_EPISODES)
    return np.concatenate([sample_pixels(source[place], camera) for place in positions])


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
