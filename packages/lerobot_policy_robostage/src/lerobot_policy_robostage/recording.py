"""Has `lerobot-rollout` record which policy made each step, and at what speed. lerobot has no hook for either."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.recorded_policy import AUTO_COLUMN, POLICY_COLUMN, SPEED_COLUMN, RecordedPolicy, speed_columns
from robostage.core.robot.speeds import Speed, spell_speed

_TYPES = {SPEED_COLUMN: "float32", AUTO_COLUMN: "bool", POLICY_COLUMN: "int64"}


def add_columns_to_the_next_recording() -> None:
    """lerobot loads its policy, and then works out the dataset's features through one call of this function."""
    from lerobot.rollout import context

    combine = getattr(context.combine_feature_dicts, "lerobots_own", context.combine_feature_dicts)

    def with_our_columns(*features: dict[str, Any]) -> dict[str, Any]:
        context.combine_feature_dicts = combine
        ours = {name: {"dtype": kind, "shape": (1,), "names": None} for name, kind in _TYPES.items()}
        return combine(*features) | ours

    with_our_columns.lerobots_own = combine  # type: ignore[attr-defined]
    context.combine_feature_dicts = with_our_columns


def fill_columns(dataset: Any, policy: RecordedPolicy, speed: Callable[[], Speed]) -> None:
    if not _TYPES.keys() <= dataset.features.keys():
        if speed() == 1:
            return  # a recording of an earlier release, all of which is taken to be at 1x
        raise SettingsError(
            f"{dataset.root} has no column for the speed, so steps at {spell_speed(speed())} would be taken for 1x.",
            "Record into a new dataset, without --resume.",
        )
    policy.add_to(Path(dataset.root))
    add_frame = dataset.add_frame

    def add_told_frame(frame: dict[str, Any]) -> None:
        told = speed_columns(speed()) | {POLICY_COLUMN: np.int64(policy.id)}
        add_frame(frame | {name: np.array([value]) for name, value in told.items()})

    dataset.add_frame = add_told_frame
