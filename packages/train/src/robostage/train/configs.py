"""What a run learns and how, and the named presets. Importing this does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.fingerprints import to_jsonable
from robostage.train.data.config import DataConfig
from robostage.train.model.config import Pi05Config, VisionConfig
from robostage.train.objectives import objective_names
from robostage.train.retime.settings import STOCK_ACTION_LIMIT, check_speed

__all__ = ["CONFIG_NAMES", "AdamW", "LearningRate", "Lora", "TrainConfig", "get_config"]

PRECISIONS = ("mixed", "bfloat16", "float32")
TRAINABLE_PARTS = ("all", "lora", "expert", "track_head")

_TRACK_NUMBERS = 78  # x and y of 39 points


def _require(holds: bool, flag: str, value: object, wanted: str) -> None:
    if not holds:
        raise SettingsError(f"{flag} is {value!r}.", f"It must be {wanted}.")


@dataclass(frozen=True)
class LearningRate:
    """A linear warm-up to `peak_lr`, then a cosine to `decay_lr` at `decay_steps`.

    Without `decay_lr` the rate stays flat. Without `decay_steps` the cosine ends with the run.
    """

    peak_lr: float = 5e-5
    warmup_steps: int = 10_000
    decay_lr: float | None = None
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        _require(0 < self.peak_lr < math.inf, "--lr-schedule.peak-lr", self.peak_lr, "above 0")
        for name in ("warmup_steps", "decay_lr", "decay_steps"):
            value = getattr(self, name)
            _require(0 <= (value or 0) < math.inf, f"--lr-schedule.{name.replace('_', '-')}", value, "0 or more")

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
class AdamW:
    b1: float = 0.9
    b2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 1e-10
    clip_gradient_norm: float = 1.0

    def __post_init__(self) -> None:
        _require(0 <= self.weight_decay < math.inf, "--optimizer.weight-decay", self.weight_decay, "0 or more")
        _require(self.clip_gradient_norm > 0, "--optimizer.clip-gradient-norm", self.clip_gradient_norm, "above 0")


@dataclass(frozen=True)
class Lora:
    """The ranks of the adapters in Gemma and in the action expert. The defaults are openpi's."""

    rank: int = 16
    expert_rank: int = 32

    def __post_init__(self) -> None:
        _require(self.rank >= 1, "--lora.rank", self.rank, "1 or more")
        _require(self.expert_rank >= 1, "--lora.expert-rank", self.expert_rank, "1 or more")


