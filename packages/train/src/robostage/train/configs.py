"""What a run learns and how, and the named presets. Importing this does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.settings import Settings, setting
from robostage.train.config_files import ConfigFile, is_config_file
from robostage.train.data.config import DataConfig
from robostage.train.improve.pairs_config import PairsConfig
from robostage.train.model.config import Pi05Config, Trainable, VisionConfig
from robostage.train.objectives import objective_names
from robostage.train.retime.settings import STOCK_ACTION_LIMIT, check_speed
from robostage.train.toml_files import blaming

__all__ = ["CONFIG_NAMES", "AdamW", "LearningRate", "Lora", "TrainConfig", "get_config"]

_TRACK_NUMBERS = 78  # x and y of 39 points
_PANDA_ACTIONS = 7
# At full size these add 1% to 4% to a step's arithmetic. In the tiny model they cost more than they teach.
_FULL_SIZE_NOISES = 4


@dataclass(frozen=True)
class LearningRate(Settings):
    """A linear warm-up to `peak_lr`, and then a cosine to `decay_lr` or, without that, a flat rate."""

    flag_prefix = "lr-schedule."
    peak_lr: float = setting(5e-5, "The rate after the warm-up.", above=0)
    warmup_steps: int = setting(
        10_000, "Steps of linear warm-up.", at_least=0, shown_default="the preset's, up to a third of a new run"
    )
    decay_lr: float | None = setting(None, "Fall to this rate along a cosine.", at_least=0)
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
    weight_decay: float = setting(1e-10, "AdamW's weight decay.", at_least=0)
    clip_gradient_norm: float = setting(1.0, "The largest norm that a gradient keeps.", above=0)


@dataclass(frozen=True)
class Lora(Settings):
    """The ranks are openpi's."""

    flag_prefix = "lora."
    rank: int = setting(16, "The rank of Gemma's adapters.", at_least=1, shown_default="16")
    expert_rank: int = setting(32, "The rank of the action expert's adapters.", at_least=1, shown_default="32")
    image_encoder: bool = setting(False, "Also train SigLIP in full, as openpi does. It takes 7.5 GB more.")


