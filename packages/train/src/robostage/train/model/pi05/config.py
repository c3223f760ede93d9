"""The sizes and options of a PI0.5 model. Importing this does not import torch."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self

from robostage.core.errors import SettingsError
from robostage.core.settings import Settings, setting
from robostage.train.model.config import ModelConfig, TokenizerKind

PALIGEMMA_VOCAB_SIZE = 257_152


def _size(default: int, at_least: int = 1) -> Any:
    return setting(default, at_least=at_least, at_most=2**20)


@dataclass(frozen=True)
class VisionConfig(Settings):
    """The image encoder. The defaults are SigLIP So400m/14's."""

    image_size: int = _size(224)
    patch_size: int = _size(14)
    width: int = _size(1152)
    depth: int = _size(27, at_least=0)
    heads: int = _size(16)
    mlp_width: int = _size(4304)
    stem_widths: tuple[int, ...] = ()
    """Channels of stride-2 convolutions before the patch embedding. Without pretraining they learn sooner."""
    colour_first: bool = False
    """Whether the first of them starts out seeing colour strongly and brightness faintly."""
    keypoints: int = _size(0, at_least=0)
    """Above 0, an image's one token is made from where this many features lie, which few demonstrations can teach."""
    reads_numbers: bool = False
    """Whether the prompt's numbers join each image token, so that the layers can place things relative to the robot."""

    def __post_init__(self) -> None:
        super().__post_init__()
        size, patch, halvings = self.image_size, self.patch_size, len(self.stem_widths)
        if size % patch:
            raise SettingsError(f"The image size {size} is not a multiple of the patch size {patch}.")
        if patch % 2**halvings:
            raise SettingsError(f"A patch of {patch} pixels cannot be halved by {halvings} stem convolutions.")
        if self.colour_first and not self.stem_widths:
            raise SettingsError("colour_first needs a stem.", "Give stem_widths.")
        if self.keypoints and patch != size:
            raise SettingsError(
                "Keypoints make one token of a whole image.", "Give a patch size equal to the image size."
            )
        if self.width % self.heads:
            raise SettingsError(f"The vision width {self.width} does not split into {self.heads} heads.")

    @property
    def tokens_per_image(self) -> int:
        return (self.image_size // self.patch_size) ** 2


@dataclass(frozen=True)
class Pi05Config(ModelConfig):
    """The defaults are the published model: SigLIP, Gemma 2B over the prefix, and a 300M action expert."""

    kind = "pi05"
    takes_several_chunks = True
    soft_prompt_p: int = setting(8, "A soft prompt's learned tokens for each speed.", at_least=0, at_most=1024)
    soft_prompt_speeds: tuple[float, ...] = setting((), "The speeds that have such tokens.")
    track_head_dim: int = _size(0, at_least=0)
    """Numbers in one step of the point tracks, or 0 for no track head."""
    sampling_steps: int = _size(10)
    time_alpha: float = setting(1.5, above=0)
    """Training draws the flow's time from Beta(this, 1). A higher value gives more chunks that are mostly noise."""

    vision: VisionConfig = VisionConfig()
    depth: int = _size(18)
    heads: int = _size(8)
    kv_heads: int = _size(1)
    head_dim: int = _size(256)
    prefix_width: int = _size(2048)
    prefix_mlp_width: int = _size(16_384)
    expert_width: int = _size(1024)
    expert_mlp_width: int = _size(4096)
    vocab_size: int = _size(PALIGEMMA_VOCAB_SIZE)
    number_slots: int = _size(0, at_least=0)
    """Above 0, the model uses the tiny tokenizer, whose number tokens carry the speed and each state value."""
    prediction: Literal["velocity", "sample"] = "velocity"
    """What the output layers give: the flow's velocity, as published, or the clean sample that it leads to."""
    error: Literal["squared", "absolute"] = "squared"
    """With the absolute error, one flow step gives the median chunk in place of the mean."""
    max_delay: int = setting(0, "Learn real-time chunking, for delays of up to this many steps.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "soft_prompt_speeds", tuple(sorted(set(self.soft_prompt_speeds))))
        if self.heads % self.kv_heads:
            raise SettingsError(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly.")
        if self.head_dim % 2 or self.expert_width % 2:
            raise SettingsError("The head size and the expert's width must be even.")
        if self.vision.reads_numbers and not self.number_slots:
            raise SettingsError("reads_numbers needs the tiny model's number tokens.")
        self.require("max_delay", self.max_delay < self.action_horizon, "below --model.action-horizon")
        if self.speed_integration == "soft_prompt":
            self.require("soft_prompt_p", self.soft_prompt_p > 0, "1 or more")
            self.require("soft_prompt_speeds", bool(self.soft_prompt_speeds), "the speeds that get tokens of their own")
            for speed in self.soft_prompt_speeds:
                self.check_speed(speed)

    @classmethod
    def tiny(cls, **changes: Any) -> Self:
        """A stand-in that learns from scratch on a CPU."""
        tiny = cls(
            state_input=True,
            vision=VisionConfig(
                image_size=64, patch_size=16, width=96, depth=1, heads=3, mlp_width=192, stem_widths=(16, 32, 64)
            ),
            depth=3,
            heads=4,
            head_dim=32,
            prefix_width=96,
            prefix_mlp_width=192,
            expert_width=128,
            expert_mlp_width=256,
            vocab_size=2048,
            number_slots=129,
            prediction="sample",
        )
        return dataclasses.replace(tiny, **changes)

    @property
    def image_size(self) -> int:
        return self.vision.image_size

    @property
    def tokenizer(self) -> TokenizerKind:
        return "words" if self.number_slots else "paligemma"

    @property
    def has_published_weights(self) -> bool:
        return self.tokenizer == "paligemma"  # the published weights read no other

    @property
    def is_stand_in(self) -> bool:
        return not self.has_published_weights

    @property
    def is_large(self) -> bool:
        return self.has_published_weights

    @property
    def speed_limits(self) -> tuple[float, float] | None:
        is_limited = self.speed_integration == "soft_prompt"
        return (self.soft_prompt_speeds[0], self.soft_prompt_speeds[-1]) if is_limited else None

    @property
    def expert_tokens(self) -> int:
        """One for each step of a chunk's actions, and as many again for its tracks."""
        return self.action_horizon * (2 if self.track_head_dim else 1)

    def prefix_length(self, cameras: int, text_tokens: int) -> int:
        soft_prompt = self.soft_prompt_p if self.speed_integration == "soft_prompt" else 0
        return cameras * self.vision.tokens_per_image + soft_prompt + text_tokens
