"""One start at each speed, side by side in a single video so that the panes cannot drift apart."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robostage.core.files import atomic_file
from robostage.core.robot.speeds import Auto, Speed, spell_speed
from robostage.core.video import iter_video, write_video
from robostage.train.evaluation.results import VIDEO_FPS, Evaluation, video_path
from robostage.train.evaluation.scores import Outcome

_MAX_COLUMNS = 7
_CAPTION_HEIGHT = 26
_GAP = 4
_FLICKER = 14  # of 255; a smaller change of a pixel is taken for compression noise
_SECONDS_HELD_AT_END = 1.5
_PLAYING, _SUCCEEDED, _FAILED = "#1c2430", "#1a7f37", "#b42318"


def outcomes_with_video(evaluation: Evaluation, task: str, speeds: Collection[Speed] | None) -> list[Outcome]:
    """The episodes of the first start that has videos at the most speeds, whether it went well or not."""
    by_start: dict[int, list[Outcome]] = {}
    for one in evaluation.outcomes:
        wanted = one.task == task and one.crash is None and _is_among(one.speed, speeds)
        if wanted and video_path(evaluation.path, task, one.start, one.speed).exists():
            by_start.setdefault(one.start, []).append(one)
    return max((by_start[start] for start in sorted(by_start)), key=len, default=[])


def _is_among(speed: Speed, speeds: Collection[Speed] | None) -> bool:
    return speeds is None or speed in speeds or (isinstance(speed, Auto) and Auto() in speeds)


def write_clip(path: Path, evaluation: Evaluation, outcomes: Sequence[Outcome], *, gif: bool) -> None:
    """Write the episodes' videos as one MP4 in real time, and beside it a GIF if asked."""
    videos = [list(iter_video(video_path(evaluation.path, one.task, one.start, one.speed))) for one in outcomes]
    rate = evaluation.rate
    write_video(path, map(np.asarray, _pictures(videos, outcomes, rate)), VIDEO_FPS, crf=26)
    if gif:
        _write_gif(path.with_suffix(".gif"), [np.asarray(picture) for picture in _pictures(videos, outcomes, rate)])


def _write_gif(path: Path, frames: Sequence[np.ndarray]) -> None:
    """A GIF stores only the pixels that change, so one palette and ignoring compression noise keep it small."""
    samples = np.concatenate([frames[0], frames[len(frames) // 2], frames[-1]])
    palette = Image.fromarray(samples).quantize(255, Image.Quantize.FASTOCTREE, kmeans=3)
    shown, pictures = frames[0], []
    for frame in frames:
        moved = np.abs(frame.astype(np.int16) - shown).max(axis=2, keepdims=True) > _FLICKER
        shown = np.where(moved, frame, shown)
        pictures.append(Image.fromarray(shown).quantize(palette=palette, dither=Image.Dither.NONE))
    with atomic_file(path) as partial:
        pictures[0].save(partial, save_all=True, append_images=pictures[1:], duration=1000 / VIDEO_FPS, loop=0)


def _pictures(
    videos: Sequence[Sequence[np.ndarray]], outcomes: Sequence[Outcome], rate: float
) -> Iterator[Image.Image]:
    rows = math.ceil(len(videos) / _MAX_COLUMNS)
    columns = math.ceil(len(videos) / rows)
    height, width = videos[0][0].shape[:2]
    across, down = width + _GAP, height + _CAPTION_HEIGHT + _GAP
    font = ImageFont.load_default(size=15)
    picture = Image.new("RGB", (columns * across - _GAP, rows * down - _GAP), "white")
    draw = ImageDraw.Draw(picture)
    for tick in range(max(map(len, videos)) + round(_SECONDS_HELD_AT_END * VIDEO_FPS)):
        for place, (frames, outcome) in enumerate(zip(videos, outcomes, strict=True)):
            if tick >= len(frames):
                continue  # its last frame stays
            left, top = place % columns * across, place // columns * down
            caption, colour = _caption(outcome, rate, ended=tick == len(frames) - 1)
            picture.paste(Image.fromarray(frames[tick]), (left, top + _CAPTION_HEIGHT))
            draw.rectangle((left, top, left + width - 1, top + _CAPTION_HEIGHT - 1), fill=colour)
            draw.text((left + 6, top + 4), caption, fill="white", font=font)
        yield picture.copy()


def _caption(outcome: Outcome, rate: float, *, ended: bool) -> tuple[str, str]:
    speed, seconds = spell_speed(outcome.speed).replace(" up to ", " <= "), outcome.steps / rate
    if not ended:
        return speed, _PLAYING
    return (f"{speed}: done in {seconds:.1f} s", _SUCCEEDED) if outcome.success else (f"{speed}: failed", _FAILED)
