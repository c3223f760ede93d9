"""One episode on its way to the output: what is there already, what must be made, and writing it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.core.files import write_json
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.core.video import video_index
from robostage.preprocess.layout import (
    LATENT_SHAPE,
    VIEWS,
    Entry,
    blank_latents,
    make_annotation,
    read_latents,
    write_latents,
)
from robostage.preprocess.settings import PreprocessSettings
from robostage.preprocess.suites import Job
from robostage.preprocess.vae import sample_latents

# The annotation is written last, so with this key it marks an episode as finished, and says from what.
SOURCE_KEY = "source_fingerprint"


class ChangedSourceError(DatasetError):
    """The output has an episode under this id already, made from other data."""


@dataclass(eq=False)
class Draft:
    job: Job
    annotation: dict[str, Any]
    unchanged: bool  # whether the annotation on disk is this one
    missing_latents: list[int]
    missing_videos: list[int]
    moments: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.annotation["video_length"]

    @property
    def finished(self) -> bool:
        return self.unchanged and not self.missing_latents and not self.missing_videos

    @property
    def views_to_encode(self) -> list[int]:
        return [view for view in self.job.suite.recipe.views if view in self.missing_latents]

    def store(self, view: int, start: int, moments: np.ndarray) -> None:
        if view not in self.moments:
            self.moments[view] = np.empty((self.length, 2 * LATENT_SHAPE[0], *LATENT_SHAPE[1:]), np.float32)
        self.moments[view][start : start + len(moments)] = moments


def draft_episode(job: Job, episode: Episode, settings: PreprocessSettings, *, adopted: bool) -> Draft:
    """Read the episode's columns, and compare them with the output. Decodes no pixels.

    `adopted` says that the older script wrote this suite, so its latents count even with no annotation of ours.
    """
    recipe, entry = job.suite.recipe, job.entry
    if missing := episode.missing_files(recipe.cameras):
        raise DatasetError(f"Missing: {', '.join(map(str, missing))}.", "Finish the download, or use --episodes.")
    states, joints, text = recipe.states(episode), recipe.joints(episode), episode.task or recipe.instruction
    numbers = bytes_fingerprint(*(episode.column(name).tobytes() for name in _columns(job)))
    source = fingerprint([text, numbers, *(episode.camera_fingerprint(camera) for camera in recipe.cameras)])

    saved: dict[str, Any] = {}
    with contextlib.suppress(DatasetError):
        saved = entry.read_annotation()
    if not _same_source(saved, source, states):
        raise ChangedSourceError(
            f"{entry.annotation} was made from other data than {episode} holds now, and was left as it is.",
            f"Use another --output-dir or --name, or delete it and {entry.latent_folder}.",
        )
    ours = SOURCE_KEY in saved
    filmed = ours and bool(saved.get("videos"))
    videos = settings.videos or filmed
    annotation = make_annotation(entry, text, states, joints, settings.rows_per_frame, videos=videos)
    annotation[SOURCE_KEY] = source
    return Draft(
        job,
        annotation,
        unchanged=saved == annotation,
        missing_latents=[view for view in VIEWS if not ((ours or adopted) and _has_latents(entry, view, len(states)))],
        missing_videos=[
            view for view in (VIEWS if videos else ()) if not (filmed and _has_video(entry, view, len(states)))
        ],
    )


def write_episode(draft: Draft, scaling_factor: float, seed: int) -> None:
    entry = draft.job.entry
    latents = {
        view: sample_latents(moments, scaling_factor, seed, entry.id, view) for view, moments in draft.moments.items()
    }
    if not all(np.isfinite(values).all() for values in latents.values()):
        raise DatasetError("The VAE gave NaN or infinite latents.", "Check the weights at --svd-path.")
    for view in draft.missing_latents:
        values = torch.from_numpy(latents[view]) if view in latents else blank_latents(draft.length)
        write_latents(entry.root / entry.latent_name(view), values)
    if not draft.unchanged:
        write_json(entry.annotation, draft.annotation, indent=None)


def discard_episode(entry: Entry) -> None:
    """Remove the videos that an episode had written before it failed."""
    if not entry.annotation.exists():
        for view in VIEWS:
            (entry.root / entry.video_name(view)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (entry.root / entry.video_name(0)).parent.rmdir()


def _columns(job: Job) -> list[str]:
    recipe = job.suite.recipe
    return [*recipe.state_column, *([recipe.joints_column] if recipe.joints_column else [])]


def _same_source(saved: dict[str, Any], source: str, states: np.ndarray) -> bool:
    if SOURCE_KEY in saved:
        return saved[SOURCE_KEY] == source
    try:
        old = np.array(saved["states"], np.float64)
    except (KeyError, TypeError, ValueError):
        return True  # absent or damaged, so there is nothing to contradict
    return old.shape == states.shape and np.allclose(old, states, atol=1e-5)


def _has_latents(entry: Entry, view: int, frames: int) -> bool:
    try:
        read_latents(entry.root / entry.latent_name(view), frames)
    except DatasetError:
        return False
    return True


def _has_video(entry: Entry, view: int, frames: int) -> bool:
    try:
        return len(video_index(entry.root / entry.video_name(view))) == frames
    except DatasetError:
        return False
