"""The `--policy.*` flags. `robostage train export --format lerobot-plugin` writes their starting values."""

from dataclasses import dataclass, field
from typing import NoReturn

from lerobot.configs import PreTrainedConfig
from lerobot.policies.rtc.configuration_rtc import RTCConfig

from robostage.core.errors import SettingsError


def refuse_training() -> NoReturn:
    raise SettingsError(
        "lerobot can run a robostage policy, but cannot train or make one.",
        "Train with `robostage train run`, export with --format lerobot-plugin, and give that folder as --policy.path.",
    )


@PreTrainedConfig.register_subclass("robostage")
@dataclass
class RobostageConfig(PreTrainedConfig):
    # How fast to move, where 1 is the demonstrations' pace, or auto. It is read anew for each chunk.
    speed: float | str = 1.0
    # The address of `robostage train serve`, such as ws://127.0.0.1:8000. With it, no weights are loaded here.
    server: str | None = None
    # Seconds to wait for the server.
    timeout: float = 5.0
    # The most that an action may change in a step, in the data's units. A faster chunk is slowed down.
    max_step: float | None = None
    # The actions of each chunk that run before the policy looks again, without --inference.type=rtc.
    n_action_steps: int = 5
    # Of the sampling noise.
    seed: int = 0
    # Euler steps for a chunk, in place of the checkpoint's own. A server has its own --flow-steps.
    flow_steps: int | None = None
    # On a GPU: compiled layers and CUDA graphs, which take a few minutes to set up.
    fast_paths: bool = True
    # For each camera of the training data, its key in lerobot's observations.
    cameras: dict[str, str] = field(default_factory=dict)
    # The task of an observation that has none.
    default_task: str | None = None
    # The joints of the training data. A robot's own are matched to them by name.
    action_feature_names: list[str] | None = None
    # lerobot-rollout sets this from its --inference.rtc flags.
    rtc_config: RTCConfig | None = None
    # Whether to check the state, the speed and the rate, and to limit each step. It is on except under lerobot-eval.
    limits: bool | None = None
    # Whether to resample the actions when lerobot-rollout's --fps is not the dataset's.
    resample: bool = False
    # The ceiling of the speed auto. By default it is the highest that the policy has learnt.
    max_speed: float | None = None
    # Whether to tell the policy 1x and retime its chunks to the speed. A server has its own --resample-chunks.
    resample_chunks: bool = False

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> NoReturn:
        refuse_training()

    def get_scheduler_preset(self) -> None:
        return None

    def validate_features(self) -> None:
        """The policy checks each observation itself, and names what it expected."""
