"""What a run learns and how. Importing this does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from robostage.core.retime.settings import STOCK_ACTION_LIMIT
from robostage.core.robot.speeds import check_speed
from robostage.core.settings import Settings, setting
from robostage.train.configs.pairs import PairsConfig
from robostage.train.configs.rollouts import RolloutsConfig
from robostage.train.data.config import DataConfig
from robostage.train.model.config import ModelConfig, Trainable, config_class
from robostage.train.model.pi05.config import Pi05Config

_PANDA_ACTIONS = 7
_PLAIN_OBJECTIVES = ("flow_matching", "tracks")

_LARGEST_FACTOR = 1e30  # a larger one overflows float32


@dataclass(frozen=True)
class LearningRate(Settings):
    """A linear warm-up to `peak_lr`, and then a cosine to `decay_lr` or, without that, a flat rate."""

    flag_prefix = "lr-schedule."
    peak_lr: float = setting(5e-5, "The rate after the warm-up.", above=0, at_most=_LARGEST_FACTOR)
    warmup_steps: int = setting(
        10_000, "Steps of linear warm-up.", at_least=0, shown_default="the preset's, up to a third of a new run"
    )
    decay_lr: float | None = setting(None, "Fall to this rate along a cosine.", at_least=0, at_most=_LARGEST_FACTOR)
    decay_steps: int | None = setting(None, "Where the cosine ends.", at_least=0, shown_default="with the run")

    def at(self, step: int, run_steps: int) -> float:
        """The rate of the update that follows `step` earlier ones."""
        if step < self.warmup_steps:
            return self.peak_lr * (step + 1) / (self.warmup_steps + 1)
        if self.decay_lr is None:
            return self.peak_lr
        progress = min((step - self.warmup_steps) / max((self.decay_steps or run_steps) - self.warmup_steps, 1), 1)
        floor = min(self.decay_lr, self.peak_lr)
        return floor + (self.peak_lr - floor) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class AdamW(Settings):
    flag_prefix = "optimizer."
    b1: float = 0.9
    b2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = setting(1e-10, "AdamW's weight decay.", at_least=0, at_most=1000)
    clip_gradient_norm: float = setting(1.0, "The largest norm that a gradient keeps.", above=0)


@dataclass(frozen=True)
class Lora(Settings):
    """The ranks are openpi's."""

    flag_prefix = "lora."
    rank: int = setting(16, "The rank of Gemma's adapters.", at_least=1, at_most=1024, shown_default="16")
    expert_rank: int = setting(
        32, "The rank of the action expert's adapters.", at_least=1, at_most=1024, shown_default="32"
    )
    image_encoder: bool = setting(False, "Also train SigLIP in full, as openpi does. It takes 7.5 GB more.")


