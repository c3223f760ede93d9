"""What the numbers in an action mean. Retiming with the wrong meaning would corrupt every target, unseen."""

import dataclasses
from typing import Literal

import numpy as np

from robostage.core.errors import SettingsError
from robostage.train.data.config import DataConfig
from robostage.train.retime.settings import STOCK_ACTION_LIMIT

_LIBERO_ACTIONS, _LIBERO_STATE = 7, 8
_CLOSE_CORRELATION = 0.9
# Targets lead the state by a fraction of their own spread: 0.15 to 0.25 on a G1, a GR1 and Push-T.
_LARGEST_LEAD = 0.5
# A controller follows a delta loosely. On BridgeData the correlation with the change of position is 0.7 to 0.85.
_DELTA_CORRELATION = 0.6


def settle_conventions(config: DataConfig, states: np.ndarray, actions: np.ndarray) -> DataConfig:
    """`config` with the action space and gripper columns filled in, where the data leaves no doubt.

    Where it does and retiming needs them, this raises and says what the data looks like.
    """
    width = actions.shape[1]
    space, grippers = config.action_space, config.gripper_columns
    if grippers is not None:
        if outside := [column for column in grippers if not -width <= column < width]:
            raise SettingsError(
                f"--data.gripper-columns has {outside[0]}, but the actions of {config.repo_id} have {width} numbers.",
                f"Give places from 0 to {width - 1}, or `none`.",
            )
        grippers = tuple(sorted({column % width for column in grippers}))

    libero_gripper = width == _LIBERO_ACTIONS and bool(np.all(np.abs(np.abs(actions[:, -1]) - 1) < 1e-3))
    if space is None and libero_gripper and states.shape[1] == _LIBERO_STATE and not _follows_state(states, actions):
        space = "delta"
    elif space is None:
        space = _evident_action_space(states, actions)
        if space == "absolute" and config.action_limit == STOCK_ACTION_LIMIT:
            # That is the range of LIBERO's controller, which means nothing for targets.
            config = dataclasses.replace(config, action_limit=None)
    if grippers is None and libero_gripper:
        grippers = (width - 1,)
    elif grippers is None and space == "absolute" and not _two_valued(actions):
        grippers = ()

    if any(speed != 1 for speed in (*config.speeds, *config.statistics_speeds)):
        if space is None:
            follows = "stay close to the state, as targets do" if _follows_state(states, actions) else None
            raise SettingsError(
                f"Retiming needs to know what the actions of {config.repo_id} mean, and they are not in LIBERO's "
                f"conventions: they have {width} numbers, from {actions.min():.3g} to {actions.max():.3g}"
                + (f", and {follows}." if follows else "."),
                "Give --data.action-space absolute if they are targets, or --data.action-space delta if they are "
                "changes of pose.",
            )
        if grippers is None:
            switches = ", ".join(map(str, _two_valued(actions)))
            raise SettingsError(
                f"Retiming must not blend a gripper command, and cannot tell which of the {width} numbers in the "
                f"actions of {config.repo_id} are one."
                + (f" Only two values occur at: {switches}." if switches else ""),
                "Give their places, counted from 0, with --data.gripper-columns, or give --data.gripper-columns none.",
            )
    return dataclasses.replace(config, action_space=space, gripper_columns=grippers)


def _evident_action_space(states: np.ndarray, actions: np.ndarray) -> Literal["delta", "absolute"] | None:
    """Targets stay close to the state, column by column. Deltas rise and fall with the state's change."""
    shared = min(states.shape[1], actions.shape[1])
    states, actions = states[:, :shared], actions[:, :shared]
    if _follows_state(states, actions):
        moving = (np.ptp(states, axis=0) > 0) & (np.ptp(actions, axis=0) > 0)
        leads = np.sqrt(np.mean((actions - states)[:, moving] ** 2, axis=0)) / actions[:, moving].std(axis=0)
        return "absolute" if np.median(leads) < _LARGEST_LEAD else None
    changes = np.diff(states, axis=0)
    # The jump from one episode's end to the next one's start is no motion.
    smooth = (np.abs(changes) <= np.quantile(np.abs(changes), 0.95, axis=0)).all(axis=1) if len(changes) else []
    return "delta" if _follows_state(changes[smooth], actions[:-1][smooth], _DELTA_CORRELATION) else None


def _two_valued(actions: np.ndarray) -> list[int]:
    low, high = actions.min(axis=0), actions.max(axis=0)
    return np.flatnonzero((low < high) & ((actions == low) | (actions == high)).all(axis=0)).tolist()


def _follows_state(states: np.ndarray, actions: np.ndarray, least: float = _CLOSE_CORRELATION) -> bool:
    """Whether the first numbers of an action, usually a position, rise and fall with those of the state."""
    shared = min(3, states.shape[1], actions.shape[1])
    correlations = [
        np.corrcoef(states[:, column], actions[:, column])[0, 1]
        for column in range(shared)
        if len(states) > 2 and np.ptp(states[:, column]) > 0 and np.ptp(actions[:, column]) > 0
    ]
    return bool(correlations) and bool(np.median(correlations) > least)
