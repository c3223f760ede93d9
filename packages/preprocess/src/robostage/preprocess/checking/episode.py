"""Checking one episode of a Ctrl-World dataset against what Ctrl-World's loader will do with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.video import video_index
from robostage.preprocess.latents import read_latents
from robostage.preprocess.layout import FUTURE_FRAMES, GRIPPER, JOINT_POSITION, JOINT_ROWS_PER_FRAME, POSE, VIEWS, Entry


@dataclass(frozen=True)
class Finding:
    """A fault that breaks or spoils training or, if not `fatal`, something to know. `rule` names its kind."""

    rule: str
    detail: str
    fatal: bool = True

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"


@dataclass
class EpisodeCheck:
    findings: list[Finding] = field(default_factory=list)
    frames: int | None = None
    states: np.ndarray | None = None  # (frames, action_dim), as the loader pairs them with the frames

    def fail(self, rule: str, detail: str) -> None:
        self.findings.append(Finding(rule, detail))

    @contextmanager
    def under(self, rule: str) -> Iterator[None]:
        """A `DatasetError` ends the block, and is recorded as a failure of `rule`."""
        try:
            yield
        except DatasetError as error:
            self.fail(rule, error.problem)


def finite_rows(holder: dict[str, Any], key: str, shape: tuple[int, ...], where: Path) -> np.ndarray:
    """`holder[key]` as finite rows of `shape`."""
    if key not in holder:
        raise DatasetError(f"{where} has no {key!r}.")
    try:
        values = np.array(holder[key])
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "biuf" or not values.ndim or not len(values) or values.shape[1:] != shape:
        wanted = f"rows of {shape[0]} numbers" if shape else "a flat list of numbers"
        raise DatasetError(f"In {where}, {key!r} is not {wanted}.")
    if not np.isfinite(values).all():
        raise DatasetError(f"In {where}, {key!r} holds NaN or infinite values.")
    return values.astype(np.float64)


def pose_rows(annotation: dict[str, Any], width: int, where: Path) -> np.ndarray:
    """The (R, width) rows from which the loader takes its conditioning."""
    pose, gripper = finite_rows(annotation, POSE, (width - 1,), where), finite_rows(annotation, GRIPPER, (), where)
    if len(pose) != len(gripper):
        raise DatasetError(f"{where} has {len(pose)} rows of pose and {len(gripper)} of gripper.")
    return np.column_stack([pose, gripper])


def implied_width(entry: Entry) -> int | None:
    """How many numbers the loader would take from the episode's first row."""
    try:
        return len(entry.read_annotation()[POSE][0]) + 1
    except (DatasetError, LookupError, TypeError):
        return None


