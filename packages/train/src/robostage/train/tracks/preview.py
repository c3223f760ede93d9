"""A picture of one episode's labels, in which a wrong calibration shows at a glance."""

from pathlib import Path

import cv2
import numpy as np

from robostage.core.episodes import Episode
from robostage.core.files import atomic_file
from robostage.train.tracks import columns
from robostage.train.tracks.labels import Labels

_FRAMES = 6
_WIDTH = 256
_GRIPPER_COLOUR, _GRID_COLOUR = (0, 255, 60), (255, 0, 255)


def write_preview(path: Path, episode: Episode, agent: str | None, wrist: str, labels: Labels) -> None:
    steps = np.linspace(0, episode.length - 1, _FRAMES, endpoint=False).astype(int)
    views = [(agent, columns.AGENT_GRIPPER_POINTS), (wrist, columns.WRIST_POINTS)]
    strips = [
        np.hstack([_draw(frame, labels, step, shown) for step, frame in zip(steps, frames, strict=True)])
        for camera, shown in views
        if camera is not None
        for frames in [episode.frames(camera, steps)]
    ]
    with atomic_file(path) as partial:
        partial.write_bytes(cv2.imencode(".png", np.vstack(strips)[..., ::-1])[1].tobytes())


def _draw(frame: np.ndarray, labels: Labels, step: int, shown: slice) -> np.ndarray:
    size = (_WIDTH, max(1, round(_WIDTH * frame.shape[0] / frame.shape[1])))
    picture, rows = cv2.resize(frame, size), slice(columns.PUBLISHED_WINDOW)
    for point in range(columns.NUM_POINTS)[shown]:
        if labels.visible[step, 0, point]:
            path = (labels.points[step, rows, point][labels.visible[step, rows, point]] * size).astype(np.int32)
            colour = _GRID_COLOUR if point in range(columns.NUM_POINTS)[columns.WRIST_GRID_POINTS] else _GRIPPER_COLOUR
            cv2.polylines(picture, [path], False, colour, 1, cv2.LINE_AA)
            cv2.circle(picture, path[0].tolist(), 2, colour, -1, cv2.LINE_AA)
    return picture
