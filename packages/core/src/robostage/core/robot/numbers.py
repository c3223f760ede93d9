"""How the numbers of an action stand to those of the state."""

from collections.abc import Sequence

import numpy as np

from robostage.core.robot.columns import Columns
from robostage.core.robot.description import NO_STATE
from robostage.core.robot.parts import ActionSpace

_CLOSE_CORRELATION = 0.9
# Targets lead the state by a fraction of their own spread: 0.15 to 0.25 on a G1, a GR1 and Push-T.
_LARGEST_LEAD = 0.5
# A controller follows a delta loosely. On BridgeData the correlation with the change of position is 0.7 to 0.85.
_LOOSE_CORRELATION = 0.6
# An idle joint's own spread is noise, so its lead is judged against this share of the busiest column's spread.
_IDLE_SHARE = 0.1
_OTHER_SCALE = 3
_ROWS_COMPARED = 5000


def counterparts(action: Columns, state: Columns) -> list[int]:
    """For each number of the action, the state's number of the same name or group, or NO_STATE."""
    found = [state.names.index(name) if name in state.names else NO_STATE for name in action.names]
    found = found or [NO_STATE] * len(action.dims)
    for name, places in action.groups.items():
        if len(state.groups.get(name, ())) == len(places):
            for place, other in zip(places, state.groups[name], strict=True):
                found[place] = other
    return found


class Comparison:
    """How each number of the action stands to each number of the state."""

    def __init__(self, states: np.ndarray, actions: np.ndarray, action: Columns, state: Columns) -> None:
        self._states, self._actions = states, actions
        self.named = counterparts(action, state)
        same_place = [state.dims.index(dim) if dim in state.dims else NO_STATE for dim in action.dims]
        self._likely = [own if own != NO_STATE else other for own, other in zip(self.named, same_place, strict=True)]
        stride = max(len(actions) // _ROWS_COMPARED, 1)
        some_states, some_actions = states[::stride].astype(np.float64), actions[::stride].astype(np.float64)
        self._spreads = some_actions.std(axis=0)
        self._correlations = _correlations(some_actions, some_states)
        squares = (some_actions**2).mean(axis=0)[:, None] + (some_states**2).mean(axis=0)
        self._leads = np.sqrt(np.maximum(squares - 2 * some_actions.T @ some_states / len(some_actions), 0))

    def follower(self, column: int) -> int:
        """The state's number that stays close to this one, in the same unit, or NO_STATE."""
        spread, leads, likely = self._spreads[column], self._leads[column], self._likely[column]
        if likely != NO_STATE and leads[likely] <= max(_LARGEST_LEAD * spread, _IDLE_SHARE * self._spreads.max()):
            return likely
        if likely != NO_STATE and leads[likely] < spread and self._correlations[column, likely] > _LOOSE_CORRELATION:
            return likely
        nearest = int(leads.argmin())
        return nearest if leads[nearest] < _LARGEST_LEAD * spread else NO_STATE

    def is_in_other_units(self, column: int, other: int) -> bool:
        """Whether the state's number `other` is far from this one, as it is in another unit or from another zero."""
        ratio = self._states[:, other].std() / self._spreads[column] if self._spreads[column] else 1
        is_scaled = (
            self._correlations[column, other] > _CLOSE_CORRELATION and not 1 / _OTHER_SCALE < ratio < _OTHER_SCALE
        )
        return bool(is_scaled or self._leads[column, other] > self._spreads.max() > 0)

    def could_be_target(self, column: int) -> bool:
        """Whether the column is still, or some number of the state rises and falls with it, in any unit."""
        correlates = np.abs(self._correlations[column]).max() > _LOOSE_CORRELATION
        return not self._spreads[column] or correlates or self.follower(column) != NO_STATE

    def tracks_state(self, columns: Sequence[int]) -> bool:
        """Whether the first of `columns`, usually a position, rise and fall with their numbers of the state."""
        pairs = self._pairs(columns)[:3]
        return bool(pairs) and bool(np.median([self._correlations[pair] for pair in pairs]) > _CLOSE_CORRELATION)

    def action_space(self, columns: Sequence[int]) -> ActionSpace | None:
        """Targets stay close to the state. Deltas rise and fall with the state's change."""
        if len(self._actions) < 3:
            return None
        moving = [column for column in columns if self._spreads[column]]
        for some in (moving, moving[:3]) if moving else ():
            nearest = self._leads[some].argmin(axis=1)
            close = np.median(self._leads[some, nearest] / self._spreads[some]) < _LARGEST_LEAD
            if close and np.median(self._correlations[some, nearest]) > _CLOSE_CORRELATION:
                return "absolute"
        if self.tracks_state(columns) or not (pairs := self._pairs(columns)[:3]):
            return None
        own, others = map(list, zip(*pairs, strict=True))
        changes = np.diff(self._states[:, others], axis=0)
        # The jump from one episode's end to the next one's start is no motion.
        smooth = (np.abs(changes) <= np.quantile(np.abs(changes), 0.95, axis=0)).all(axis=1)
        if smooth.sum() < 3:
            return None
        correlations = np.diag(_correlations(self._actions[:-1, own][smooth], changes[smooth]))
        return "delta" if np.median(correlations) > _LOOSE_CORRELATION else None

    def _pairs(self, columns: Sequence[int]) -> list[tuple[int, int]]:
        pairs = [(column, self._likely[column]) for column in columns if self._likely[column] != NO_STATE]
        return [(column, other) for column, other in pairs if self._spreads[column] and np.ptp(self._states[:, other])]


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of each column of `first` with each of `second`; 0 where one is constant."""

    def standardised(values: np.ndarray) -> np.ndarray:
        return (values - values.mean(axis=0)) / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)

    return standardised(first).T @ standardised(second) / len(first)