def implied_down_sample(entry: Entry, width: int) -> int | None:
    """The episode's pose rows a frame, where it is long enough to tell."""
    try:
        annotation = entry.read_annotation()
        rows, frames = len(pose_rows(annotation, width, entry.annotation)), int(annotation["video_length"])
    except (DatasetError, KeyError, TypeError, ValueError):
        return None
    return max(1, (rows - 1) // (frames - 1)) if frames > FUTURE_FRAMES else None


def view_paths(entry: Entry, annotation: dict[str, Any], key: str) -> list[Path]:
    """The three files that `latent_videos` or `videos` names."""
    try:
        paths = [entry.root / annotation[key][view][f"{key[:-1]}_path"] for view in VIEWS]
    except (KeyError, IndexError, TypeError) as error:
        raise DatasetError(f"In {entry.annotation}, {key!r} does not name a file for each of three views.") from error
    # Ctrl-World's loader falls back to latent_videos_svd, which its authors' own data uses.
    others = [Path(str(path).replace("latent_videos", "latent_videos_svd")) for path in paths]
    return [other if not path.exists() and other.exists() else path for path, other in zip(paths, others, strict=True)]


def check_episode(entry: Entry, starts: list[int], down_sample: int, width: int) -> EpisodeCheck:
    """Check an episode whose samples start at the frames `starts`."""
    result = EpisodeCheck()
    with result.under("files"):
        annotation = entry.read_annotation()
        texts = annotation.get("texts")
        if not (isinstance(texts, list) and texts and isinstance(texts[0], str)):
            result.fail("annotations", f"In {entry.annotation}, 'texts' is not a list of text.")
        with result.under("annotations"):
            _check_latents(entry, annotation, result)
        if result.frames is not None:
            _check_reach(entry, annotation, result.frames, starts, result)
            with result.under("annotations"):
                _check_alignment(entry, annotation, result.frames, down_sample, width, result)
            with result.under("rollout inputs"):
                _check_rollout_inputs(entry, annotation, result.frames, result)
    return result


def _check_latents(entry: Entry, annotation: dict[str, Any], result: EpisodeCheck) -> None:
    lengths, seen = [], False
    for path in view_paths(entry, annotation, "latent_videos"):
        with result.under("latents"):
            latents = read_latents(path)
            lengths.append(len(latents))
            seen = seen or bool(latents.any())
    if not lengths:
        return
    result.frames = lengths[0]
    stated = annotation.get("video_length", lengths[0])
    if any(length != stated for length in lengths):
        detail = f"{entry.annotation} has a video_length of {stated}, and its views have {lengths} frames."
        result.fail("latents", detail)
    if len(lengths) == len(VIEWS) and not seen:
        result.fail("latents", f"Every view of {entry.annotation} is all zeros.")


def _check_reach(
    entry: Entry, annotation: dict[str, Any], frames: int, starts: list[int], result: EpisodeCheck
) -> None:
    if outside := [start for start in starts if not 0 <= start < frames]:
        detail = f"A sample of {entry.annotation} starts at frame {outside[0]}, and it has {frames} frames."
        result.fail("samples", detail)
    joints = annotation.get(JOINT_POSITION)
    if not isinstance(joints, list):
        detail = f"{entry.annotation} has no {JOINT_POSITION!r}, by whose length the loader clips frames."
        result.fail("annotations", detail)
        return
    last = (len(joints) - 1) // JOINT_ROWS_PER_FRAME
    if last != frames - 1:
        frozen = sum(start >= last for start in starts)
        effect = (
            f"never reaches the later ones, and {frozen} of {len(starts)} samples get a frozen future"
            if last < frames - 1
            else "asks for frames and poses past the end"
        )
        detail = (
            f"{entry.annotation} has {len(joints)} rows of joint_position, where {frames} frames need "
            f"{JOINT_ROWS_PER_FRAME * (frames - 1) + 1}. The loader clips at frame {last}, so it {effect}."
        )
        result.fail("reachable frames", detail)


def _check_alignment(
    entry: Entry, annotation: dict[str, Any], frames: int, down_sample: int, width: int, result: EpisodeCheck
) -> None:
    rows = pose_rows(annotation, width, entry.annotation)
    states = finite_rows(annotation, "states", (width,), entry.annotation) if "states" in annotation else None
    paired = rows[::down_sample]
    if len(paired) != frames:
        detail = (
            f"{entry.annotation} has {len(rows)} pose rows for {frames} frames; "
            f"down_sample = {down_sample} needs {down_sample * (frames - 1) + 1}."
        )
    elif states is not None and len(states) != frames:
        detail = f"{entry.annotation} has {len(states)} states for {frames} frames."
    elif states is not None and len(wrong := np.flatnonzero(~np.isclose(paired, states, atol=1e-5).all(axis=1))):
        detail = (
            f"In {entry.annotation}, with down_sample = {down_sample}, {len(wrong)} of {frames} frames get a pose "
            f"that is not their state, first frame {wrong[0]}."
        )
    else:
        result.states = paired
        return
    result.fail("alignment", detail)


def _check_rollout_inputs(entry: Entry, annotation: dict[str, Any], frames: int, result: EpisodeCheck) -> None:
    """Training reads neither joints nor videos, so they may be absent. If they are there, they must be right."""
    if annotation.get("videos") and "joints" not in annotation:
        detail = f"{entry.annotation} has no 'joints', which the replay script reads. A rerun of preprocess adds them."
        result.findings.append(Finding("rollout inputs", detail, fatal=False))
    if "joints" in annotation and len(finite_rows(annotation, "joints", (8,), entry.annotation)) != frames:
        raise DatasetError(f"{entry.annotation} has {len(annotation['joints'])} rows of joints for {frames} frames.")
    for path in view_paths(entry, annotation, "videos") if annotation.get("videos") else ():
        if (length := len(video_index(path))) != frames:
            raise DatasetError(f"{path} has {length} frames, not {frames}.")
