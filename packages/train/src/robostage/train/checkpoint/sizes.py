"""A published model's sizes, from the header of its weights. This reads no tensor and does not import torch."""

import math
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from robostage.core.files import refuse_lfs_pointer
from robostage.train.checkpoint.files import CheckpointError


def model_sizes(file: Path) -> dict[str, Any]:
    """Settings of `Pi05Config`. No shape shows SigLIP's heads or the key heads, and both libraries fix them."""
    shapes = _shapes(file)

    def matching(pattern: str) -> list[list[int]]:
        if found := [shape for key, shape in shapes.items() if re.search(f"{pattern}\\.weight$", key)]:
            return found
        raise CheckpointError(
            f"{file} is not PI0.5 in openpi's or lerobot's layout: no tensor's name fits {pattern!r}.",
            "Give a PI0.5 policy. PI0 and PI0-FAST are other models.",
        )

    matching(r"expert\.model\.norm\.dense")  # PI0 has all the others
    width, _, patch_size, _ = matching("patch_embedding")[0]
    vision_layers = matching(r"vision_tower.*\.mlp\.fc1")
    prefix_layers = matching(r"language_model.*\.mlp\.up_proj")
    expert_mlp_width, expert_width = matching(r"gemma_expert.*\.mlp\.up_proj")[0]
    head_dim = matching(r"language_model.*\.k_proj")[0][0]
    return {
        "vision": {
            "image_size": math.isqrt(matching("position_embedding")[0][0]) * patch_size,
            "patch_size": patch_size,
            "width": width,
            "depth": len(vision_layers),
            "mlp_width": vision_layers[0][0],
        },
        "depth": len(prefix_layers),
        "heads": matching(r"language_model.*\.q_proj")[0][0] // head_dim,
        "head_dim": head_dim,
        "prefix_width": prefix_layers[0][1],
        "prefix_mlp_width": prefix_layers[0][0],
        "expert_width": expert_width,
        "expert_mlp_width": expert_mlp_width,
        "vocab_size": matching(r"(language_model\.embed_tokens|paligemma\.lm_head)")[0][0],
        "action_dim": matching("action_out_proj")[0][0],
    }


def _shapes(file: Path) -> dict[str, list[int]]:
    refuse_lfs_pointer(file)
    try:
        with safe_open(file, framework="numpy") as opened:
            return {key: opened.get_slice(key).get_shape() for key in list(opened.keys())}
    except SafetensorError as error:
        problem = f"{file} is cut short, or is not a safetensors file ({error})."
        raise CheckpointError(problem, "Download or copy it again.") from error
