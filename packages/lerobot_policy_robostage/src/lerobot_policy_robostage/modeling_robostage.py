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

from lerobot_policy_robostage.arm_link import ArmLink, Command, stack_chunks
from lerobot_policy_robostage.configuration_robostage import RobostageConfig, refuse_training
from robostage.core.client import PolicyClient
from robostage.core.client.request_values import DELAY, LEFT_OVER
from robostage.core.errors import SettingsError
from robostage.core.files import read_json
from robostage.core.progress import say
from robostage.core.recorded_policy import RecordedPolicy
from robostage.train.checkpoint.files import DESCRIPTION_FILE
from robostage.train.data.images import resize_to_fit
from robostage.train.model.config import STAND_IN
from robostage.train.policy import Policy
from robostage.train.policy.info import METADATA_KEY


class RobostagePolicy(PreTrainedPolicy):
    config_class = RobostageConfig
    name = "robostage"

    def __init__(self, config: RobostageConfig, **_: Any) -> None:
        super().__init__(config)
        if config.pretrained_path is None:
            refuse_training()
        self.policy = PolicyClient(config.server, timeout=config.timeout) if config.server else _load(config)
        self.metadata = self.policy.metadata
        self.link = ArmLink(config, self.metadata)
        self._check_fit()
        if self.metadata["stand_in"]:
            say(f"This policy is {STAND_IN}.")
        if rate := self.metadata["rate"]:
            say(f"This policy's speeds hold at {rate:g} Hz.")
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: RobostageConfig | None = None, **_: Any
    ) -> Self:
        config = config or PreTrainedConfig.from_pretrained(pretrained_name_or_path)
        config.pretrained_path = Path(pretrained_name_or_path)
        return cls(config).eval()

    @property
    def recorded(self) -> RecordedPolicy:
        told = self.metadata[METADATA_KEY]
        return RecordedPolicy(told["run"], told["run_id"], told["step"])

    def reset(self) -> None:
        self._queue: deque[np.ndarray] = deque()
        self.link.reset()

    def attach(self, rate: float, state_names: list[str] | None, action_names: list[str]) -> Command:
        return self.link.attach(rate, state_names, action_names)

    def supports_rtc(self) -> bool:
        return True

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        def from_queue() -> np.ndarray:
            if not self._queue:
                self._queue.extend(self._chunks(self._requests(batch))[:, : self.config.n_action_steps].swapaxes(0, 1))
            return self._queue.popleft()

        return torch.from_numpy(self.link.actions(lambda: _states(batch, self._rows(batch)), from_queue))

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
        chunks = self._chunks(requests)
        for row, request in enumerate(requests):
            running = next(iter(request.get(LEFT_OVER, ())), None)
            chunks[row] = self.link.limited_chunk(request[self.metadata["state_column"]], chunks[row], running)
        return torch.from_numpy(chunks)

    def _chunks(self, requests: list[dict[str, Any]]) -> np.ndarray:
        self.link.checked_speed()
        if isinstance(self.policy, Policy):
            replies = self.policy.infer_batch(requests)
        else:
            replies = [self.policy.infer(request) for request in requests]
        return stack_chunks([reply["actions"] for reply in replies])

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
        if config.server and (theirs := _served_step(metadata)) != (own := _exported_step(config)):
            raise SettingsError(
                f"{config.server} runs {theirs}, and {config.pretrained_path} was exported from {own}.",
                "Serve that export, or export the checkpoint that the server runs and give it as --policy.path.",
            )
        if config.flow_steps not in (None, metadata.get("flow_steps")):
            raise SettingsError("--policy.flow_steps cannot change a server.", "Give --flow-steps to the server.")
        if config.resample_chunks and not metadata.get("resample_chunks"):
            raise SettingsError(
                "--policy.resample_chunks cannot change a server.", "Give --resample-chunks to the server."
            )
        if not 1 <= config.n_action_steps <= metadata["action_horizon"]:
            raise SettingsError(
                f"--policy.n_action_steps is {config.n_action_steps}.", f"Give 1 to {metadata['action_horizon']}."
            )

    def _requests(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        config = self.config
        requests = []
        for row, state in enumerate(_states(batch, self._rows(batch))):
            request: dict[str, Any] = self.link.request(state) | {"task": self._task(batch, row)}
            for camera, key in config.cameras.items():
                request[camera] = _frame(batch[key][row])
                # A small frame is quicker to send, but another library's resize must start from the whole one.
                if self.metadata.get("image_resize", "robostage") == "robostage":
                    request[camera] = resize_to_fit(request[camera], self.metadata["image_size"])
            requests.append(request | {"last_action": self.link.starts.get(row)})
        return requests

    def _rows(self, batch: dict[str, Any]) -> int:
        if missing := [key for key in self.config.input_features if key not in batch]:
            offered = ", ".join(key for key in batch if key.startswith("observation."))
            raise SettingsError(
                f"The policy needs {', '.join(missing)}, and the observation has {offered}.",
                "Name the robot's cameras as the dataset did, or give lerobot a --rename_map.",
            )
        return len(batch[next(iter(self.config.input_features))])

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
    policy = Policy.load(
        folder,
        device=config.device,
        seed=config.seed,
        flow_steps=config.flow_steps,
        resample_chunks=config.resample_chunks,
    )
    policy.warm_up(fast_paths=config.fast_paths)
    return policy


def _served_step(metadata: dict[str, Any]) -> str:
    return f"step {metadata['step']} of the run {metadata.get(METADATA_KEY, {}).get('run_id')}"


def _exported_step(config: RobostageConfig) -> str:
    folder = Path(config.pretrained_path)
    if not folder.is_dir():
        folder = Path(
            snapshot_download(folder.as_posix(), revision=config.pretrained_revision, allow_patterns="*.json")
        )
    description = read_json(folder / DESCRIPTION_FILE)
    return f"step {description['step']} of the run {description['run_id']}"


def _states(batch: dict[str, Any], rows: int) -> list[np.ndarray | None]:
    return list(batch[OBS_STATE].float().cpu().numpy()) if OBS_STATE in batch else [None] * rows


def _frame(image_CHW: Tensor) -> np.ndarray:
    """The camera's own bytes again, which are a quarter of the floats to send."""
    if image_CHW.is_floating_point():
        image_CHW = (image_CHW * 255).round().clamp(0, 255)
    return image_CHW.to("cpu", torch.uint8).permute(1, 2, 0).contiguous().numpy()


def _without_padding(actions: np.ndarray) -> np.ndarray:
    """lerobot fills a short left-over with rows of zeros. As targets, they would pull every joint to zero."""
    return actions[: np.flatnonzero(actions.any(axis=1)).max(initial=-1) + 1]
