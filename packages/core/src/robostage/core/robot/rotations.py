"""Absolute rotations: finding them among an action's numbers, and moving between two of them the short way."""

import warnings
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from robostage.core.robot.parts import ActionPart

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

_TURN = 2 * np.pi
_UNIT_TOLERANCE = 1e-3
# A jump is a wrap only if what remains of it, as a rotation, is a step that a robot could take.
_LARGEST_STEP = 0.1 * _TURN
_WRAP = 1 - _LARGEST_STEP / _TURN
_ROWS, _INTERLEAVED = (0, 1, 2, 3, 4, 5), (0, 2, 4, 1, 3, 5)


def between(part: ActionPart, first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The rotations `share` of the way along the shortest arc, each written like the nearer of its two ends."""
    first, second, share = first * _to_radians(part), second * _to_radians(part), share[:, None]
    nearer = np.where(share < 0.5, first, second)
    if part.kind == "angle":
        result = nearer + _wrapped(first + share * _wrapped(second - first) - nearer)
    else:
        start = _read(part, first)
        arc = (start.inv() * _read(part, second)).as_rotvec()
        result = _written_like(part, start * _rotation().from_rotvec(share * arc), nearer)
    if part.kind in ("angle", "euler"):
        result = _within_range(result, first, second)
    return result / _to_radians(part)


def distances(part: ActionPart, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The angle between each pair of rotations, as (N, 1) in the part's unit. Plain angles keep their columns."""
    first, second = first * _to_radians(part), second * _to_radians(part)
    if part.kind == "angle":
        return np.abs(_wrapped(second - first)) / _to_radians(part)
    return (_read(part, first).inv() * _read(part, second)).magnitude()[:, None] / _to_radians(part)


def find_rotations(values: np.ndarray, columns: Collection[int]) -> list[ActionPart]:
    """The absolute rotations that the numbers alone give away: unit quaternions, 6-D, and axis-angles that flip."""
    taken: set[int] = set()
    found = []
    candidates = [*_unit_forms(values, columns), *_flipping_vectors(values, columns)]
    for _, part in sorted(candidates, key=lambda each: (-len(each[1].columns), each[0])):
        if taken.isdisjoint(part.columns):
            taken.update(part.columns)
            found.append(part)
    return found


def find_wrapping_angles(
    values: np.ndarray, columns: Collection[int], rows: np.ndarray | None = None
) -> list[ActionPart]:
    """Each column that stays within one turn and jumps from one end of it to the other, after any of `rows`."""
    found = []
    for column in columns:
        angles = values[:, column].astype(np.float64)
        jumps = np.abs(np.diff(angles))[slice(None) if rows is None else rows]
        for degrees, turn in ((False, _TURN), (True, 360.0)):
            if jumps.max(initial=0) > _WRAP * turn and max(np.ptp(angles), angles.max()) < 1.01 * turn:
                found.append(ActionPart("angle", "angle", (column,), degrees))
                break
        else:
            if rows is not None and (own := _own_turn(angles, jumps)):
                found.append(ActionPart("angle", "angle", (column,), turn=own))
    return found


def _own_turn(angles: np.ndarray, jumps: np.ndarray) -> float | None:
    """The whole turn of an angle in some other unit, such as a servo's counts, if it clearly wraps."""
    span, wraps = np.ptp(angles), np.flatnonzero(jumps > _WRAP * np.ptp(angles))
    others = np.delete(jumps, wraps)
    is_smooth = len(wraps) < len(others) and 0 < np.median(others) <= others.max() < (1 - _WRAP) * span
    # A sensor that drops out for one reading jumps straight back.
    is_wrap = len(wraps) and np.diff(wraps).min(initial=2) > 1
    if not (is_smooth and is_wrap and min(abs(angles.min()), abs(angles.min() + angles.max())) < (1 - _WRAP) * span):
        return None
    # The steps on either side of a wrap tell how much of a turn the jump itself left out.
    beside = jumps[(wraps[:, None] + [-1, 1]).clip(0, len(jumps) - 1)].min(axis=1)
    return float(f"{max(np.median(jumps[wraps] + beside), span * 1.001):.4g}")


def _windows(columns: Collection[int], width: int) -> Iterator[list[int]]:
    for first in columns:
        if all(column in columns for column in range(first, first + width)):
            yield list(range(first, first + width))


def _unit_forms(values: np.ndarray, columns: Collection[int]) -> Iterator[tuple[float, ActionPart]]:
    def length_error(vectors: np.ndarray) -> float:
        return float(np.abs(np.linalg.norm(vectors, axis=1) - 1).max())

    moves = np.ptp(values, axis=0) > 0
    for window in _windows(columns, 4):
        # One moving column beside three still ones is a gripper of -1 and +1.
        if moves[window].sum() > 1 and (error := length_error(values[:, window])) < _UNIT_TOLERANCE:
            yield error, ActionPart("rotation", "quaternion", tuple(window))
    for window in _windows(columns, 6):
        for layout in (_ROWS, _INTERLEAVED) if moves[window].sum() > 1 else ():
            ordered = [window[place] for place in layout]
            x, y = values[:, ordered[:3]], values[:, ordered[3:]]
            error = max(length_error(x), length_error(y), float(np.abs((x * y).sum(axis=1)).max()))
            if error < _UNIT_TOLERANCE:
                yield error, ActionPart("rotation", "rotation_6d", tuple(ordered))


def _flipping_vectors(values: np.ndarray, columns: Collection[int]) -> Iterator[tuple[float, ActionPart]]:
    for window in _windows(columns, 3):
        for degrees in (False, True):
            part = ActionPart("rotation", "axis_angle", tuple(window), degrees)
            vectors = values[:, window] * _to_radians(part)
            near_half_turn = np.abs(np.linalg.norm(vectors, axis=1) - np.pi) < _LARGEST_STEP
            jumps = np.linalg.norm(np.diff(vectors, axis=0), axis=1) > np.pi
            flips = np.flatnonzero(jumps & near_half_turn[:-1] & near_half_turn[1:])
            if not len(flips) or 2 * len(flips) < jumps.sum():
                continue
            before, after = vectors[flips], vectors[flips + 1]
            step = float(np.median((_read(part, before).inv() * _read(part, after)).magnitude()))
            # Euler angles with a roll near 180 degrees jump likewise, but their other two keep their signs.
            if step < _LARGEST_STEP and step <= np.median(np.linalg.norm(_wrapped(after - before), axis=1)) + 1e-6:
                yield step, part


def _rotation() -> "type[Rotation]":
    from scipy.spatial.transform import Rotation  # slow to import, and most data has no absolute rotation

    return Rotation


def _to_radians(part: ActionPart) -> float:
    return _TURN / part.turn if part.turn else np.pi / 180 if part.degrees else 1.0


def _wrapped(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % _TURN - np.pi


def _read(part: ActionPart, values: np.ndarray) -> "Rotation":
    if part.kind == "axis_angle":
        return _rotation().from_rotvec(values)
    if part.kind == "euler":
        return _rotation().from_euler(part.axes, values)
    if part.kind == "quaternion":
        return _rotation().from_quat(values)  # arcs and angles are the same whether w comes first or last
    x = values[:, :3] / np.linalg.norm(values[:, :3], axis=1, keepdims=True)
    y = values[:, 3:] - (values[:, 3:] * x).sum(axis=1, keepdims=True) * x
    y /= np.linalg.norm(y, axis=1, keepdims=True)
    return _rotation().from_matrix(np.stack([x, y, np.cross(x, y)], axis=1))


def _written_like(part: ActionPart, rotations: "Rotation", like: np.ndarray) -> np.ndarray:
    """Most forms can write one rotation in two ways. This takes the one that is nearer to `like`."""
    if part.kind == "rotation_6d":
        return rotations.as_matrix()[:, :2].reshape(-1, 6)
    if part.kind == "quaternion":
        one = rotations.as_quat()
        other = -one
    elif part.kind == "axis_angle":
        one = rotations.as_rotvec()
        other = one * (1 - _TURN / np.maximum(np.linalg.norm(one, axis=1, keepdims=True), 1e-12))
    else:
        with warnings.catch_warnings(action="ignore"):  # at a gimbal lock, any of the answers is the same rotation
            one = rotations.as_euler(part.axes)
        other = one * (1, -1, 1) + (np.pi, 0 if part.axes[0] == part.axes[2] else np.pi, np.pi)
        one, other = like + _wrapped(one - like), like + _wrapped(other - like)
    is_nearer = np.linalg.norm(one - like, axis=1) <= np.linalg.norm(other - like, axis=1)
    return np.where(is_nearer[:, None], one, other)


def _within_range(angles: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """An arc that crosses the end of the source's range, ±180 or 0 to 360 degrees, comes back in at the other end."""
    lowest = np.where(np.minimum(first, second) < 0, -np.pi, 0)
    return np.where(np.abs(second - first) > np.pi, (angles - lowest) % _TURN + lowest, angles)