@dataclass(frozen=True)
class TrainConfig(Settings):
    """Everything that decides a run's weights, with its length and its intervals. Checkpoints record it.

    A new setting's default must be what runs did before it existed, since their checkpoints are read with it.
    """

    name: str
    model: Pi05Config
    data: DataConfig
    lr_schedule: LearningRate = LearningRate()
    optimizer: AdamW = AdamW()
    batch_size: int = setting(64, "Samples in one update, over all processes.", at_least=1)
    num_train_steps: int = setting(30_000, "Raise it to continue a finished run.", at_least=1)
    seed: int = setting(42, "Decides the samples, the noise and fresh weights.", at_least=0, below=2**63)
    ema_decay: float | None = setting(0.999, "The decay of the weights' EMA; 0 keeps none.", above=0, below=1)
    precision: Literal["mixed", "bfloat16", "float32"] = setting("mixed", "mixed is bf16 compute on float32 weights.")
    trainable: Trainable = setting("all", "What learns. lora and expert suit one small GPU.")
    action_loss_weight: float = setting(1.0, "The action loss's share of the loss.", at_least=0)
    track_loss_weight: float = setting(1.0, "The track loss's share, in the track configs.", at_least=0)
    log_interval: int = setting(100, "Steps between lines of metrics.", at_least=1)
    save_interval: int = setting(1000, "Steps between checkpoints.", at_least=1)
    eval_interval: int = setting(1000, "Steps between measurements of held-out loss.", at_least=1)
    eval_samples: int = setting(256, "Held-out frames measured at each speed.", at_least=1)
    eval_speed_set: tuple[float, ...] = setting(
        (), "Speeds for held-out loss and `eval`.", shown_default="those trained"
    )
    lora: Lora = Lora()
    objective: str | None = setting(
        None, f"What to minimise: {', '.join(objective_names())}.", shown_default="by the model and the pairs"
    )
    extends: str | None = None
    """The preset behind a config from a file, which has the file's name."""
    pairs: PairsConfig = setting(PairsConfig())
    noises_per_prefix: int = setting(
        1, "Noisy copies of each chunk that share one pass over its images and prompt.", at_least=1, at_most=64
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        chunk_steps = self.model.action_horizon if self.data.relative_actions else None
        if self.data.chunk_steps != chunk_steps:
            object.__setattr__(self, "data", replace(self.data, chunk_steps=chunk_steps))
        object.__setattr__(self, "eval_speed_set", tuple(dict.fromkeys(self.eval_speed_set)))
        has_tracks = self.model.track_head_dim > 0
        self.require("trainable", has_tracks or self.trainable != "track_head", "another part, with no track head")
        learns = self.action_loss_weight > 0 or (has_tracks and self.track_loss_weight > 0)
        self.require("action_loss_weight", learns, "above 0, since there is no other loss")
        self.require("objective", self.objective_name in objective_names(), f"one of {', '.join(objective_names())}")
        ignores_pairs = self.pairs != PairsConfig() and self.objective_name in ("flow_matching", "tracks")
        self.require("objective", not ignores_pairs, "clone_winners or preference, for the --pairs flags to count")
        for speed in (*self.data.speeds, *self.eval_speeds):
            self.model.check_speed(check_speed(speed))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Data settings with no version were stored by release 0.1."""
        if isinstance(values, Mapping) and isinstance(values.get("data"), Mapping):
            values = {**values, "data": {"version": 1, **values["data"]}}
        return super().from_dict(values)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with a user's `changes`, from flags or a file, and with what those imply for other settings."""
        changes, data, model = dict(changes), dict(changes.get("data", {})), dict(changes.get("model", {}))
        if data.get("speed_range"):
            data.setdefault("online_sliding_speeds", ())
        elif "online_sliding_speeds" in data:
            data["speed_range"] = None
        if "action_limit" in data:
            data["limits_only_deltas"] = False
        elif data.get("action_space") == "absolute" and self.data.action_limit == STOCK_ACTION_LIMIT:
            data["action_limit"] = None  # that is the range of LIBERO's controller of deltas
        changes["data"] = self.data.updated(data)
        if model.get("speed_integration", self.model.speed_integration) == "soft_prompt":
            model.setdefault("soft_prompt_speeds", self.model.soft_prompt_speeds or changes["data"].speeds)
        elif model.keys() & {"soft_prompt_p", "soft_prompt_speeds"}:
            raise SettingsError(
                "The --model.soft-prompt flags would do nothing, since this run has no soft prompt.",
                "Add --data.speed-integration soft_prompt, or drop them.",
            )
        if "lora" in changes and changes.get("trainable", self.trainable) != "lora":
            raise SettingsError("The --lora flags would do nothing in this run.", "Add --trainable lora, or drop them.")
        if changes.get("ema_decay") == 0:
            changes["ema_decay"] = None
        return self.updated(changes | {"model": model})

    @property
    def preset_name(self) -> str:
        return self.extends or self.name

    @property
    def objective_name(self) -> str:
        usual = "tracks" if self.model.track_head_dim else "flow_matching"
        return self.objective or ("clone_winners" if self.pairs.folders else usual)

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
        return settings | {"data": self.data.sample_settings(), "pairs": self.pairs.learning_settings()}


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


_LIBERO = TrainConfig(
    "pi05_libero",
    Pi05Config(),
    DataConfig(action_limit=STOCK_ACTION_LIMIT, limits_only_deltas=True),
    noises_per_prefix=_FULL_SIZE_NOISES,
)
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
# For pushing a block to a pose, from pixels. docs/benchmarks.md has what it has reached.
_PUSHT_VISION = VisionConfig(
    48,
    48,
    128,
    depth=3,
    heads=1,
    mlp_width=384,
    stem_widths=(16, 32),
    colour_first=True,
    keypoints=32,
    reads_numbers=True,
)
_TINY_PUSHT = replace(
    _TINY,
    name="pi05_tiny_pusht",
    model=Pi05Config.tiny(
        vision=_PUSHT_VISION,
        action_horizon=12,
        action_dim=2,
        speed_integration="modulation",
        depth=2,
        heads=1,
        head_dim=64,
        prefix_width=64,
        prefix_mlp_width=64,
        expert_width=64,
        expert_mlp_width=128,
        vocab_size=64,
        number_slots=3,
        time_alpha=2.0,
    ),
    # The rest of Push-T's state is the block's pose, which the policy has to see for itself.
    data=DataConfig(
        state_dims=("0-1",), online_sliding_speeds=(0.5, 1, 1.5), relative_actions=True, augment=False, tracking_lag=2.3
    ),
    lr_schedule=LearningRate(peak_lr=2e-3, warmup_steps=200, decay_lr=5e-5),
    optimizer=AdamW(b2=0.99, weight_decay=0.05),
    batch_size=64,
    num_train_steps=10_000,
    log_interval=250,
    save_interval=1000,
    eval_interval=1000,
    eval_samples=256,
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
            noises_per_prefix=_FULL_SIZE_NOISES,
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
        _TINY_PUSHT,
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
    """The preset called `name`, or the config in the TOML file of that name. Change it with `dataclasses.replace`."""
    if is_config_file(name):
        file = ConfigFile.read(name, TrainConfig)
        preset = extended_preset(file)
        with blaming(file.path):
            return preset.changed(file.changes)
    return _preset(name)


def extended_preset(file: ConfigFile) -> TrainConfig:
    """The preset that `file` extends, under the file's name and still without its changes."""
    with blaming(file.path):
        return replace(_preset(file.extends), name=file.path.stem, extends=file.extends)


def _preset(name: str) -> TrainConfig:
    if name not in _CONFIGS:
        remedy = f"{choices_hint(name, CONFIG_NAMES)} A config file's name ends in .toml."
        raise SettingsError(f"There is no config named {name!r}.", remedy)
    return _CONFIGS[name]
