"""The baseline of standing still, and the errors of chunks part by part. Arrays in, arrays out."""

from collections.abc import Sequence

import numpy as np

from robostage.core.robot import rotations
from robostage.core.robot.description import NO_STATE, Robot
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.speeds import Speed
from robostage.train.evaluation.scores import ratio_of_sums
from robostage.train.open_loop.results import ALL_PARTS, PartError, RealisedSpeed

_LEAST_EPISODES = 3


def standing_still(robot: Robot, state: np.ndarray, last_action: np.ndarray) -> np.ndarray:
    """The action of a robot that holds its state: no deltas, and the last command where no state follows a part."""
    action = np.array(last_action, dtype=np.float32)
    for part in robot.parts:
        matching_state = [robot.matching_state[column] for column in part.columns]
        if part.kind == "delta":
            action[list(part.columns)] = 0
        elif part.kind != "flag" and not (part.is_rotation and NO_STATE in matching_state):
            for column, follower in zip(part.columns, matching_state, strict=True):
                action[column] = action[column] if follower == NO_STATE else state[follower]
    return action


def realised_speed(
    robot: Robot,
    told: Speed,
    speed: float,
    true: np.ndarray,
    predicted: np.ndarray,
    valid: np.ndarray,
    episodes: Sequence[int],
) -> RealisedSpeed:
    """How far the predicted chunks go, against the true ones, which move at `speed`. Chunks are (chunks, steps, width).

    Each is measured from its first step to its last, since along the path a sampler's jitter would count as motion.
    """
    columns = robot.columns_of("target") or robot.columns_of("delta")
    rows, last = np.arange(len(true)), valid.sum(axis=1) - 1

    def travel(chunks: np.ndarray) -> np.ndarray:
        poses = chunks[..., columns] if robot.columns_of("target") else chunks[..., columns].cumsum(axis=1)
        return np.linalg.norm(poses[rows, last] - poses[:, 0], axis=1)

    # An episode's chunks are alike, so the interval is over episodes where there are enough of them.
    groups = np.unique(episodes, return_inverse=True)[1] if len(set(episodes)) >= _LEAST_EPISODES else rows
    ours, theirs = (np.bincount(groups, travel(chunks)) for chunks in (predicted, true))
    ratio, interval = ratio_of_sums((speed * ours).tolist(), theirs.tolist()) if theirs.any() else (None, None)
    return RealisedSpeed(told, ratio, interval and list(interval))


def part_errors(
    parts: Sequence[ActionPart], speed: Speed, true: np.ndarray, predicted: np.ndarray, baseline: np.ndarray
) -> list[PartError]:
    """A row for each part and, if there are several, one for all columns. The arrays are (steps, action width)."""

    def mean_error(part: ActionPart, actions: np.ndarray) -> float:
        own, wanted = (each[:, part.columns].astype(np.float64) for each in (actions, true))
        return float((rotations.distances(part, wanted, own) if part.is_rotation else np.abs(own - wanted)).mean())

    errors = np.array([[mean_error(part, predicted), mean_error(part, baseline)] for part in parts])
    rows = [PartError(speed, part.name, *map(float, pair)) for part, pair in zip(parts, errors, strict=True)]
    overall = np.average(errors, axis=0, weights=[len(part.columns) for part in parts])
    return [*rows, PartError(speed, ALL_PARTS, *map(float, overall))] if len(parts) > 1 else rows
