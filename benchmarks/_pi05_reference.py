"""lerobot's PI0.5 at any size, with random weights and inputs, for the benchmarks and tests that compare with it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import init_empty_weights
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from safetensors.torch import save_file
from torch import Tensor, nn

from robostage.core.files import write_json
from robostage.train.model import FlowNoise, Observation, Pi05Config, Targets

CAMERAS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
_EMBEDDING = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
_LANGUAGE_HEAD = "paligemma_with_expert.paligemma.lm_head.weight"

type Batch = tuple[Observation, Targets, FlowNoise]


def at_depth(depth: int) -> Pi05Config:
    """The published widths with `depth` layers. The vision tower and the vocabulary shrink in proportion."""
    full = Pi05Config()
    vision = dataclasses.replace(full.vision, depth=full.vision.depth * depth // full.depth)
    return dataclasses.replace(full, depth=depth, vision=vision, vocab_size=full.vocab_size * depth // full.depth)


@contextmanager
def lerobot_sized(config: Pi05Config) -> Iterator[None]:
    """While this is open, lerobot builds its own layers at the sizes of `config` and not at its fixed ones."""
    if config == dataclasses.replace(Pi05Config(), action_horizon=config.action_horizon):
        yield
        return
    paligemma = modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma
    expert = modeling_pi05.PiGemmaForCausalLM
    widths = {
        "gemma_2b": (config.prefix_width, config.depth, config.prefix_mlp_width),
        "gemma_300m": (config.expert_width, config.depth, config.expert_mlp_width),
    }
    vision, vocab_size, prefix_width = config.vision, config.vocab_size, config.prefix_width

    def gemma_config(variant: str) -> Any:
        return modeling_pi05.GemmaConfig(*widths[variant], config.heads, config.kv_heads, config.head_dim)

    def sized_paligemma(config: Any) -> nn.Module:
        config.text_config.vocab_size = vocab_size
        config.vision_config.update(
            {
                "hidden_size": vision.width,
                "intermediate_size": vision.mlp_width,
                "num_hidden_layers": vision.depth,
                "num_attention_heads": vision.heads,
                "patch_size": vision.patch_size,
                "projection_dim": prefix_width,
            }
        )
        return paligemma(config)

    def sized_expert(config: Any) -> nn.Module:
        config.vocab_size = vocab_size
        return expert(config)

    with mock.patch.multiple(
        modeling_pi05,
        get_gemma_config=gemma_config,
        PaliGemmaForConditionalGenerationWithPiGemma=sized_paligemma,
        PiGemmaForCausalLM=sized_expert,
    ):
        yield


def empty_reference(config: Pi05Config, dtype: str = "float32") -> Any:
    """lerobot's `PI05Pytorch`, with its parameters on the meta device."""
    settings = PI05Config(
        chunk_size=config.action_horizon,
        n_action_steps=config.action_horizon,
        max_action_dim=config.action_dim,
        image_resolution=(config.image_size, config.image_size),
        dtype=dtype,
        device="cpu",
    )
    with lerobot_sized(config), init_empty_weights(include_buffers=False):
        return modeling_pi05.PI05Pytorch(settings)


def random_weights(model: nn.Module, *, dtype: torch.dtype | None = None, device: str = "cpu") -> dict[str, Tensor]:
    """Values for all but the output heads. None is zero, since a zero gate or norm would hide an error behind it."""
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for name, parameter in model.named_parameters():
        if "lm_head" not in name:
            bound = 0.3 if parameter.ndim == 1 else math.sqrt(3 / parameter[0].numel())
            centre = float("vision" in name and "norm" in name and name.endswith("weight"))
            weights[name] = torch.empty(parameter.shape, dtype=dtype or parameter.dtype, device=device)
            weights[name].uniform_(centre - bound, centre + bound, generator=generator)
    return weights


def give_weights(reference: nn.Module, weights: dict[str, Tensor]) -> None:
    """Hand `weights` over without a copy. The output heads, which no loss or action reads, stay empty."""
    missing, unexpected = reference.load_state_dict(weights, strict=False, assign=True)
    if unexpected or any("lm_head" not in name for name in missing):
        raise ValueError(f"The weights do not fit lerobot's model: missing {missing}, unexpected {unexpected}")


def save_published(weights: dict[str, Tensor], folder: Path, layout: str) -> Path:
    """Write the reference's weights as openpi or lerobot does: the embedding only as the head it is tied to."""
    prefix = {"openpi": "", "lerobot": "model."}[layout]
    folder.mkdir(parents=True, exist_ok=True)
    named = {prefix + (_LANGUAGE_HEAD if name == _EMBEDDING else name): value for name, value in weights.items()}
    save_file(named, folder / "model.safetensors")
    write_json(folder / "config.json", {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"})
    return folder


def reference_name(key: str) -> str:
    """The reference's parameter for a key of a published file."""
    return key.removeprefix("model.").replace(_LANGUAGE_HEAD, _EMBEDDING)


def random_batch(config: Pi05Config, lengths: Sequence[int], cameras: Sequence[Sequence[bool]], tokens: int) -> Batch:
    """Prompts of `lengths` padded to `tokens`; `cameras` says for each camera which samples have it."""
    generator = torch.Generator().manual_seed(1)
    count, size, horizon = len(lengths), config.image_size, config.action_horizon
    token_mask = torch.arange(tokens) < torch.tensor(lengths)[:, None]
    masks = {name: torch.tensor(mask) for name, mask in zip(CAMERAS, cameras, strict=False)}
    observation = Observation(
        images={name: torch.rand(count, size, size, 3, generator=generator) * 2 - 1 for name in masks},
        image_masks=masks,
        tokens=torch.randint(1, config.vocab_size, (count, tokens), generator=generator) * token_mask,
        token_mask=token_mask,
        speed=torch.ones(count),
    )
    clean = FlowNoise.draw(config, (count,), generator)
    targets = Targets(clean.actions, torch.ones(count, horizon, dtype=torch.bool), clean.tracks)
    return observation, targets, FlowNoise.draw(config, (count,), generator)


def libero_batch(config: Pi05Config, count: int, *, cameras: int, tokens: int) -> Batch:
    """Two real cameras and a 24-token prompt, with masked cameras and padding up to `cameras` and `tokens`."""
    return random_batch(config, [24] * count, [[index < 2] * count for index in range(cameras)], tokens)


def reference_inputs(observation: Observation) -> tuple[Any, ...]:
    images = [image.permute(0, 3, 1, 2) for image in observation.images.values()]
    return images, list(observation.image_masks.values()), observation.tokens, observation.token_mask


def reference_losses(reference: nn.Module, batch: Batch) -> Tensor:
    """lerobot's squared error for each number of each chunk."""
    observation, targets, noise = batch
    return reference(*reference_inputs(observation), targets.actions, noise.actions, noise.time)
