"""The `blocks` scheme of TempoVLA (arXiv 2606.06491), kept for comparison: q source steps become p."""

import math
from bisect import bisect_right
from fractions import Fraction

import numpy as np

_STILL_NORM = 1e-4
_LARGEST_DENOMINATOR = 100


def _parts(width: int) -> list[slice]:
    """The translations and rotations among the motion columns. Other layouts are taken as one translation."""
    return [slice(first, first + 3) for first in range(0, width, 3)] if width % 6 == 0 else [slice(0, width)]


def zero_still_motion(motion: np.ndarray) -> np.ndarray:
    """`motion` with each translation or rotation that is too small to count set to zero."""
    cleaned = motion.copy()
    for part in _parts(motion.shape[1]):
        cleaned[np.linalg.norm(motion[:, part], axis=1) < _STILL_NORM, part] = 0
    return cleaned


def find_cuts(motion: np.ndarray, switches: np.ndarray) -> list[int]:
    """Both ends, the gripper switches, and the steps where cleaned `motion` starts, stops or turns back."""
    changes = np.zeros(len(motion) - 1, dtype=bool)
    for part in _parts(motion.shape[1]):
        vectors = motion[:, part]
        moving = np.count_nonzero(vectors, axis=1) > 0
        changes |= (moving[1:] != moving[:-1]) | ((vectors[1:] * vectors[:-1]).sum(axis=1) < 0)
    return sorted({0, *(np.flatnonzero(changes) + 1).tolist(), *switches.tolist(), len(motion)})


class BlocksSchedule:
    """Where the steps of one episode fall at one speed, for offsets that are drawn afresh on each call."""

    def __init__(self, cuts: list[int], speed: float) -> None:
        self._cuts = cuts
        self._block, self._steps = Fraction(speed).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()

    def times(self, start: int, max_steps: int | None, rng: np.random.Generator) -> np.ndarray:
        """The source times that bound the steps. They begin at `start`, or at the start of the block it is in."""
        wanted = math.inf if max_steps is None else max_steps + 1
        block, steps = self._block, self._steps
        offsets = rng.integers(block, size=len(self._cuts) - 1).tolist()
        times: list[float] = []
        for segment in range(bisect_right(self._cuts, start) - 1, len(offsets)):
            first, end = self._cuts[segment : segment + 2]
            blocks_begin = min(first + offsets[segment], end)
            blocks_end = end - (end - blocks_begin) % block
            frame = max(first, start)
            if blocks_begin <= frame < blocks_end:
                frame -= (frame - blocks_begin) % block
            while frame < end and len(times) < wanted:
                if blocks_begin <= frame < blocks_end:
                    times += [frame + step * block / steps for step in range(steps)]
                    frame += block
                else:
                    times.append(frame)
                    frame += 1
            if len(times) >= wanted:
                return np.array(times[: int(wanted)], dtype=np.float64)
        return np.array([*times, self._cuts[-1]], dtype=np.float64)
