"""A whole run: plan, check, convert, and list what is finished."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from robostage.core.devices import usable_cores
from robostage.core.distributed import DistributedContext, local_world_size
from robostage.core.errors import DatasetError, RobostageError, abridge
from robostage.core.files import remove_partials
from robostage.core.outputs import claim_output
from robostage.core.progress import Progress, say
from robostage.preprocess import preflight
from robostage.preprocess.conversion import Conversion, Outcomes
from robostage.preprocess.encoding.encoder import Encoder, Speedups
from robostage.preprocess.encoding.vae import STAND_IN_NOTICE, Vae, load_vae
from robostage.preprocess.latents import read_latents
from robostage.preprocess.layout import (
    MIN_VAL_SAMPLES,
    POSE_WIDTH,
    VIEWS,
    Entry,
    Manifest,
    annotated_entries,
    config_lines,
    rollout_lines,
    split_id,
    started_entries,
)
from robostage.preprocess.manifest import action_dim, manifest_path, read_manifest, write_manifest
from robostage.preprocess.migrations import has_source_frame_poses, move_poses_to_the_flange
from robostage.preprocess.reading.plan import Plan, make_plan
from robostage.preprocess.reading.suites import Job, share_jobs
from robostage.preprocess.settings import PreprocessSettings
from robostage.preprocess.writing.manifest import next_manifest
from robostage.preprocess.writing.meta import STATISTICS, meta_folder, write_meta

_SECONDS_TO_SEE_A_FILE = 90  # network file systems may cache a folder's listing for a minute
_MAX_CPU_BATCH = 4  # a larger batch is no faster on a CPU, where running out of memory kills the process
_MAX_DECODING_THREADS = 8
_RANK_TIMEOUT = timedelta(days=7)  # ranks meet only at the start and the end, and one may finish hours before another


@dataclass(frozen=True)
class Summary:
    """What a run did, over all of its processes, and what the dataset now holds."""

    output_dir: Path
    written: int  # episodes that this run made or completed
    kept: int  # episodes that it found finished
    frames: int  # pictures that it encoded
    episodes: dict[str, int]  # in the meta files, by split
    samples: dict[str, int]
    config: tuple[str, ...]  # lines for Ctrl-World's config.py
    notes: tuple[str, ...]
    failures: tuple[str, ...]
    rollout_config: tuple[str, ...] = ()  # lines for the end of its `__post_init__`

    def __str__(self) -> str:
        splits = " and ".join(f"{self.episodes[s]} {s} episodes ({self.samples[s]} samples)" for s in self.episodes)
        lines = [
            f"Wrote {self.written} episodes ({self.frames} frames encoded); {self.kept} were finished already.",
            f"{self.output_dir} lists {splits}.",
            *(f"Note: {note}" for note in self.notes),
            "In Ctrl-World's config.py, set:",
            *(f"    {line}" for line in self.config),
        ]
        if self.rollout_config:
            lines.append("For its rollout scripts, which need --videos, end its __post_init__ with:")
            lines += [f"    {line}" for line in self.rollout_config]
        return "\n".join(lines)


class IncompleteError(DatasetError):
    """Some episodes failed. The rest are in the dataset, which `summary` describes."""

    summary: Summary


def preprocess(settings: PreprocessSettings) -> Summary:
    """Make or complete a Ctrl-World dataset. Under a launcher, call it in every process."""
    return preprocess_with(settings)


def preprocess_with(
    settings: PreprocessSettings, load: Callable[[str | None], Vae] = load_vae, plan: Plan | None = None
) -> Summary:
    """`preprocess`, for a caller that loads the VAE in its own way, or that has made the plan already."""
    context = DistributedContext(settings.device, _RANK_TIMEOUT)
    planned, failures = plan or context.on_all(lambda: make_plan(settings, is_rank_0=context.is_rank_0))
    jobs = [job for job in planned if not job.is_left_out]
    vae = context.on_all(lambda: load(settings.svd_path))
    with contextlib.ExitStack() as locks:
        manifest, finished = context.on_rank_0(lambda: _begin(settings, planned, vae, context, locks))
        context.on_all(lambda: _await_manifest(settings.output_dir))
        mine = share_jobs(jobs, finished, context.rank, context.world_size)
        ranks = context.gather(_convert(settings, mine, vae, manifest, context))
        summary = context.on_rank_0(lambda: _finish(settings, jobs, manifest, ranks, failures))
    if summary.failures:
        error = IncompleteError(
            f"The dataset is incomplete. Failures ({len(summary.failures)}):{abridge(summary.failures, 20)}",
            f"{manifest_path(settings.output_dir)} has the whole list. Finished episodes are kept: remove the causes, "
            "and the same command does the rest.",
        )
        error.summary = summary
        raise error
    return summary


def _begin(
    settings: PreprocessSettings,
    jobs: Sequence[Job],
    vae: Vae,
    context: DistributedContext,
    locks: contextlib.ExitStack,
) -> tuple[Manifest, set[str]]:
    """Lock the output, check that this run may add to it, and record the run. Also returns the ids that seem done."""
    root = settings.output_dir
    by_suite: dict[str, list[Job]] = {}
    for job in jobs:
        by_suite.setdefault(job.suite.name, []).append(job)

    locks.enter_context(claim_output(root, sweep=False))
    saved = read_manifest(root)
    recorded = {name for name, record in (saved["suites"] if saved else {}).items() if not record["adopted"]}
    # Our latents count only once their annotation is written. Those of the older preprocess_libero.py always count.
    present = annotated_entries(root)
    present += [entry for entry in started_entries(root) if split_id(entry.id)[0] not in recorded]
    in_use = {split_id(entry.id)[0] for entry in present}
    manifest = next_manifest(settings, [group[0].suite for group in by_suite.values()], vae, in_use)
    preflight.check_splits(jobs, list(dict.fromkeys(present)))
    for name, group in by_suite.items():
        if manifest["suites"][name]["adopted"] and not (saved and name in saved["suites"]):
            preflight.check_legacy_latents(group, Encoder(vae, context.device, 1), vae.scaling_factor)
            say(f"{name} was begun by the older script: keeping its good latents, and completing the rest.")
        preflight.check_same_source(group, settings)

    meta = meta_folder(root, manifest["meta_dir"])
    meta.mkdir(parents=True, exist_ok=True)
    # Only our own folders are swept, since the user may keep other work under the same root.
    for folder in (root / "annotation", root / "latent_videos", root / "videos", meta):
        remove_partials(folder)
    for leftover in root.glob(".partial-*.json"):
        leftover.unlink()
    for job in jobs:
        job.entry.list_again()
    if has_source_frame_poses(saved) and settings.preset:
        move_poses_to_the_flange(root, manifest)
    for job in jobs:
        if job.is_left_out:
            job.entry.set_aside()
    write_manifest(root, manifest)
    say(f"Encoding with {STAND_IN_NOTICE}." if vae.stand_in else f"Encoding with the VAE of {vae.name}.")
    if context.device.type == "cpu" and not vae.stand_in:
        say("Note: this runs on the CPU, where the full-size VAE takes seconds a frame.")
    return manifest, {job.entry.id for job in jobs if job.entry.latent_path(2).exists()}


def _await_manifest(root: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_SEE_A_FILE
    while not manifest_path(root).exists():
        if time.monotonic() > deadline:
            raise RobostageError(
                f"A process on another node cannot see {manifest_path(root)}.",
                "Put --output-dir on a file system that all nodes share.",
            )
        time.sleep(1)


def _convert(
    settings: PreprocessSettings, jobs: Sequence[Job], vae: Vae, manifest: Manifest, context: DistributedContext
) -> Outcomes:
    on_cuda = context.device.type == "cuda"
    speedups = Speedups(half=on_cuda and settings.precision == "auto", compile=on_cuda and settings.compile)
    batch_size = settings.vae_batch_size
    if context.device.type == "cpu" and not vae.stand_in:
        batch_size = min(batch_size, _MAX_CPU_BATCH)
    encoder = Encoder(vae, context.device, batch_size, speedups)
    legacy = {name for name, record in manifest["suites"].items() if record["adopted"]}
    conversion = Conversion(settings, encoder, vae.scaling_factor, legacy)
    threads = max(1, min(_MAX_DECODING_THREADS, usable_cores() // local_world_size()))
    who = f"Rank 0 of {context.world_size}" if context.world_size > 1 else "Converting"
    try:
        with Progress(f"{who} on {context.device}", len(jobs), "episodes", enabled=context.is_rank_0) as progress:
            conversion.run(jobs, progress, settings.workers or threads)
    except (RobostageError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        stopped = f"rank {context.rank}" if context.world_size > 1 else "the run"
        conversion.outcomes.failures.insert(0, f"{stopped} stopped early: {cause}")
    return conversion.outcomes


def _finish(
    settings: PreprocessSettings, jobs: Sequence[Job], manifest: Manifest, ranks: Sequence[Outcomes], refused: list[str]
) -> Summary:
    root, meta = settings.output_dir, meta_folder(settings.output_dir, manifest["meta_dir"])
    good = {episode_id for outcomes in ranks for episode_id in outcomes.written + outcomes.kept}
    planned = {job.entry.id for job in jobs}
    failures = [failure for outcomes in ranks for failure in outcomes.failures]
    failures = refused + sorted(failures, key=lambda failure: (failure.partition(": ")[0] in planned, failure))
    damaged = {job.entry.id for job in jobs if job.entry.id not in good and not _has_whole_latents(job)}
    listing = write_meta(root, meta, settings.seed, damaged)
    samples = {split: sum(counts.values()) for split, counts in listing.samples.items()}
    if unseen := sorted(good.difference(*listing.samples.values())):
        failures.append(f"{len(unseen)} episodes, such as {unseen[0]}, were written but cannot yet be seen in {root}.")
    write_manifest(root, {**manifest, "finished": True, "failures": failures})

    notes = [f"this dataset was made with {STAND_IN_NOTICE}."] if manifest["stand_in"] else []
    if strays := sorted(set(listing.left_out) - planned):
        notes.append(
            f"{len(strays)} other episodes there, such as {strays[0]}, are unfinished or from the older script, and "
            "are not listed. Run again with their suite."
        )
    if not samples["train"]:
        notes.append("there is no train episode, so there is no stat.json, and Ctrl-World cannot load the dataset yet.")
    if samples["val"] < MIN_VAL_SAMPLES:
        notes.append(f"Ctrl-World's validation needs {MIN_VAL_SAMPLES} val samples, and there are {samples['val']}.")
    if (width := action_dim(manifest)) != POSE_WIDTH:
        notes.append(
            f"the state has {width} numbers, and Ctrl-World's released checkpoint and rollout scripts take seven. "
            'See "Training Ctrl-World" in docs/preprocess.md for what to change.'
        )
    recipes = {name: record["recipe"] for name, record in manifest["suites"].items()}
    if unmoved := [name for name, recipe in recipes.items() if recipe.get("flange") is False]:
        notes.append(
            f"the poses of {', '.join(unmoved)} stay in the source's frame, not DROID's: it has no joints that move "
            "its hand as a Panda's would. Ctrl-World's released checkpoint needs fine-tuning on them."
        )
    if settings.videos and (jointless := [name for name, recipe in recipes.items() if not recipe["joints_column"]]):
        notes.append(
            f"the joints of {', '.join(jointless)} are zeros, which serve a replay but not a policy's rollout."
        )
    val_ids = sorted(listing.samples["val"], key=lambda one: not Entry(root, "val", one).video_path(0).exists())
    return Summary(
        output_dir=root,
        written=sum(len(outcomes.written) for outcomes in ranks),
        kept=sum(len(outcomes.kept) for outcomes in ranks),
        frames=sum(outcomes.frames for outcomes in ranks),
        episodes={split: len(counts) for split, counts in listing.samples.items()},
        samples=samples,
        config=tuple(config_lines(root, meta.parent, root.name, settings.rows_per_frame, width)),
        notes=tuple(notes),
        failures=tuple(failures),
        rollout_config=tuple(rollout_lines(root, meta / STATISTICS, val_ids if samples["train"] else [])),
    )


def _has_whole_latents(job: Job) -> bool:
    """Whether what an earlier run left of an episode that failed in this one is still fit to list."""
    try:
        return len({len(read_latents(job.entry.latent_path(view))) for view in VIEWS}) == 1
    except DatasetError:
        return False
