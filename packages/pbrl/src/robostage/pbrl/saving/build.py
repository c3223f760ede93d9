"""Building a preference dataset on disk."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError, RobostageError
from robostage.core.files import remove_partials
from robostage.core.fingerprints import bytes_fingerprint, fingerprint, to_jsonable
from robostage.core.labels.trimming import spans_of
from robostage.core.outputs import LOCK_FILE, claim_output, require_same_settings
from robostage.core.pairs import FILES, MANIFEST, PROGRESS_FILES, Arrays
from robostage.core.progress import say
from robostage.pbrl.episodes.buffers import ReplayBuffer
from robostage.pbrl.episodes.pools import EpisodePool, distinct, main_and_wrist_cameras
from robostage.pbrl.labelling.from_video import VideoLabeller, drawn_episodes
from robostage.pbrl.labelling.pairs import TRUTHS, PairMaker, Queries
from robostage.pbrl.saving import migration, storage
from robostage.pbrl.saving.previews import preview_arrays
from robostage.pbrl.saving.progress_file import progress_parquet
from robostage.pbrl.saving.storage import PairsFolder
from robostage.pbrl.scorers import SCORERS
from robostage.pbrl.segments import selection
from robostage.pbrl.settings import PairSettings, VideoSettings

_REPLACE = "Choose another --output-dir, or replace it with --overwrite."


def build_pairs(
    output_dir: str | Path,
    pool_1: ReplayBuffer,
    pool_2: ReplayBuffer | None = None,
    *,
    expert: ReplayBuffer | None = None,
    settings: PairSettings | None = None,
    video: VideoSettings | None = None,
    task_name: str = "",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Draw, label and save pairs, and return the manifest. Votes come from rewards unless `video` is given.

    A folder that already holds these pairs is left alone. One built with other settings needs `overwrite`.
    """
    if video is not None and video.camera is None and SCORERS[video.scorer].learns:
        video = dataclasses.replace(video, camera=main_and_wrist_cameras([pool_1, pool_2, expert]))
    folder, camera = Path(output_dir).expanduser(), video.camera if video else None
    if video is not None and not overwrite:
        video = migration.with_recorded_labels(video, storage.recorded_video(folder))
        if (folder / LOCK_FILE).exists() and not (folder / MANIFEST).exists():
            labels = f"the scorer {video.scorer} and the encoder {video.feature_extractor}"
            say(f"An earlier build in {folder} saved no labels, so all pairs are now labelled with {labels}.")
    first = EpisodePool(pool_1, camera=camera)
    pools = first, first if pool_2 is None or pool_2 is pool_1 else EpisodePool(pool_2, camera=camera)
    expert_pool = None if expert is None else EpisodePool(expert, camera=camera)
    maker = PairMaker(pools, settings or PairSettings(), video, expert_pool)
    if video is None and maker.rewards_are_zero:
        raise DatasetError(
            f"Every reward in {' and '.join(dict.fromkeys(pool.name for pool in pools))} is zero: all pairs tie.",
            "Name another column with --reward-key, or label from video with --pseudo-preference.",
        )
    manifest = _describe(maker, task_name)
    # Partial files are kept until just before saving. They tell the files of a killed build from another tool's.
    with claim_output(folder, sweep=False):
        earlier = _earlier_build(folder, manifest["settings"], overwrite)
        drawn = maker.draw(), maker.draw(validation=True)
        episodes = storage.episode_arrays([pool.buffer for pool in pools])
        manifest["inputs"] = _inputs_fingerprint(maker, episodes, np.concatenate(drawn))
        if earlier is not None and _is_current(earlier, manifest):
            say(f"{folder} already holds these pairs.")
            return earlier.manifest
        files: dict[str, Arrays | bytes] = {"episodes.npz": episodes}
        if (labeller := maker.labeller) is not None:
            curves = labeller.progress(pools, labeller.every_episode(pools), check=True)
            for side, pool in enumerate(distinct(pools)):
                own = {place: curve for (of_side, place), curve in curves.items() if of_side == side}
                files[PROGRESS_FILES[side]] = progress_parquet(pool.buffer, own)
            manifest["references"] |= _references(labeller, maker.settings)
            manifest["warnings"] = labeller.warnings
        training, validation = maker.training_pairs(drawn[0]), maker.validation_pairs(drawn[1])
        length, buffers = maker.settings.sequence_length, [pool.buffer for pool in pools]
        files["previews.npz"] = preview_arrays(training, pools, length, video.target if video else "level")
        for prefix, name, queries in (("", "training", training), ("val_", "validation", validation)):
            files[f"{prefix}pairs.npz"] = storage.kept_arrays(queries, buffers, length)
            files[f"{prefix}queries.npz"] = storage.query_arrays(queries)
            manifest[name] = _results(queries, from_video=video is not None)
        kept = np.concatenate([queries.indices[queries.kept] for queries in (training, validation)])
        for side, pool in enumerate(pools):
            manifest["pools"][side]["digests"] = storage.episode_digests(pool, side, kept, from_video=bool(video))
        remove_partials(folder)
        storage.save(folder, manifest, files)
    return PairsFolder.open(folder).manifest


