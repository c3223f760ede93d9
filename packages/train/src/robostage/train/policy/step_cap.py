"""A cap on how far an action may move in a step. A faster chunk takes longer over the same path, and is not clipped."""

import dataclasses
from typing import Any

import numpy as np

from robostage.core.client.request_values import request_max_step
from robostage.core.errors import SettingsError
from robostage.train.data.config import DataConfig
from robostage.train.policy.realtime import Overlap
from robostage.train.retime import Retimer, RetimeSettings


def cap_settings(data: DataConfig, max_step: Any) -> RetimeSettings:
    """Retiming at 1x with the cap as its action limit, which knows deltas from targets and leaves grippers out."""
    cap = request_max_step({"max_step": max_step})
    if data.action_space is None or data.gripper_columns is None:
        raise SettingsError(
            "This checkpoint does not record what its actions mean, so its chunks cannot be slowed down.",
            "Leave max_step out, or train with --data.action-space and --data.gripper-columns.",
        )
    return dataclasses.replace(
        data.retime_settings(), scheme="anchored", action_limit=cap, gripper_dwell=0, tracking_lag=1
    )


def slowed(chunk: np.ndarray, before: np.ndarray, overlap: Overlap | None, settings: RetimeSettings) -> np.ndarray:
    """`chunk` within the cap, and as long as it was. `before` is the action that ran last.

    The steps of the delay will have run as the old chunk had them, so the slowing starts from the last of those.
    """
    held = chunk[:0] if overlap is None else overlap.actions[: min(overlap.delay, len(chunk))].astype(chunk.dtype)
    if len(held) == len(chunk):
        return held
    path = np.concatenate([held[-1:] if len(held) else before[None], chunk[len(held) :]], dtype=chunk.dtype)
    return np.concatenate([held, Retimer(path, settings).chunk(1, 1.0, len(path) - 1).actions])
