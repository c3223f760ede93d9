"""lerobot's own ACT, diffusion and SmolVLA, with the `--policy.*` flags that give them a speed."""

from dataclasses import dataclass
from typing import Any

from lerobot.configs import PolicyFeature, PreTrainedConfig
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig

from robostage.core.errors import SettingsError
from robostage.core.robot.speeds import Auto, check_speed

SPEED_INPUTS = 2  # the logarithm of the speed, and whether it is a ceiling
_VERSION = 1


@dataclass
class SpeedFlags:
    # For training: each sample's speed is drawn from between these.
    speed_range: tuple[float, float] = (0.5, 2.0)
    # For training: also learn the speed auto, under ceilings up to this.
    auto_up_to: float | None = None
    # For training with auto: what `robostage train profile --search` found.
    profile: str | None = None
    # For training: a TOML file that says what the actions mean. By default it is the dataset's robot.toml.
    robot_file: str | None = None
    # For training: slow down where a retimed motion would exceed this. It is 1 for deltas within ±1.
    action_limit: float | None = None

    # How fast to move, where 1 is the demonstrations' pace, or auto. It is read anew for each chunk.
    speed: float | str = 1.0
    # The ceiling of the speed auto. By default it is the highest that the policy has learnt.
    max_speed: float | None = None
    # The most that an action may change in a step, in the data's units.
    max_step: float | None = None
    # Whether to check the state, the speed and the rate, and to limit each step. It is on except in a simulator.
    limits: bool | None = None
    # Whether to resample the actions when lerobot-rollout's --fps is not the dataset's.
    resample: bool = False

    # The rest is filled in by training, or by `robostage train export` for a policy that knows 1x alone.
    resample_chunks: bool = False
    robot: dict[str, Any] | None = None
    action_feature_names: list[str] | None = None
    format_version: int = _VERSION

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        if self.format_version > _VERSION:
            raise SettingsError("This policy was saved by a later release of robostage.", "Upgrade robostage.")
        if check_speed(self.speed_range[0]) > check_speed(self.speed_range[1]):
            raise SettingsError(f"--policy.speed_range is {self.speed_range}.", "Give the slowest speed first.")
        Auto(self.auto_up_to)
        if self.profile and not self.auto_up_to:
            raise SettingsError("--policy.profile is for the speed auto.", "Also give --policy.auto_up_to.")
        if self.resample_chunks and getattr(self, "temporal_ensemble_coeff", None) is not None:
            raise SettingsError("Resampled chunks cannot be ensembled.", "Give --policy.temporal_ensemble_coeff=null.")

    @property
    def robot_state_feature(self) -> PolicyFeature | None:
        """As the model sees it, with the speed. The normaliser knows only the robot's own numbers."""
        own = super().robot_state_feature  # type: ignore[misc]
        if own is None or self.resample_chunks:
            return own
        return PolicyFeature(own.type, (own.shape[0] + SPEED_INPUTS,))

    @property
    def action_delta_indices(self) -> list[int]:
        """The policy makes each chunk itself, and needs one action to check that it has found its place."""
        return [0]


@PreTrainedConfig.register_subclass("act_speed")
@dataclass
class ACTSpeedConfig(SpeedFlags, ACTConfig):
    pass


@PreTrainedConfig.register_subclass("diffusion_speed")
@dataclass
class DiffusionSpeedConfig(SpeedFlags, DiffusionConfig):
    n_obs_steps: int = 1


@PreTrainedConfig.register_subclass("smolvla_speed")
@dataclass
class SmolVLASpeedConfig(SpeedFlags, SmolVLAConfig):
    pass
