"""How our parameters are named in openpi's and lerobot's files."""

import re
from collections.abc import Sequence

import torch

from robostage.train.model.base import FileLayout, Model
from robostage.train.model.pi05.config import Pi05Config
from robostage.train.model.pi05.layers import PrefixLayer

LEROBOT_PREFIX = "model."

_PALIGEMMA = "paligemma_with_expert.paligemma."
_VISION = f"{_PALIGEMMA}model.vision_tower.vision_model."
_LANGUAGE = f"{_PALIGEMMA}model.language_model."
_EXPERT = "paligemma_with_expert.gemma_expert."

WORD_EMBEDDING = f"{_LANGUAGE}embed_tokens.weight"
LANGUAGE_HEAD = f"{_PALIGEMMA}lm_head.weight"
"""Tied to the word embedding, and often the only copy of it in a file."""
EXPERT_HEAD = f"{_EXPERT}lm_head.weight"

_PARTS = {
    "vision.patches.": f"{_VISION}embeddings.patch_embedding.",
    "vision.positions": f"{_VISION}embeddings.position_embedding.weight",
    "vision.layers.": f"{_VISION}encoder.layers.",
    "vision.norm.": f"{_VISION}post_layernorm.",
    "vision.projection.": f"{_PALIGEMMA}model.multi_modal_projector.linear.",
    "text.words.weight": WORD_EMBEDDING,
    "prefix.": f"{_LANGUAGE}layers.",
    "expert.": f"{_EXPERT}model.layers.",
    "expert_norm.": f"{_EXPERT}model.norm.",
    "time.hidden.": "time_mlp_in.",
    "time.output.": "time_mlp_out.",
    "action_head.input.": "action_in_proj.",
    "action_head.output.": "action_out_proj.",
}
_IN_VISION_LAYERS = {
    "attention": "self_attn",
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}
_IN_GEMMA_LAYERS = {
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}


def published_name(name: str) -> str | None:
    """The key of our parameter in openpi's file, if the published model has it."""
    part = next((part for part in _PARTS if name.startswith(part)), None)
    if part is None:
        return None
    renamed = _IN_VISION_LAYERS if part.startswith("vision.") else _IN_GEMMA_LAYERS
    return _PARTS[part] + ".".join(renamed.get(word, word) for word in name.removeprefix(part).split("."))


def unread_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Weights of the published prefix that no action depends on: most of its last layer, and its final norm."""
    config, ours = model.config, model.state_dict()
    assert isinstance(config, Pi05Config)
    with torch.device("meta"):
        whole = PrefixLayer(config, is_last=False).state_dict(prefix=f"prefix.{config.depth - 1}.")
    last_layer = {str(published_name(name)): tuple(weight.shape) for name, weight in whole.items() if name not in ours}
    return {**last_layer, f"{_LANGUAGE}norm.weight": (config.prefix_width,)}


def published_layout(model: Model, stored: Sequence[str]) -> FileLayout:
    """The layout of openpi's or lerobot's file, with the two output heads left out."""
    keys = {_canonical_key(key): key for key in stored}
    keys.pop(EXPERT_HEAD, None)
    if tied := keys.pop(LANGUAGE_HEAD, None):
        keys.setdefault(WORD_EMBEDDING, tied)
    ours = {published_name(name): name for name in model.state_dict()}
    library = "lerobot" if any(key.startswith(LEROBOT_PREFIX) for key in stored) else "openpi"
    found = {ours.get(name, name): key for name, key in keys.items()}
    return FileLayout(library, found, published_name, unread_shapes(model))


def _canonical_key(key: str) -> str:
    """A published file's key in openpi's spelling, whichever library and version of transformers wrote it."""
    key = key.removeprefix(LEROBOT_PREFIX)
    key = re.sub(r"^action_time_mlp_", "time_mlp_", key)
    return re.sub(r"\.vision_tower\.(?!vision_model\.)", ".vision_tower.vision_model.", key)