def _describe(maker: PairMaker, task_name: str) -> dict[str, Any]:
    video = references = None
    if maker.video is not None and maker.labeller is not None:
        video = dataclasses.asdict(maker.video)
        del video["device"], video["cache_dir"], video["encoder_weights"]  # the weights count by content, not by path
        video["encoder_weights"] = maker.labeller.cache.identity.get("weights")
        references = {"path": maker.labeller.expert.name}
    pools = []
    for pool, count in zip(maker.pools, maker.counts, strict=True):
        buffer = pool.buffer
        pools.append({"path": pool.name, "training_episodes": count, "episodes": buffer.numbers, "tasks": buffer.tasks})
        if trims := spans_of(buffer.source):
            pools[-1]["trims"] = [[number, *span] for number, span in sorted(trims.items())]
        if buffer.labels.file is not None:
            pools[-1]["labels"] = buffer.labels.fingerprint()
        if buffer.source is not None and buffer.source.format == "videos":
            pools[-1]["files"] = [episode.metadata["file"] for episode in buffer.source]
    settings = {"pairs": maker.settings, "video": video}
    return to_jsonable({"task_name": task_name, "settings": settings, "pools": pools, "references": references})


def _references(labeller: VideoLabeller, settings: PairSettings) -> dict[str, Any]:
    number, tasks = labeller.expert.buffer.number, sorted(labeller.references.items())
    estimate = math.nan
    if checks := [found.self_check for _, found in tasks if found.self_check is not None]:
        scores, truths = (np.concatenate(part) for part in zip(*checks, strict=True))
        kept = selection.select(scores, keep=settings.keep, margin=settings.seg_margin, floor=settings.min_progress)
        estimate = selection.agreement(scores[kept], truths[kept]).percent
    return {
        "episodes": {task: list(map(number, found.places)) for task, found in tasks},
        "passed_over": {task: list(map(number, found.passed_over)) for task, found in tasks},
        "camera_weights": {task: found.camera_weights for task, found in tasks},
        "estimated_accuracy": None if math.isnan(estimate) else estimate,
    }


def _earlier_build(folder: Path, settings: dict[str, Any], overwrite: bool) -> PairsFolder | None:
    """The dataset in `folder`, if it has these settings. Without `overwrite`, anything else there is refused."""
    if not (folder / MANIFEST).exists():
        taken = [file for file in (*FILES, *PROGRESS_FILES) if (folder / file).exists()]
        # A build that was killed while it moved its files in also leaves its staged manifest.
        if taken and not overwrite and not any(folder.glob(f".partial-*/{MANIFEST}")):
            raise RobostageError(f"{folder} already has a file {taken[0]}, and no {MANIFEST} to say whose.", _REPLACE)
        return None
    if overwrite and all((folder / file).exists() for file in FILES):
        return None
    earlier = PairsFolder.open(folder)  # which refuses another tool's manifest, even with `overwrite`
    if overwrite:
        return None
    require_same_settings(folder, earlier.manifest["settings"], settings, _REPLACE)
    return earlier


def _is_current(earlier: PairsFolder, manifest: dict[str, Any]) -> bool:
    """Whether the saved pairs can stay. They do if the inputs only moved, and not if those changed in place."""
    same_inputs = earlier.manifest["inputs"] == manifest["inputs"]
    if not same_inputs:
        require_same_settings(earlier.folder, _paths(earlier.manifest), _paths(manifest), _REPLACE)
    is_same = same_inputs and earlier.manifest["task_name"] == manifest["task_name"]
    if is_same and all(map(earlier.is_intact, {*FILES, *earlier.manifest["files"]})):
        return True
    say(f"The inputs or the files of {earlier.folder} have changed, so it is built again.")
    return False


def _paths(manifest: dict[str, Any]) -> dict[str, str | None]:
    paths = {f"dataset {side}": pool["path"] for side, pool in enumerate(manifest["pools"], 1)}
    return paths | {"expert": (manifest["references"] or {}).get("path")}


def _inputs_fingerprint(maker: PairMaker, episodes: Arrays, drawn: np.ndarray) -> str:
    parts: list[object] = [(name, array.shape, bytes_fingerprint(array.tobytes())) for name, array in episodes.items()]
    parts += [(pool.buffer.tasks, pool.buffer.numbers) for pool in maker.pools]
    pools = [*maker.pools, *([maker.labeller.expert] if maker.labeller else [])]
    parts += [pool.buffer.labels.fingerprint() for pool in pools if pool.buffer.labels.file is not None]
    if maker.video is not None and (labeller := maker.labeller) is not None:
        scored = labeller.every_episode(maker.pools)
        if migration.digests_only_drawn_episodes(maker.video):
            scored = drawn_episodes(drawn)
        parts += [labeller.cache.identity, labeller.contents(maker.pools, scored)]
    return fingerprint(parts)


def _results(queries: Queries, *, from_video: bool) -> dict[str, Any]:
    votes = queries.scores[queries.kept].astype(np.float32)
    agreement = None
    if from_video and queries.true_votes is not None:
        agreement = {
            target: {"percent": None if math.isnan(found.percent) else found.percent, **dataclasses.asdict(found)}
            for target in TRUTHS
            if (found := queries.agreement(target)) is not None
        }
    tied = int(np.sum(votes[:, 0] == votes[:, 1]))
    return {"drawn": len(queries.kept), "kept": len(votes), "tied": tied, "agreement": agreement}
