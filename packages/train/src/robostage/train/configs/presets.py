"""The named configs."""

from dataclasses import replace
from typing import Any

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.retime.settings import STOCK_ACTION_LIMIT
from robostage.train.configs.settings import AdamW, LearningRate, TrainConfig
from robostage.train.data.config import DataConfig
from robostage.train.model.config import import_installed_models
from robostage.train.model.pi05.config import Pi05Config, VisionConfig

_TRACK_NUMBERS = 78  # x and y of 39 points
# At full size these add 1% to 4% to a step's arithmetic. In the tiny model they cost more than they teach.
_FULL_SIZE_NOISES = 4


def _track_stages(base: TrainConfig, family: str, *stages: dict[str, Any]) -> list[TrainConfig]:
    """The three stages built on `base`, each with its own changes from `stages`."""
    model = replace(base.model, action_horizon=16, state_input=True, max_tokens=400, speed_integration="none")
    align = replace(base, model=model, data=replace(base.data, query_points=True))
    joint = replace(
        align,
        model=model.updated({"track_head_dim": _TRACK_NUMBERS}),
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
_TINY_POLICY = Pi05Config.tiny(
    speed_integration="text",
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


def register_config(config: TrainConfig) -> None:
    """Make `config` a preset, under its own name."""
    if _CONFIGS.setdefault(config.name, config) != config:
        raise SettingsError(f"There is already a config named {config.name!r}.", "Choose another name.")


def find_preset(name: str) -> TrainConfig | None:
    if name not in _CONFIGS:
        import_installed_models()
    return _CONFIGS.get(name)


def preset(name: str) -> TrainConfig:
    if (found := find_preset(name)) is None:
        remedy = f"{choices_hint(name, _CONFIGS)} A config file's name ends in .toml."
        raise SettingsError(f"There is no config named {name!r}.", remedy)
    return found
