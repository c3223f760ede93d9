"""What the rest of `train` knows of a model's settings. Importing this does not import torch."""

import math
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, ClassVar, Literal

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.robot.speeds import Auto, Speed
from robostage.core.settings import Settings, setting

type SpeedIntegration = Literal["none", "text", "soft_prompt", "modulation"]
type Trainable = Literal["all", "lora", "expert", "track_head"]
type TokenizerKind = Literal["paligemma", "words", "none"]

STAND_IN = "the tiny stand-in, not PI0.5"
MOST_FLOW_STEPS = 100
WEIGHTS_FILE, FROZEN_FILE = "model.safetensors", "frozen.safetensors"
PRUNED_REMEDY = (
    "A run that is still training deletes its older steps: use its newest, copy the step first, or train with "
    "--keep-checkpoints 0."
)

# A number token's id is `vocab_size + slot * NUMBER_LEVELS + level`, and it stands for the value
# `(level - NUMBER_LEVELS / 2) / LEVELS_PER_UNIT`. One level is as wide as one of the state's 256 bins.
NUMBER_LEVELS = 1024
LEVELS_PER_UNIT = 128

_KINDS: dict[str, type["ModelConfig"]] = {}


def flow_steps_setting() -> Any:
    """The field for `--flow-steps`, which every command that runs a policy has."""
    text = (
        "Euler steps for a chunk. Fewer are quicker, but one gives the mean action, which is unsafe where paths fork."
    )
    return setting(None, text, at_least=1, at_most=MOST_FLOW_STEPS, shown_default="the checkpoint's")


@dataclass(frozen=True)
class ModelConfig(Settings):
    """A model's settings are a subclass, which makes it known by its `kind`. docs/extending.md has an example."""

    kind: ClassVar[str]
    takes_several_chunks: ClassVar[bool] = False
    """Whether one observation can come with several speeds or noises."""

    flag_prefix = "model."
    action_horizon: int = setting(10, "Steps in a chunk of actions.", at_least=1, at_most=1000)
    action_dim: int = setting(32, at_least=1, at_most=1024)
    """Actions are padded with zeros to this width."""
    max_tokens: int = setting(200, "The longest prompt, in tokens.", at_least=1, at_most=10_000)
    state_input: bool = setting(False, "Spell out the robot's state in the prompt. Absolute actions need it.")
    speed_integration: SpeedIntegration = setting(
        "none", "How the model is told the speed.", flags=["--data.speed-integration"]
    )

    # A model that has any of these makes it a field.
    sampling_steps = 10
    time_alpha = 1.0
    prediction = "velocity"
    track_head_dim = 0
    max_delay = 0
    vocab_size = 0
    number_slots = 0

    def __init_subclass__(cls) -> None:
        _KINDS.setdefault(cls.kind, cls)

    @property
    def image_size(self) -> int:
        """Each camera's frame is fitted to a square of this side."""
        raise NotImplementedError

    @property
    def tokenizer(self) -> TokenizerKind:
        return "none"

    @property
    def has_published_weights(self) -> bool:
        """Whether a run starts from weights that others trained, and not from scratch."""
        return False

    @property
    def is_stand_in(self) -> bool:
        """Whether outputs must say that this only stands in for PI0.5."""
        return False

    @property
    def is_large(self) -> bool:
        """Whether it needs a GPU, and repays compiling and sharding."""
        return False

    @property
    def speed_limits(self) -> tuple[float, float] | None:
        """The slowest and the fastest speed that it can be told, if there are limits."""
        return None

    def check_speed(self, speed: Speed) -> None:
        check_speed_limits(speed, self.speed_limits)


def check_speed_limits(speed: Speed, limits: tuple[float, ...] | None) -> None:
    if isinstance(speed, Auto):
        if limits:
            raise SettingsError(
                "A soft prompt cannot be told auto.", "Use --data.speed-integration text or modulation."
            )
        return
    if not (math.isfinite(speed) and speed > 0):
        raise SettingsError(f"The speed {speed:g} cannot work.", "Give a number above 0.")
    if limits and not limits[0] * (1 - 1e-6) <= speed <= limits[1] * (1 + 1e-6):
        raise SettingsError(
            f"The speed {speed:g} is outside the soft prompt's range, {limits[0]:g} to {limits[1]:g}.",
            "Choose a speed in that range, or train with wider --model.soft-prompt-speeds.",
        )


def import_installed_models() -> None:
    """Import the modules that other packages name under the entry point `robostage.models`."""
    for entry in entry_points(group="robostage.models"):
        entry.load()


def config_class(kind: str) -> type[ModelConfig]:
    if kind not in _KINDS:
        import_installed_models()
    if kind not in _KINDS:
        raise SettingsError(f"The model {kind!r} is unknown.", f"{choices_hint(kind, _KINDS)} Install its package.")
    return _KINDS[kind]
