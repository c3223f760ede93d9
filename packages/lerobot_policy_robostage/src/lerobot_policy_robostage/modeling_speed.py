"""lerobot's own policies, told a speed through their state. The models, losses and queues are lerobot's."""

import functools
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from lerobot.utils.constants import ACTION, OBS_STATE
from torch import Tensor

from lerobot_policy_robostage.arm_link import ArmLink, Command, stack_chunks
from lerobot_policy_robostage.configuration_speed import ACTSpeedConfig, DiffusionSpeedConfig, SmolVLASpeedConfig
from lerobot_policy_robostage.rollout import is_loaded_by
from lerobot_policy_robostage.targets import Targets
from lerobot_policy_robostage.units import Units
from robostage.core.errors import SettingsError
from robostage.core.recorded_policy import RecordedPolicy
from robostage.core.retime.chunks import ChunkResampler, resampled_metadata
from robostage.core.retime.settings import RECOMMENDED_CATCH_UP, RetimeSettings
from robostage.core.robot.description import Robot
from robostage.core.robot.speeds import Auto, Speed, top_speed

_OCTAVE = 0.5  # a doubling of the speed, in the state's normalised units; more blurred the state for a small ACT


class WithSpeed:
    """Comes before one of lerobot's policies among the bases."""

    config: Any

    def __init__(self, config: Any, dataset_stats: Any = None, dataset_meta: Any = None, **_: Any) -> None:
        if config.robot_state_feature is None:
            raise SettingsError(f"The speed joins {OBS_STATE}, and there is none.", "Use a dataset with that column.")
        self._dataset_meta, self._targets = dataset_meta, None
        is_training = dataset_meta is not None and (config.robot is None or is_loaded_by("lerobot_train.py"))
        if is_training:
            self._targets = _targets(config, dataset_meta)
            config.robot = self._targets.robot.to_dict()
        elif config.robot is None:
            raise SettingsError("This policy has not been trained.", "Give a checkpoint of it as --policy.path.")
        self._robot = Robot.from_dict(config.robot)
        self._state_units, self._units = Units.of_state_and_action(config, dataset_stats if is_training else None)
        self._resampler = ChunkResampler(_resampling(config, self._robot)) if config.resample_chunks else None
        self.link = ArmLink(config, _metadata(config, self._robot)) if not is_training else None
        self._is_selecting = False
        if is_training:
            self._fit_to_speeds(config)
        super().__init__(config)  # type: ignore[call-arg]

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: str | Path, *, config: Any = None, **options: Any) -> Any:
        config = config or PreTrainedConfig.from_pretrained(pretrained_name_or_path, revision=options.get("revision"))
        if not (options.get("dataset_meta") or config.use_peft):  # with PEFT, this path is that of the base
            config.pretrained_path = Path(pretrained_name_or_path)
        return super().from_pretrained(pretrained_name_or_path, config=config, **options)  # type: ignore[misc]

    @functools.cached_property
    def recorded(self) -> RecordedPolicy:
        """lerobot gives a run no id, so its weights stand for one."""
        checksum = 0
        for weights in self.state_dict().values():  # type: ignore[attr-defined]
            checksum = zlib.crc32(weights.float().cpu().numpy().tobytes(), checksum)
        parts = Path(self.config.pretrained_path).resolve().parts
        if parts[-3:-2] == ("checkpoints",) and parts[-2].isdecimal():
            return RecordedPolicy(parts[-4], f"{checksum:08x}", int(parts[-2]))
        return RecordedPolicy(parts[-1], f"{checksum:08x}", 0)

    def attach(self, rate: float, state_names: list[str] | None, action_names: list[str]) -> Command:
        # lerobot normalises by place, before the policy could put the joints in order.
        for own, known in ((state_names, self._robot.state_names), (action_names, self._robot.action_names)):
            if own and known and set(own) == set(known) and tuple(own) != known:
                raise SettingsError(
                    f"The robot has its joints in the order {', '.join(own)}, and the policy in {', '.join(known)}.",
                    "Set the robot up as it was when the dataset was recorded.",
                )
        return self._link().attach(rate, state_names, action_names)

    def reset(self) -> None:
        super().reset()  # type: ignore[misc]
        if self.link:
            self.link.reset()

    def forward(self, batch: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        self._targets = targets = self._targets or _targets(self.config, self._dataset_meta)
        horizon = getattr(self.config, "chunk_size", None) or self.config.horizon
        # lerobot saves torch's generator with a checkpoint, so a resumed run draws the same speeds.
        speeds = [targets.speed(share) for share in torch.rand(len(batch[ACTION]), dtype=torch.float64).tolist()]
        episodes, indices = (batch[key].flatten().tolist() for key in ("episode_index", "index"))
        firsts = self._units.raw(batch[ACTION][:, 0])
        chunks = list(map(functools.partial(targets.chunk, horizon=horizon), episodes, indices, firsts, speeds))
        retimed = {
            ACTION: self._units.normalised(np.stack([chunk.actions for chunk in chunks]), batch[ACTION]),
            f"{ACTION}_is_pad": torch.from_numpy(~np.stack([chunk.valid for chunk in chunks])).to(batch[ACTION].device),
        }
        return super().forward(self._told(batch, speeds) | retimed, *arguments, **options)  # type: ignore[misc]

    def select_action(self, batch: dict[str, Any], **options: Any) -> Tensor:
        link, select = self._link(), super().select_action  # type: ignore[misc]

        def next_actions() -> np.ndarray:
            self._is_selecting = True
            try:
                return self._units.raw(select(self._told(batch, [link.checked_speed()]), **options))
            finally:
                self._is_selecting = False

        actions = link.actions(lambda: list(self._raw_states(batch)), next_actions)
        return self._units.normalised(actions, batch[OBS_STATE])

    def predict_action_chunk(self, batch: dict[str, Any], **options: Any) -> Tensor:
        link = self._link()
        chunks = super().predict_action_chunk(self._told(batch, [link.checked_speed()]), **options)  # type: ignore[misc]
        if not isinstance(self, SmolVLAPolicy):  # which makes all its chunks in another method
            chunks = self._at_speed(chunks)
        if self._is_selecting or not link.limits_here:
            return chunks
        left_over = options.get("prev_chunk_left_over")
        running = (
            [None] * len(chunks) if left_over is None else self._units.raw(left_over.expand(len(chunks), -1, -1)[:, 0])
        )
        limited = map(link.limited_chunk, self._raw_states(batch), self._units.raw(chunks), running)
        return self._units.normalised(np.stack(list(limited)), chunks)

    def _fit_to_speeds(self, config: Any) -> None:
        """Change what in the policy's own settings would be wrong for retimed chunks."""

    def _link(self) -> ArmLink:
        """A policy in training gets one only if it is run, since 1x may not be among its speeds."""
        self.link = self.link or ArmLink(self.config, _metadata(self.config, self._robot))
        return self.link

    def _told(self, batch: dict[str, Any], speeds: Sequence[Speed]) -> dict[str, Any]:
        """`batch` with a speed for each row, or one for all, in its state."""
        state = batch[OBS_STATE]
        if state.shape[-1] == self.config.robot_state_feature.shape[0]:
            return dict(batch)
        inputs = state.new_tensor([[_OCTAVE * math.log2(top_speed(one)), isinstance(one, Auto)] for one in speeds])
        inputs = inputs.view(len(speeds), *[1] * (state.ndim - 2), -1).expand(*state.shape[:-1], -1)
        return batch | {OBS_STATE: torch.cat([state, inputs], dim=-1)}

    def _raw_states(self, batch: dict[str, Any]) -> np.ndarray:
        states = batch[OBS_STATE] if batch[OBS_STATE].ndim == 2 else batch[OBS_STATE][:, -1]
        return self._state_units.raw(states[:, : len(self._robot.state_dims)])

    def _at_speed(self, chunks: Tensor) -> Tensor:
        if self._resampler is None:
            return chunks
        link, resample = self._link(), self._resampler
        own = [
            resample(chunk, link.checked_speed(), link.starts.get(row))
            for row, chunk in enumerate(self._units.raw(chunks))
        ]
        return self._units.normalised(stack_chunks(own), chunks)


class ACTSpeedPolicy(WithSpeed, ACTPolicy):
    config_class = ACTSpeedConfig
    name = "act_speed"


class DiffusionSpeedPolicy(WithSpeed, DiffusionPolicy):
    config_class = DiffusionSpeedConfig
    name = "diffusion_speed"

    def _fit_to_speeds(self, config: Any) -> None:
        if config.n_obs_steps != 1:
            raise SettingsError(
                "The data's earlier observations are a step apart at 1x, which they would not be at another speed.",
                "Give --policy.n_obs_steps=1.",
            )
        # The sampler clips to the range of the data at 1x, which faster deltas leave.
        fastest, deltas = max(1, *config.speed_range, config.auto_up_to or 1), self._robot.columns_of("delta")
        ends = np.array([[one.low, one.high] for one in self._robot.motions]).T * fastest * (1 + RECOMMENDED_CATCH_UP)
        furthest = np.abs(ends * self._units.scale + self._units.shift)[:, deltas].max(initial=0)
        config.clip_sample_range = max(config.clip_sample_range, float(furthest))


class SmolVLASpeedPolicy(WithSpeed, SmolVLAPolicy):
    config_class = SmolVLASpeedConfig
    name = "smolvla_speed"

    def supports_rtc(self) -> bool:
        return not self.config.resample_chunks

    def _fit_to_speeds(self, config: Any) -> None:
        if config.robot_state_feature.shape[0] > config.max_state_dim:
            raise SettingsError("The state leaves no room for the speed.", "Raise --policy.max_state_dim by 2.")

    def _get_action_chunk(self, batch: dict[str, Any], *arguments: Any, **options: Any) -> Tensor:
        return self._at_speed(super()._get_action_chunk(batch, *arguments, **options))


def _targets(config: Any, dataset_meta: Any) -> Targets:
    if config.resample_chunks or dataset_meta is None:
        raise SettingsError(
            "Only a policy that is made with a dataset, and does not resample its chunks, can be trained.",
            f"Run `lerobot-train --policy.type={config.type}`.",
        )
    return Targets(config, dataset_meta)


def _resampling(config: Any, robot: Robot) -> RetimeSettings:
    lag = 1 if config.action_limit else robot.lag or 1
    return RetimeSettings.for_controller(
        "widened", parts=robot.parts, action_limit=config.action_limit, tracking_lag=lag
    )


def _metadata(config: Any, robot: Robot) -> dict[str, Any]:
    """What our server would tell a client of this policy."""
    speeds = {"speeds": config.speed_range, "speed_range": config.speed_range, "max_speed": config.auto_up_to}
    told = resampled_metadata() if config.resample_chunks else {"speed_integration": "state", **speeds}
    return {"robot": config.robot, "state_column": OBS_STATE, "rate": robot.fps, **told}
