"""Where the policy meets lerobot's commands, which tell a policy nothing of the loop or the robot that it runs in."""

import functools
import sys
import traceback
from typing import Any

import numpy as np
import torch
from lerobot.utils.constants import ACTION, OBS_STATE

from lerobot_policy_robostage.recording import add_columns_to_the_next_recording, fill_columns


def is_loaded_by(script: str) -> bool:
    return any(frame.f_code.co_filename.endswith(script) for frame, _ in traceback.walk_stack(None))


def is_loaded_for_a_simulator() -> bool:
    """These commands never run a real robot."""
    return is_loaded_by("lerobot_eval.py") or is_loaded_by("lerobot_train.py")


def _is_loaded_for_a_rollout() -> bool:
    return any(frame.f_code.co_name == "build_rollout_context" for frame, _ in traceback.walk_stack(None))


@functools.cache
def _patch_strategies() -> None:
    from lerobot.rollout.strategies.core import RolloutStrategy

    start_engine = RolloutStrategy._init_engine

    @functools.wraps(start_engine)
    def start_guarded_engine(strategy: Any, context: Any) -> None:
        if hasattr(policy := context.policy.policy, "link"):
            _guard_engine(context)
            if context.data.dataset is not None:
                fill_columns(context.data.dataset, policy.recorded, policy.link.checked_speed)
        start_engine(strategy, context)

    RolloutStrategy._init_engine = start_guarded_engine


def guard_rollouts() -> None:
    """Put the policy's guard after the queue of whichever engine `lerobot-rollout` is about to start.

    lerobot has no hook there. Every strategy starts its engine through one method, before the robot gets a command.
    """
    if "lerobot.rollout" in sys.modules:
        _patch_strategies()
    if _is_loaded_for_a_rollout():
        add_columns_to_the_next_recording()


def _guard_engine(context: Any) -> None:
    policy, engine, features = context.policy.policy, context.policy.inference, context.data.dataset_features
    state_names, action_names = (features.get(key, {}).get("names") for key in (OBS_STATE, ACTION))
    command = policy.attach(context.runtime.cfg.fps, state_names, action_names)
    # The policy now answers in the robot's order. lerobot's two engines would each reorder that in another way.
    context.data.ordered_action_keys[:] = action_names
    if policy.config.resample and (rate := policy.link.metadata["rate"]):
        engine._fps = rate  # by which real-time chunking counts the steps of a delay
    from_queue = engine.get_action

    def get_action(frame: dict[str, Any]) -> torch.Tensor | None:
        def next_action() -> np.ndarray | None:
            return None if (action := from_queue(frame)) is None else action.float().cpu().numpy()

        action = command(frame.get(OBS_STATE), next_action)
        return None if action is None else torch.from_numpy(action)

    engine.get_action = get_action
