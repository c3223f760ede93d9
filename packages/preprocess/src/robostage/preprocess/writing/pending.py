"""An episode that is not yet written: which of its files the output already has, and writing the rest."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.core.files import write_json
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.core.labels.trimming import TrimmedEpisode
from robostage.core.video import video_index
from robostage.preprocess.encoding.vae import sample_latents
from robostage.preprocess.latents import blank_latents, read_latents, write_latents
from robostage.preprocess.layout import SOURCE_KEY, TRIM_KEY, VIEWS, Entry, make_annotation
from robostage.preprocess.reading.suites import Job
from robostage.preprocess.settings import PreprocessSettings
from robostage.preprocess.writing.moments import StoredMoments


class ChangedSourceError(DatasetError):
    """The output has an episode under this id already, made from other data."""


@dataclass(eq=False)
class PendingEpisode:
    job: Job
    annotation: dict[str, Any]
    unchanged: bool  # whether the annotation on disk is this one
    missing_latents: list[int]
    missing_videos: list[int]
    moments: dict[int, StoredMoments] = field(default_factory=dict)  # the encoder's output so far, by view

    @property
    def length(self) -> int:
        return self.annotation["video_length"]

    @property
    def finished(self) -> bool:
        return self.unchanged and not self.missing_latents and not self.missing_videos

    @property
    def views_to_encode(self) -> list[int]:
        return [view for view in self.job.suite.mapping.views if view in self.missing_latents]

    def store(self, view: int, start: int, moments: np.ndarray) -> None:
        if view not in self.moments:
            self.moments[view] = StoredMoments(self.length, self.job.entry.root)
        self.moments[view].store(start, moments)


def prepare_episode(job: Job, episode: Episode, settings: PreprocessSettings, *, legacy: bool) -> PendingEpisode:
    """Read the episode's columns, and compare them with the output. Decodes no pixels.

    `legacy` says that the older preprocess_libero.py began this suite. Its latents are kept without our annotation.
    """
    mapping, entry = job.suite.mapping, job.entry
    if missing := episode.missing_files(mapping.cameras):
        raise DatasetError(f"Missing: {', '.join(map(str, missing))}.", "Finish the download, or use --episodes.")
    states, joints, text = mapping.states(episode), mapping.joints(episode), episode.task or mapping.instruction
    if not text.strip():
        message = f"{episode} has no instruction, so its text is empty. --instruction gives one to all such."
        episode.source.note("no instruction", message)
    columns = filter(None, [*mapping.state_column, mapping.joints_column])
    whole = episode.whole if isinstance(episode, TrimmedEpisode) else episode
    numbers = bytes_fingerprint(*(whole.column(name).tobytes() for name in columns))
    source = fingerprint([text, numbers, *(whole.camera_fingerprint(camera) for camera in mapping.cameras)])

    saved: dict[str, Any] = {}
    with contextlib.suppress(DatasetError):
        saved = entry.read_annotation()
    if not _same_source(saved, source, states):
        raise ChangedSourceError(
            f"{entry.annotation} was made from other data than {episode} holds now, and was left as it is.",
            f"Use another --output-dir or --name, or delete it and {entry.latent_path(0).parent}.",
        )
    ours = SOURCE_KEY in saved
    had_videos = ours and bool(saved.get("videos"))
    videos = settings.videos or had_videos
    if saved.get(TRIM_KEY) != (trim := job.trim and list(job.trim)):
        # Files of the other trim may be just as long, and would pass for this one's.
        for view in VIEWS:
            entry.latent_path(view).unlink(missing_ok=True)
            entry.video_path(view).unlink(missing_ok=True)
        entry.annotation.unlink(missing_ok=True)
    annotation = make_annotation(entry, text, states, joints, settings.rows_per_frame, videos=videos)
    annotation |= {SOURCE_KEY: source, **({TRIM_KEY: trim} if trim else {})}
    return PendingEpisode(
        job,
        annotation,
        unchanged=saved == annotation,
        missing_latents=[view for view in VIEWS if not ((ours or legacy) and _has_latents(entry, view, len(states)))],
        missing_videos=[
            view for view in (VIEWS if videos else ()) if not (had_videos and _has_video(entry, view, len(states)))
        ],
    )


def write_episode(pending: PendingEpisode, scaling_factor: float, seed: int) -> None:
    entry = pending.job.entry
    if not all(moments.finite for moments in pending.moments.values()):
        raise DatasetError("The VAE gave NaN or infinite latents.", "Check the weights at --svd-path.")
    for view in pending.missing_latents:
        values = blank_latents(pending.length)  # assigning this also frees the previous view's latents
        if view in pending.moments:
            values = torch.from_numpy(sample_latents(pending.moments.pop(view), scaling_factor, seed, entry.id, view))
        write_latents(entry.latent_path(view), values)
    if not pending.unchanged:
        write_json(entry.annotation, pending.annotation, indent=None)


def discard_episode(entry: Entry) -> None:
    """Remove the videos that an episode had written before it failed."""
    if not entry.annotation.exists():
        for view in VIEWS:
            entry.video_path(view).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            entry.video_path(0).parent.rmdir()


def _same_source(saved: dict[str, Any], source: str, states: np.ndarray) -> bool:
    """Whether the annotation `saved` came from this source. The older script's have no digest, only states."""
    if SOURCE_KEY in saved:
        return saved[SOURCE_KEY] == source
    try:
        old = np.array(saved["states"], np.float64)
    except (KeyError, TypeError, ValueError):
        return True  # absent or damaged, so there is nothing to contradict
    return old.shape == states.shape and np.allclose(old, states, atol=1e-5)


def _has_latents(entry: Entry, view: int, frames: int) -> bool:
    try:
        read_latents(entry.latent_path(view), frames)
    except DatasetError:
        return False
    return True


def _has_video(entry: Entry, view: int, frames: int) -> bool:
    try:
        return len(video_index(entry.video_path(view))) == frames
    except DatasetError:
        return False
