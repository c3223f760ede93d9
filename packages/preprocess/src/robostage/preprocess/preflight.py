"""Checks that stop a run before it writes anything that would be silently wrong."""

from collections.abc import Sequence

import numpy as np

from robostage.core.errors import DatasetError, SettingsError, abridge
from robostage.core.progress import say
from robostage.preprocess.drafts import ChangedSourceError, draft_episode
from robostage.preprocess.encoder import Encoder
from robostage.preprocess.layout import VIEWS, Entry, read_latents
from robostage.preprocess.settings import PreprocessSettings
from robostage.preprocess.states import holds_quaternions
from robostage.preprocess.suites import Job
from robostage.preprocess.vae import split_moments

# Old latents may be off by this share of their size, on top of their noise, for half precision or another GPU.
_ADOPTION_TOLERANCE = 0.05
_EPISODES_TO_TRY = 5


def check_first_episode(jobs: Sequence[Job], settings: PreprocessSettings) -> None:
    """Look in one suite's first readable episode for what its column names cannot show."""
    for job in jobs[:_EPISODES_TO_TRY]:
        try:
            episode = job.open()
            raw, task = job.suite.recipe.raw_state(episode), episode.task
        except DatasetError:
            continue
        if settings.rotation is None and holds_quaternions(raw):
            raise SettingsError(
                f"The state of {job.suite.source.path} seems to hold a quaternion, not an axis-angle and two fingers.",
                "Give --rotation quaternion (in the order x, y, z, w; reorder with --state-dims), or --rotation "
                "axis-angle if it does not.",
            )
        if not (task or settings.instruction):
            say(f"Note: {episode} has no instruction, so its text is empty. --instruction gives one to all such.")
        return


def check_same_source(jobs: Sequence[Job], settings: PreprocessSettings) -> None:
    """Refuse to add to a suite that was begun from another dataset of the same name."""
    for job in [job for job in jobs if job.entry.annotation.exists()][:_EPISODES_TO_TRY]:
        try:
            draft_episode(job, job.open(), settings, adopted=False)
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


def check_old_latents(jobs: Sequence[Job], encoder: Encoder, scaling_factor: float) -> None:
    """Refuse to complete a suite that the older script began, unless this run would give the same latents.

    That script recorded no settings, so one frame of each camera is encoded and compared.
    """
    recipe = jobs[0].suite.recipe
    refusal = f"{jobs[0].entry.root} holds episodes of {jobs[0].suite.name} from the older script, made with other"
    remedy = "Use that script's VAE and the default cameras, crop and stride, or another --output-dir."
    if recipe.frame_stride != 1 or recipe.gripper_range is not None:
        raise SettingsError(f"{refusal} settings: it kept every frame and had no preset.", remedy)
    for view in VIEWS:
        for job in jobs:
            path = job.entry.root / job.entry.latent_name(view)
            try:
                old = read_latents(path)[:1].float().numpy() / scaling_factor
                frame = next(recipe.frames(job.open(), view, 1)) if view in recipe.views else None
            except DatasetError:
                continue
            if frame is None and old.any():
                raise SettingsError(
                    f"{refusal} settings: {path} has pictures, and this run has no camera there.", remedy
                )
            if frame is not None and not _could_be_sampled(old, encoder.encode(frame)):
                raise SettingsError(
                    f"{refusal} settings or data: {path} is not what this VAE makes of camera {recipe.views[view]!r}.",
                    remedy,
                )
            break


def _could_be_sampled(latents: np.ndarray, moments: np.ndarray) -> bool:
    mean, deviation = split_moments(moments)
    allowed = 1.5 * np.linalg.norm(deviation) + _ADOPTION_TOLERANCE * np.linalg.norm(mean)
    return bool(np.linalg.norm(latents - mean) <= allowed)
