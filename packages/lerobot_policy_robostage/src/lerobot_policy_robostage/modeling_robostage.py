"""lerobot's batches as requests to a robostage policy, in this process or behind its server.

Observations and actions stay in the robot's own units on lerobot's side, the left-over of a chunk included.
"""

from collections import deque
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from huggingface_hub import snapshot_download
from lerobot.configs import PreTrainedConfig
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.utils.constants import OBS_STATE
from torch import Tensor

from lerobot_policy_robostage.configuration_robostage import RobostageConfig, refuse_training
from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.train.data.images import resize_to_fit
from robostage.train.model.config import STAND_IN
from robostage.train.policy import Policy, SpeedCheck
from robostage.train.policy.realtime import DELAY, LEFT_OVER
from robostage.train.serving import PolicyClient


class RobostagePolicy(PreTrainedPolicy):
    config_class = RobostageConfig
    name = "robostage"

    def __init__(self, config: RobostageConfig, **_: Any) -> None:
        super().__init__(config)
        if config.pretrained_path is None:
            refuse_training()
        self.policy = PolicyClient(config.server, timeout=config.timeout) if config.server else _load(config)
        self.metadata = self.policy.metadata
        self._check_speed = SpeedCheck(self.metadata)
        # lerobot connects the robot after this, so a mistake stops it before anything can move.
        self._check_speed(config.speed)
        self._check_fit()
        if self.metadata["stand_in"]:
            say(f"This policy is {STAND_IN}.")
        if rate := self.metadata["rate"]:
            say(f"This policy's speeds hold at {rate:g} Hz. Run it with that --fps.")
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: RobostageConfig | None = None, **_: Any
    ) -> Self:
        config = config or PreTrainedConfig.from_pretrained(pretrained_name_or_path)
        config.pretrained_path = Path(pretrained_name_or_path)
        return cls(config).eval()

    def reset(self) -> None:
        self._queue: deque[Tensor] = deque()
        self._last_actions: Tensor | None = None

    def supports_rtc(self) -> bool:
        return True

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        if not self._queue:
            self._queue.extend(self.predict_action_chunk(batch)[:, : self.config.n_action_steps].unbind(dim=1))
        self._last_actions = self._queue.popleft()
        return self._last_actions.clone()

    @torch.compiler.disable  # The policy compiles its own layers, and a request cannot be traced.
    def predict_action_chunk(
        self,
        batch: dict[str, Any],
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        execution_horizon: int | None = None,
        **_: Any,
    ) -> Tensor:
        """(batch, horizon, width). `prev_chunk_left_over` is ([batch,] steps, width), from an earlier result."""
        self._check_speed(self.config.speed)
        requests = self._requests(batch)
        rtc = self.config.rtc_config
        if prev_chunk_left_over is not None and (rtc is None or rtc.enabled):
            left_overs = prev_chunk_left_over.float().cpu().expand(len(requests), -1, -1).numpy()
            for request, left_over in zip(requests, left_overs, strict=True):
                request |= {LEFT_OVER: _without_padding(left_over), DELAY: inference_delay}
                request["execution_horizon"] = execution_horizon or (rtc and rtc.execution_horizon)
                if rtc is not None:
                    request["prefix_attention_schedule"] = rtc.prefix_attention_schedule.value
                    request["max_guidance_weight"] = rtc.max_guidance_weight
        if isinstance(self.policy, Policy):
            replies = self.policy.infer_batch(requests)
        else:
            replies = [self.policy.infer(request) for request in requests]
        return torch.from_numpy(np.stack([reply["actions"] for reply in replies]))

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        refuse_training()

    def get_optim_params(self) -> NoReturn:
        refuse_training()

    def _check_fit(self) -> None:
        config, metadata = self.config, self.metadata
        exported = (list(config.cameras), config.action_feature.shape[0])
        if (served := (metadata["cameras"], metadata["action_dim"])) != exported:
            raise SettingsError(
                f"The policy's cameras and action width are {served}, and {config.pretrained_path} has {exported}.",
                "Export the checkpoint that the server runs, and give that folder as --policy.path.",
            )
        if config.flow_steps not in (None, metadata.get("flow_steps")):
            raise SettingsError("--policy.flow_steps cannot change a server.", "Give --flow-steps to the server.")
        if not 1 <= config.n_action_steps <= metadata["action_horizon"]:
            raise SettingsError(
                f"--policy.n_action_steps is {config.n_action_steps}.", f"Give 1 to {metadata['action_horizon']}."
            )

    def _requests(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        config = self.config
        if missing := [key for key in config.input_features if key not in batch]:
            offered = ", ".join(key for key in batch if key.startswith("observation."))
            raise SettingsError(
                f"The policy needs {', '.join(missing)}, and the observation has {offered}.",
                "Name the robot's cameras as the dataset did, or give lerobot a --rename_map.",
            )
        requests = []
        for row in range(len(batch[next(iter(config.input_features))])):
            request: dict[str, Any] = {"task": self._task(batch, row), "speed": config.speed}
            for camera, key in config.cameras.items():
                request[camera] = _frame(batch[key][row])
                # A small frame is quicker to send, but another library's resize must start from the whole one.
                if self.metadata.get("image_resize", "robostage") == "robostage":
                    request[camera] = resize_to_fit(request[camera], self.metadata["image_size"])
            if OBS_STATE in batch:
                request[self.metadata["state_column"]] = batch[OBS_STATE][row].float().cpu().numpy()
            if self._last_actions is not None:
                request["last_action"] = self._last_actions[row].numpy()
            requests.append(request | {"max_step": config.max_step})
        return requests

    def _task(self, batch: dict[str, Any], row: int) -> str:
        tasks = batch.get("task") or ""
        task = (tasks if isinstance(tasks, str) else tasks[row]) or self.config.default_task
        if task is None:
            raise SettingsError("The policy knows several tasks, and was told none.", "Give lerobot a --task.")
        return task


def _load(config: RobostageConfig) -> Policy:
    folder = Path(config.pretrained_path)
    if not folder.is_dir():
        folder = Path(snapshot_download(folder.as_posix(), revision=config.pretrained_revision))
    policy = Policy.load(folder, device=config.device, seed=config.seed, flow_steps=config.flow_steps)
    policy.warm_up(fast_paths=config.fast_paths)
    return policy


def _frame(image_CHW: Tensor) -> np.ndarray:
    """The camera's own bytes again, which are a quarter of the floats to send."""
    if image_CHW.is_floating_point():
        image_CHW = (image_CHW * 255).round().clamp(0, 255)
    return image_CHW.to("cpu", torch.uint8).permute(1, 2, 0).contiguous().numpy()


def _without_padding(actions: np.ndarray) -> np.ndarray:
    """lerobot fills a short left-over with rows of zeros. As targets, they would pull every joint to zero."""
    return actions[: np.flatnonzero(actions.any(axis=1)).max(initial=-1) + 1]
