"""When a gripper opens or closes. Everything is judged against the column's own range, so its unit plays no part."""

import numpy as np

from robostage.core.robot.parts import ActionPart

# As shares of the range:
_NEAR_AN_END = 0.1
_LEAST_SWITCH = 0.25
_HYSTERESIS = 0.15  # a real opening or closing passes this far beyond the middle
# A column that only trembles spans a few of its own usual steps. One that really moves spans many.
_LEAST_STEPS_IN_RANGE = 12
_LEAST_SHARE_HELD = 0.02  # a rarer second value is a sparse motion
_MOST_LEVELS = 3  # such as open, hold and close


def is_two_valued(values: np.ndarray) -> bool:
    """Whether a column only ever jumps between a few commands, give or take a tremor."""
    low, high = values.min(), values.max()
    at_an_end = np.minimum(values - low, high - values) <= _NEAR_AN_END * (high - low)
    return bool(high > low) and (bool(at_an_end.all()) or len(np.unique(values)) <= _MOST_LEVELS)


def is_a_switch(values: np.ndarray, among_deltas: bool) -> bool:
    """Whether a column holds each of two values for a while or, among deltas, is never zero and has two at most."""
    levels = np.unique(values)
    if among_deltas and len(levels) <= 2 and levels.all():
        return True
    return len(levels) == 2 and _LEAST_SHARE_HELD < np.mean(values == levels[0]) < 1 - _LEAST_SHARE_HELD


def rests_at_its_ends(values: np.ndarray) -> bool:
    """Whether a column is nearly always fully open or fully closed, as few joints of an arm are."""
    low, high = np.quantile(values, [0.01, 0.99])
    margin = _NEAR_AN_END * (high - low)
    return bool(high > low) and float(np.mean((values < low + margin) | (values > high - margin))) > 0.75


def gripper_part(name: str, values: np.ndarray, columns: tuple[int, ...], kind: str | None = None) -> ActionPart:
    """The gripper at `columns` of `values`, with its range. Without `kind`, the numbers say if it is two-valued."""
    own = values[:, list(columns)].astype(np.float64)
    low, high = own.min(axis=0), own.max(axis=0)
    if kind == "binary_gripper" or (kind is None and all(is_two_valued(each) or not np.ptp(each) for each in own.T)):
        return ActionPart(name, "binary_gripper", columns, low=tuple(low), high=tuple(high))
    usual_step = np.median(np.abs(np.diff(own, axis=0)), axis=0) if len(own) > 1 else 0
    high = np.where(high - low > _LEAST_STEPS_IN_RANGE * usual_step, high, low)
    return ActionPart(name, "gripper", columns, low=tuple(low), high=tuple(high))


def grip_changes(values: np.ndarray, part: ActionPart) -> np.ndarray:
    """The steps of an episode at which `part` switches or, if it is continuous, completes an opening or a closing."""
    if not part.low:
        part = gripper_part(part.name, values, part.columns, part.kind)
    steps: set[int] = set()
    for column, low, high in zip(part.columns, part.low, part.high, strict=True):
        if high <= low:
            continue
        opening = (values[:, column] - low) / (high - low)
        if part.kind == "binary_gripper":
            steps.update((np.flatnonzero(np.abs(np.diff(opening)) > _LEAST_SWITCH) + 1).tolist())
        else:
            decided = np.flatnonzero(np.abs(opening - 0.5) > _HYSTERESIS)
            steps.update(decided[1:][np.diff(opening[decided] > 0.5)].tolist())
    return np.array(sorted(steps), dtype=np.intp)