@dataclass(frozen=True)
class TrainConfig(Settings):
    """Everything that decides a run's weights, with its length and its intervals. Checkpoints record it.

    A new setting's default must be what runs did before it existed, since their checkpoints are read with it.
    """

    name: str
    model: Pi05Config | ModelConfig  # the flags are PI0.5's
    data: DataConfig
    lr_schedule: LearningRate = LearningRate()
    optimizer: AdamW = AdamW()
    batch_size: int = setting(64, "Samples in one update, over all processes.", at_least=1, at_most=65_536)
    num_train_steps: int = setting(30_000, "Raise it to continue a finished run.", at_least=1)
    seed: int = setting(42, "Decides the samples, the noise and fresh weights.", at_least=0, below=2**63)
    ema_decay: float | None = setting(0.999, "The decay of the weights' EMA; 0 keeps none.", above=0, below=1)
    precision: Literal["mixed", "bfloat16", "float32"] = setting("mixed", "mixed is bf16 compute on float32 weights.")
    trainable: Trainable = setting("all", "What learns. lora and expert suit one small GPU.")
    action_loss_weight: float = setting(
        1.0, "The action loss's share of the loss.", at_least=0, at_most=_LARGEST_FACTOR
    )
    track_loss_weight: float = setting(
        1.0, "The track loss's share, in the track configs.", at_least=0, at_most=_LARGEST_FACTOR
    )
    log_interval: int = setting(100, "Steps between lines of metrics.", at_least=1)
    save_interval: int = setting(1000, "Steps between checkpoints.", at_least=1)
    eval_interval: int = setting(1000, "Steps between measurements of held-out loss.", at_least=1)
    eval_samples: int = setting(256, "Held-out frames measured at each speed.", at_least=1, at_most=10**6)
    eval_speed_set: tuple[float, ...] = setting(
        (), "Speeds for held-out loss and `eval`.", shown_default="those trained"
    )
    lora: Lora = Lora()
    objective: str | None = setting(
        None,
        "What to minimise: flow_matching, tracks, clone_rollouts, clone_winners, preference, or one of your own.",
        shown_default="by the model, the rollouts and the pairs",
    )
    extends: str | None = None
    """The preset behind a config from a file, which has the file's name."""
    pairs: PairsConfig = setting(PairsConfig())
    noises_per_prefix: int = setting(
        1, "Noisy copies of each chunk that share one pass over its images and prompt.", at_least=1, at_most=64
    )
    model_kind: str = Pi05Config.kind
    """Set from `model`, so that a stored config tells which class to read it with."""
    rollouts: RolloutsConfig = setting(RolloutsConfig())

    def __post_init__(self) -> None:
        super().__post_init__()
        chunk_steps = self.model.action_horizon if self.data.relative_actions is not False else None
        if self.data.chunk_steps != chunk_steps:
            object.__setattr__(self, "data", replace(self.data, chunk_steps=chunk_steps))
        object.__setattr__(self, "eval_speed_set", tuple(dict.fromkeys(self.eval_speed_set)))
        object.__setattr__(self, "model_kind", self.model.kind)
        if not self.model.takes_several_chunks:
            self.require("noises_per_prefix", self.noises_per_prefix == 1, "1 for this model")
            self.data.require("shared_prefix", not self.data.shared_prefix, "off for this model")
        has_tracks = self.model.track_head_dim > 0
        self.require("trainable", has_tracks or self.trainable != "track_head", "another part, with no track head")
        learns = self.action_loss_weight > 0 or (has_tracks and self.track_loss_weight > 0)
        self.require("action_loss_weight", learns, "above 0, since there is no other loss")
        ignores_pairs = self.pairs.folders and not self.reads_pairs
        ignores_rollouts = (self.rollouts.datasets or self.rollouts.corrections) and not self.reads_rollouts
        self.require("objective", not ignores_rollouts, "clone_rollouts, for the --rollouts flags to count")
        self.require("objective", not ignores_pairs, "clone_winners or preference, for the --pairs flags to count")
        for speed in (*self.data.speeds, *self.eval_speeds):
            self.model.check_speed(check_speed(speed))
        for automatic in self.data.automatic_speeds:
            self.model.require(
                "speed_integration", self.model.speed_integration != "none", "text or modulation for auto"
            )
            self.model.check_speed(automatic)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        if isinstance(values, Mapping) and isinstance(values.get("model"), Mapping):
            model = config_class(values.get("model_kind", Pi05Config.kind)).from_dict(values["model"])
            values = {**values, "model": model}
        return super().from_dict(values)

    @property
    def preset_name(self) -> str:
        return self.extends or self.name

    @property
    def objective_name(self) -> str:
        usual = "tracks" if self.model.track_head_dim else "flow_matching"
        if self.rollouts.datasets or self.rollouts.corrections:
            usual = "clone_rollouts"
        return self.objective or ("clone_winners" if self.pairs.folders else usual)

    @property
    def reads_pairs(self) -> bool:
        """A user's own objective may read both these and rollouts."""
        return self.objective_name not in (*_PLAIN_OBJECTIVES, "clone_rollouts")

    @property
    def reads_rollouts(self) -> bool:
        return self.objective_name not in (*_PLAIN_OBJECTIVES, "clone_winners", "preference")

    @property
    def eval_speeds(self) -> tuple[float, ...]:
        return self.eval_speed_set or self.data.speeds

    @property
    def controller(self) -> Literal["stock", "widened"] | None:
        """The simulator's controller that can follow this policy: the stock one if retiming keeps actions in its range.

        Neither takes anything but seven deltas.
        """
        limit, robot = self.data.action_limit, self.data.robot
        if self.data.action_space == "absolute" or (robot and len(robot.action_dims) != _PANDA_ACTIONS):
            return None
        return "stock" if limit is not None and limit <= STOCK_ACTION_LIMIT else "widened"

    def learning_settings(self) -> dict[str, Any]:
        """What must stay the same when a run is resumed. Its length, intervals and paths may change."""
        free = ("num_train_steps", "log_interval", "save_interval", "eval_interval", "eval_samples", "eval_speed_set")
        settings = {name: value for name, value in self.to_dict().items() if name not in free}
        pairs = self.pairs.learning_settings(prefers=self.objective_name == "preference")
        return settings | {
            "data": self.data.sample_settings(),
            "pairs": pairs,
            "rollouts": self.rollouts.learning_settings(),
        }
