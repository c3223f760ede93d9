"""An episode as the page plays and plots it.

Frames travel as JPEG sheets and not as video, so every format and codec plays, and all cameras show the same step.
"""

from typing import Any

import cv2
import numpy as np

from robostage.core.checks.sampling import frames_of
from robostage.core.episodes import Episode, evenly_spread

SHEET_FRAMES = 24
_LONGEST_SIDE = 480
_QUALITY = 85
_MOST_POINTS, _MOST_PLOTS = 1200, 64


def sheet(episode: Episode, camera: str, number: int) -> bytes:
    """The frames from `number * SHEET_FRAMES` on, one below the other."""
    numbers = list(range(number * SHEET_FRAMES, min((number + 1) * SHEET_FRAMES, episode.length)))
    frames: list[np.ndarray] = []
    for frame in frames_of(episode, camera, numbers):
        scale = min(_LONGEST_SIDE / max(frame.shape[:2]), 1)
        height, width = frames[0].shape[:2] if frames else (max(round(side * scale), 1) for side in frame.shape[:2])
        frames.append(cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA))
    pixels = cv2.cvtColor(np.concatenate(frames), cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes()


def points(values: np.ndarray) -> list[float | None]:
    """Few enough to draw. Each stretch gives its value furthest from the usual one, so that a spike stays in view."""
    values = values.astype(np.float64)
    if len(values) > _MOST_POINTS:
        parts = np.split(values, evenly_spread(len(values), _MOST_POINTS + 1)[1:-1])
        values = np.array([part[np.abs(part - np.median(part)).argmax()] for part in parts])
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values.tolist()]


def plots(episode: Episode, state: str | None, action: str | None) -> list[dict[str, Any]]:
    """Each number of the action beside the state's of the same name, or else of the same place."""
    states, actions = (_named_numbers(episode, column) for column in (state, action))
    by_place = {} if states.keys() & actions.keys() else dict(zip(actions, states, strict=False))
    found = []
    for name, values in actions.items():
        other = by_place.get(name, name)
        title = name if other == name else f"{name}, {other}"
        found.append(
            {"name": title, "action": points(values), "state": points(states.pop(other)) if other in states else None}
        )
    found += [{"name": name, "action": None, "state": points(values)} for name, values in states.items()]
    return found[:_MOST_PLOTS]


def _named_numbers(episode: Episode, column: str | None) -> dict[str, np.ndarray]:
    if column is None:
        return {}
    values = episode.column(column).reshape(episode.length, -1).T[:_MOST_PLOTS]
    names = episode.source.names.get(column, ())
    if len(set(names)) < len(values):
        names = tuple(f"{column.removeprefix('observation.')} {place}" for place in range(len(values)))
    return dict(zip(names, values, strict=False))
