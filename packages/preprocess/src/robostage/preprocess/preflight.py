"""Checks that stop a run before it writes anything that would be silently wrong."""

from collections.abc import Sequence

import numpy as np

from robostage.core.errors import DatasetError, SettingsError, abridge
from robostage.preprocess.encoding.encoder import Encoder
from robostage.preprocess.encoding.vae import split_moments
from robostage.preprocess.latents import read_latents
from robostage.preprocess.layout import VIEWS, Entry
from robostage.preprocess.reading.mapping import EPISODES_TO_TRY
from robostage.preprocess.reading.suites import Job
from robostage.preprocess.settings import PreprocessSettings
from robostage.preprocess.writing.pending import ChangedSourceError, prepare_episode

# Beyond their sampling noise, the older script's latents may differ by this share of their norm, as on another GPU.
_LEGACY_TOLERANCE = 0.05


def check_same_source(jobs: Sequence[Job], settings: PreprocessSettings) -> None:
    """Refuse to add to a suite that was begun from another dataset of the same name."""
    for job in [job for job in jobs if job.entry.annotation.exists()][:EPISODES_TO_TRY]:
        try:
            prepare_episode(job, job.open(), settings, legacy=False)
            return
        except ChangedSourceError:
            raise
        except DatasetError:
            continue


def check_splits(jobs: Sequence[Job], present: Sequence[Entry]) -> None:
    """Refuse to put an episode into one split while the output has it in the other."""
    planned = {job.entry.id: job.entry.split for job in jobs if job.split_is_known}
    moved = [
        f"{old.id}: was {old.split}, now {planned[old.id]}"
        for old in present
        if planned.get(old.id, old.split) != old.split
    ]
    if moved:
        raise SettingsError(
            f"{present[0].root} was made with another --val-ratio, or from another number of episodes:{abridge(moved)}",
            "Use the same ratio again, or another --output-dir. The older script's ratio of 0 held out one episode, "
            "as 0.00001 does here.",
        )


def check_legacy_latents(jobs: Sequence[Job], encoder: Encoder, scaling_factor: float) -> None:
    """Refuse to complete a suite that the older preprocess_libero.py began, unless this run gives its latents.

    That script recorded no settings, so one frame of each camera is encoded and compared.
    """
    mapping = jobs[0].suite.mapping
    refusal = f"{jobs[0].entry.root} holds episodes of {jobs[0].suite.name} from the older script, made with other"
    remedy = "Use that script's VAE and the default cameras, crop and stride, or another --output-dir."
    if mapping.frame_stride != 1 or mapping.gripper_range is not None:
        raise SettingsError(f"{refusal} settings: it kept every frame and had no preset.", remedy)
    for view in VIEWS:
        for job in jobs:
            path = job.entry.latent_path(view)
            try:
                old = read_latents(path)[:1].float().numpy() / scaling_factor
                frame = next(mapping.frames(job.open(), view, 1)) if view in mapping.views else None
            except DatasetError:
                continue
            if frame is None and old.any():
                raise SettingsError(
                    f"{refusal} settings: {path} has pictures, and this run has no camera there.", remedy
                )
            if frame is not None and not _could_be_sampled(old, encoder.encode(frame)):
                raise SettingsError(
                    f"{refusal} settings or data: {path} is not what this VAE makes of camera {mapping.views[view]!r}.",
                    remedy,
                )
            break


def _could_be_sampled(latents: np.ndarray, moments: np.ndarray) -> bool:
    mean, deviation = split_moments(moments)
    allowed = 1.5 * np.linalg.norm(deviation) + _LEGACY_TOLERANCE * np.linalg.norm(mean)
    return bool(np.linalg.norm(latents - mean) <= allowed)
