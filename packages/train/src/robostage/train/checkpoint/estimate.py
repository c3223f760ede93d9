"""A cautious description of a robot from a checkpoint's statistics, for when its demonstrations cannot be read."""

from dataclasses import replace

import numpy as np

from robostage.core.robot.description import NO_STATE, STEP_SPANS, Motion, Robot
from robostage.core.robot.parts import ActionPart
from robostage.train.configs import TrainConfig
from robostage.train.data.statistics import ColumnStatistics, Statistics

_USUAL_EPISODE_STEPS = 400
_DEVIATIONS = 2


def estimated_robot(config: TrainConfig, statistics: Statistics, episode_steps: float | None) -> Robot:
    """A target's largest step is taken as the least that covers its range in one episode, which is seldom too much."""
    data, width = config.data, statistics.actions.width
    state_dims, robot = tuple(range(statistics.state.width)), data.robot
    robot = robot or Robot((), (NO_STATE,) * width, tuple(range(width)), state_dims, len(state_dims))
    if not robot.parts and data.action_space is not None:
        grippers = data.gripper_columns or ()
        kind, rest = (
            "delta" if data.action_space == "delta" else "target",
            [c for c in range(width) if c not in grippers],
        )
        parts = [ActionPart.from_dict({"name": "motion", "kind": kind, "columns": rest})] if rest else []
        robot = replace(robot, parts=(*parts, *(ActionPart(f"gripper_{c}", "gripper", (c,)) for c in grippers)))

    if data.joint_velocities:
        robot = replace(
            robot,
            parts=tuple(replace(part, unit="per_second") if part.kind == "delta" else part for part in robot.parts),
        )

    (state_low, state_high), motions = _ranges(statistics.state), []
    for column, (low, high) in enumerate(zip(*_ranges(statistics.actions), strict=True)):
        follows, span = robot.matching_state[column], statistics.actions.q99[column] - statistics.actions.q01[column]
        if column in robot.columns_of("delta"):
            step = max(abs(statistics.actions.q01[column]), abs(statistics.actions.q99[column]))
            step /= max((1, *data.statistics_speeds))
            motions.append(Motion(low, high, (step,) * len(STEP_SPANS)))
            continue
        if column in robot.columns_of("binary_gripper") and statistics.actions.method == "mean and deviation":
            low, high = _two_values(statistics.actions.mean[column], statistics.actions.std[column])
        if data.relative_actions and column in robot.relative_columns:
            low, high = state_low[follows], state_high[follows]
            span = statistics.state.q99[follows] - statistics.state.q01[follows]
        other = column if follows == NO_STATE else follows
        is_alike = (
            other < len(state_dims)
            and max(abs(low - state_low[other]), abs(high - state_high[other])) <= (high - low) / 2
        )
        is_followed = is_alike or (follows != NO_STATE and not span)
        steps = tuple(span * each / (episode_steps or _USUAL_EPISODE_STEPS) for each in STEP_SPANS)
        slack = (high - low) / 10
        motions.append(Motion(low, high, steps, other if is_followed else NO_STATE, lead=slack, sag=slack / 10))
    has_ranges = statistics.state.method != "nothing" and not data.query_points
    return replace(
        robot,
        cameras=data.cameras or (),
        state_low=tuple(state_low) if has_ranges else (),
        state_high=tuple(state_high) if has_ranges else (),
        motions=tuple(motions),
        is_estimate=True,
    )


def _two_values(mean: float, deviation: float) -> tuple[float, float]:
    """The usual pair of commands that has this mean and deviation. With no such pair, the range is left empty."""
    fitting = (
        (low, high) for low, high in ((-1, 1), (0, 1)) if np.isclose((mean - low) * (high - mean), deviation**2, 0.05)
    )
    return next(fitting, (mean, mean))


def _ranges(column: ColumnStatistics) -> tuple[np.ndarray, np.ndarray]:
    if column.method != "mean and deviation":
        return column.q01, column.q99
    return column.mean - _DEVIATIONS * column.std, column.mean + _DEVIATIONS * column.std