@dataclass(frozen=True)
class TrainConfig:
    """Everything that decides a run's weights, with its length and its intervals. Checkpoints record it.

    Attributes:
        batch_size: Samples in one update, over all processes.
        ema_decay: None keeps no moving average of the weights.
        precision: "mixed" is bf16 compute on float32 weights; "bfloat16" and "float32" are that throughout.
        trainable: "all", the action "expert" with its heads, or the "track_head".
        eval_speed_set: Where held-out loss is measured, and evaluation's default. Empty is the training speeds.
        eval_samples: Held-out frames measured at each of those speeds, every `eval_interval` steps.
    """

    name: str
    model: Pi05Config
    data: DataConfig
    lr_schedule: LearningRate = LearningRate()
    optimizer: AdamW = AdamW()
    batch_size: int = 64
    num_train_steps: int = 30_000
    seed: int = 42
    ema_decay: float | None = 0.999
    precision: Literal["mixed", "bfloat16", "float32"] = "mixed"
    trainable: Literal["all", "lora", "expert", "track_head"] = "all"
    action_loss_weight: float = 1.0
    track_loss_weight: float = 1.0
    log_interval: int = 100
    save_interval: int = 1000
    eval_interval: int = 1000
    eval_samples: int = 256
    eval_speed_set: tuple[float, ...] = ()
    lora: Lora = Lora()
    objective: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "eval_speed_set", tuple(dict.fromkeys(map(float, self.eval_speed_set))))
        for name in ("batch_size", "num_train_steps", "log_interval", "save_interval", "eval_interval", "eval_samples"):
            self._check(name, getattr(self, name) >= 1, "1 or more")
        self._check("seed", 0 <= self.seed < 2**63, "0 or more")
        self._check("ema_decay", self.ema_decay is None or 0 < self.ema_decay < 1, "between 0 and 1, or 0 for none")
        self._check("precision", self.precision in PRECISIONS, f"one of {', '.join(PRECISIONS)}")
        self._check("trainable", self.trainable in TRAINABLE_PARTS, f"one of {', '.join(TRAINABLE_PARTS)}")
        for name in ("action_loss_weight", "track_loss_weight"):
            self._check(name, 0 <= getattr(self, name) < math.inf, "0 or more")
        has_tracks = self.model.track_head_dim > 0
        self._check("trainable", has_tracks or self.trainable != "track_head", "all or expert, with no track head")
        learns = self.action_loss_weight > 0 or (has_tracks and self.track_loss_weight > 0)
        self._check("action_loss_weight", learns, "above 0, since there is no other loss")
        self._check("objective", self.objective_name in objective_names(), f"one of {', '.join(objective_names())}")
        for speed in (*self.data.speeds, *self.eval_speeds):
            self.model.check_speed(check_speed(speed))

    def _check(self, name: str, holds: bool, wanted: str) -> None:
        _require(holds, f"--{name.replace('_', '-')}", getattr(self, name), wanted)

    @property
    def objective_name(self) -> str:
        return self.objective or ("tracks" if self.model.track_head_dim else "flow_matching")

    @property
    def eval_speeds(self) -> tuple[float, ...]:
        return self.eval_speed_set or self.data.speeds

    @property
    def controller(self) -> Literal["stock", "widened"]:
        """The controller that can follow this policy: the stock one if retiming keeps actions in its range."""
        limit = self.data.action_limit
        return "stock" if limit is not None and limit <= STOCK_ACTION_LIMIT else "widened"

    def learning_settings(self) -> dict[str, Any]:
        """What must stay the same when a run is resumed. Its length, intervals and paths may change."""
        free = ("num_train_steps", "log_interval", "save_interval", "eval_interval", "eval_samples", "eval_speed_set")
        settings = {name: value for name, value in self.to_dict().items() if name not in free}
        return settings | {"data": self.data.sample_settings()}

    def to_dict(self) -> dict[str, Any]:
        return to_jsonable(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        parts = {
            "model": Pi05Config.from_dict(values["model"]),
            "data": DataConfig.from_dict(values["data"]),
            "lr_schedule": LearningRate(**values["lr_schedule"]),
            "optimizer": AdamW(**values["optimizer"]),
            "lora": Lora(**values.get("lora", {})),
        }
        return cls(**{**values, **parts})


def _track_stages(base: TrainConfig, family: str, *stages: dict[str, Any]) -> list[TrainConfig]:
    """The three stages built on `base`, each with its own changes from `stages`."""
    model = replace(base.model, action_horizon=16, state_input=True, max_tokens=400, speed_integration="none")
    align = replace(base, model=model, data=replace(base.data, query_points=True))
    joint = replace(
        align,
        model=replace(model, track_head_dim=_TRACK_NUMBERS),
        data=replace(align.data, include_track_targets=True),
    )
    track = replace(joint, trainable="track_head", action_loss_weight=0.0)
    named = {"stage1_align": align, "stage2_track": track, "stage2p5_joint": joint}
    return [
        replace(config, name=f"pi05_{family}_{name}", **changes)
        for (name, config), changes in zip(named.items(), stages, strict=True)
    ]


_LIBERO = TrainConfig("pi05_libero", Pi05Config(), DataConfig(action_limit=STOCK_ACTION_LIMIT))
_TINY = TrainConfig(
    "pi05_tiny",
    Pi05Config.tiny(speed_integration="text"),
    DataConfig(),
    LearningRate(peak_lr=2e-3, warmup_steps=50, decay_lr=5e-5),
    batch_size=32,
    num_train_steps=600,
    precision="float32",
    log_interval=25,
    save_interval=200,
    eval_interval=200,
    eval_samples=64,
)
# Chosen for closed-loop success in a few core-minutes: each camera is one token, from a plain convolutional network.
_TINY_POLICY = replace(
    _TINY.model,
    vision=VisionConfig(image_size=64, patch_size=64, width=64, depth=0, stem_widths=(8, 16, 32), colour_first=True),
    depth=2,
    prefix_width=64,
    prefix_mlp_width=128,
    time_alpha=4.0,
    sampling_steps=2,
)
_CONFIGS = {
    config.name: config
    for config in (
        TrainConfig(
            "pi05",
            Pi05Config(action_horizon=50, state_input=True, speed_integration="text"),
            DataConfig(),
            LearningRate(peak_lr=2.5e-5, warmup_steps=1000, decay_lr=2.5e-6),
            batch_size=32,
            ema_decay=0.99,
        ),
        _LIBERO,
        replace(_LIBERO, name="pi05_libero_various_speed_all", model=Pi05Config(speed_integration="text")),
        replace(
            _LIBERO,
            name="pi05_libero_speed_embed_softprompt_p8",
            model=Pi05Config(speed_integration="soft_prompt", soft_prompt_p=8, soft_prompt_speeds=(0.75, 1, 1.25, 1.5)),
            batch_size=512,
            lr_schedule=LearningRate(peak_lr=1e-4),
        ),
        *_track_stages(
            _LIBERO,
            "libero",
            {"batch_size": 256},
            {"batch_size": 256, "lr_schedule": LearningRate(peak_lr=3e-5, warmup_steps=5000)},
            {"batch_size": 16, "lr_schedule": LearningRate(peak_lr=2e-5, warmup_steps=5000)},
        ),
        replace(_TINY, model=_TINY_POLICY),
        *_track_stages(
            _TINY,
            "tiny",
            {"num_train_steps": 400},
            {"num_train_steps": 200},
            {"batch_size": 16, "num_train_steps": 1400},
        ),
    )
}

CONFIG_NAMES = tuple(_CONFIGS)


def get_config(name: str) -> TrainConfig:
    """The preset called `name`. Change it with `dataclasses.replace`."""
    if name not in _CONFIGS:
        raise SettingsError(f"There is no config named {name!r}.", choices_hint(name, CONFIG_NAMES))
    return _CONFIGS[name]
