"""What the demonstrations show of a robot: its ranges, its lag and its largest steps."""

from dataclasses import replace

import numpy as np

from robostage.core.robot import rotations
from robostage.core.robot.description import NO_STATE, STEP_SPANS, Motion, Robot
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.recording import Recording
from robostage.core.robot.speeds import LONGEST_LAG

_ROWS_FITTED = 20_000
_CLOSE_CORRELATION = 0.9
_OTHER_SCALE = 2.0


def measured(robot: Robot, recording: Recording) -> Robot:
    """`robot` with all that is measured filled in."""
    states, actions = recording.states.astype(np.float64), recording.actions.astype(np.float64)
    steps = np.zeros((actions.shape[1], len(STEP_SPANS)))
    for part in robot.moving_parts:
        own = actions[:, part.columns]
        path = np.cumsum(own, axis=0) if part.kind == "delta" else own
        for place, span in enumerate(STEP_SPANS):
            rows = recording.followed(span - (part.kind == "delta"))
            if part.kind == "delta":
                moved = np.abs(path[rows + span - 1] - path[rows] + own[rows])
            else:
                moved = distances(part, path[rows], path[rows + span])
            steps[part.columns, place] = moved.max(axis=0, initial=0)

    deltas, stride = robot.columns_of("delta"), len(actions) // _ROWS_FITTED + 1
    motions = [
        Motion(values.min(), values.max(), tuple(steps[column]))
        if column in deltas
        else Motion(values.min(), values.max(), tuple(steps[column]), *_follower(robot, column, recording, stride))
        for column, values in enumerate(actions.T)
    ]
    robot = replace(robot, state_low=tuple(states.min(0)), state_high=tuple(states.max(0)), motions=tuple(motions))

    held = robot.holding(states)
    lag = _lag(robot, recording, held)
    rows = recording.followed(round(lag or 0))
    for part in robot.moving_parts:
        known = tuple(column for column in part.columns if motions[column].follows != NO_STATE)
        if known == part.columns or (known and part.kind == "target"):
            part = replace(part, columns=known)
            lead = distances(part, actions[:, known], held[:, known]).max(axis=0)
            sag = np.quantile(distances(part, actions[rows][:, known], held[rows + round(lag or 0)][:, known]), 0.99, 0)
            for place, column in enumerate(known):
                motions[column] = replace(motions[column], lead=lead[place], sag=sag[place])
    return replace(robot, lag=lag, motions=tuple(motions))


def distances(part: ActionPart, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How far apart each row's two poses are, in each column. A rotation's columns all get its angle."""
    if not part.is_rotation or not len(first):
        return np.abs(second - first)
    return np.broadcast_to(rotations.distances(part, first, second), first.shape)


def _follower(robot: Robot, column: int, recording: Recording, stride: int) -> tuple[int, float, float]:
    """The state's number that follows this one, and the scale and shift that turn it into a command."""
    commands, states = (each[::stride].astype(np.float64) for each in (recording.actions[:, column], recording.states))
    given, spread, spreads = robot.matching_state[column], commands.std(), states.std(axis=0)
    if not spread or not spreads.any():
        return given, 1.0, 0.0
    correlations = (commands - commands.mean()) @ states / len(states) / spread / np.where(spreads, spreads, np.inf)
    name = robot.action_names[column] if robot.action_names else None
    namesake = robot.state_names.index(name) if name in robot.state_names else NO_STATE
    # Joints often move together, so one with no namesake must follow more closely than any other.
    other = next(place for place in (given, namesake, int(np.abs(correlations).argmax())) if place != NO_STATE)
    if abs(correlations[other]) < _CLOSE_CORRELATION:
        return given, 1.0, 0.0
    scale = np.sign(correlations[other]) * spread / spreads[other]
    if given != NO_STATE and 1 / _OTHER_SCALE < scale < _OTHER_SCALE:
        return given, 1.0, 0.0
    # The state is late, so the line is fitted at the delay where it fits best.
    fits = []
    for delay in range(LONGEST_LAG // 2):
        if len(rows := recording.followed(delay)[::stride]) > 2 and np.ptp(recording.states[rows + delay, other]):
            earlier, later = recording.actions[rows, column], recording.states[rows + delay, other].astype(np.float64)
            line = np.polyfit(later, earlier, 1)
            fits.append((np.var(np.polyval(line, later) - earlier), *line))
    if not fits:
        return given, 1.0, 0.0
    _, scale, shift = min(fits)
    return other, scale, shift


def _lag(robot: Robot, recording: Recording, held: np.ndarray) -> float | None:
    """The delay, to a tenth of a step, at which the state moves most like the targets."""
    columns = [column for column in robot.columns_of("target") if robot.motions[column].follows != NO_STATE]
    longest = min(LONGEST_LAG, int(np.bincount(recording.stretch).max()) // 3)
    rows = recording.followed(longest)
    rows = rows[:: len(rows) // _ROWS_FITTED + 1]
    if not columns or longest < 2:
        return None
    targets, held = recording.actions[rows][:, columns], held[:, columns]
    # The variance leaves out a constant offset, as of an arm that sags.
    errors = np.array([(targets - held[rows + delay]).var(axis=0).sum() for delay in range(longest + 1)])
    best = int(errors.argmin())
    # Without a clear dip, the state does not follow these targets in time.
    if best == longest or errors[best] >= 0.9 * errors.max():
        return None
    if not best:
        return 0.0
    before, at, after = errors[best - 1 : best + 2]
    return max(round(best + float((before - after) / (2 * (before - 2 * at + after))), 1), 1.0)
