"""lerobot's config and its two processor pipelines, written with its built-in steps only and without importing it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from robostage.core.devices import choose_device
from robostage.core.files import write_json
from robostage.core.robot.speeds import Speed
from robostage.train.checkpoint import Checkpoint
from robostage.train.data.statistics import ColumnStatistics, LerobotStatistics
from robostage.train.export.hub_tokenizer import write_hub_tokenizer
from robostage.train.model.weight_files import write_tensors

_IMAGES, _STATE, _ACTION = "observation.images.", "observation.state", "action"
_STATISTICS_FILE = "policy_statistics.safetensors"
_TOKENIZER_FOLDER = "tokenizer"


def exported_dtype(checkpoint: Checkpoint) -> str:
    """In bf16, merged LoRA weights would round back towards their base."""
    config = checkpoint.config
    return "bfloat16" if config.precision == "bfloat16" and config.trainable != "lora" else "float32"


def write_lerobot_files(checkpoint: Checkpoint, folder: Path, final_path: Path, speed: Speed, device: str) -> None:
    """Write all but the weights into `folder`, which will be renamed to `final_path`."""
    model, statistics = checkpoint.config.model, checkpoint.statistics()
    device = choose_device(device).type if device == "auto" else device
    size = model.image_size
    cameras = [name if name.startswith(_IMAGES) else _IMAGES + name for name in checkpoint.config.data.cameras or ()]
    inputs = {name: {"type": "VISUAL", "shape": [3, size, size]} for name in cameras}
    inputs[_STATE] = {"type": "STATE", "shape": [statistics.state.width]}
    outputs = {_ACTION: {"type": "ACTION", "shape": [statistics.actions.width]}}
    modes = {"VISUAL": "IDENTITY", "STATE": _mode(statistics.state), "ACTION": _mode(statistics.actions)}
    settings = {
        "type": "pi05",
        "input_features": inputs,
        "output_features": outputs,
        "normalization_mapping": modes,
        "device": device,
        "dtype": "float32" if device == "cpu" else exported_dtype(checkpoint),
        "push_to_hub": False,
        "chunk_size": model.action_horizon,
        "n_action_steps": model.action_horizon,
        "max_action_dim": model.action_dim,
        "num_inference_steps": model.sampling_steps,
        "image_resolution": [size, size],
        "tokenizer_max_length": model.max_tokens,
    }
    write_json(folder / "config.json", settings)

    # Our formula adds a small constant to each range and lerobot's does not, so the range that it gets includes it.
    vectors: dict[str, np.ndarray] = {}
    for key, column in ((_STATE, statistics.state), (_ACTION, statistics.actions)):
        low, high = column.denormalize(np.array([[-1.0], [1.0]]))
        vectors |= {f"{key}.q01": low, f"{key}.q99": high, f"{key}.mean": column.mean, f"{key}.std": column.std}
    write_tensors(folder / _STATISTICS_FILE, {key: torch.tensor(vector).float() for key, vector in vectors.items()})

    write_hub_tokenizer(checkpoint, folder / _TOKENIZER_FOLDER, speed)
    before = [
        processor_step("rename_observations_processor", rename_map={}),
        processor_step("to_batch_processor"),
        _normaliser("normalizer_processor", inputs | outputs, modes),
        *([processor_step("pi05_prepare_state_tokenizer_processor_step")] if model.state_input else []),
        processor_step(
            "tokenizer_processor",
            tokenizer_name=str(final_path / _TOKENIZER_FOLDER),
            max_length=model.max_tokens,
            padding="max_length",
            padding_side="right",
        ),
        processor_step("device_processor", device=device),
    ]
    after = [_normaliser("unnormalizer_processor", outputs, modes), processor_step("device_processor", device="cpu")]
    for name, steps in (("policy_preprocessor", before), ("policy_postprocessor", after)):
        write_json(folder / f"{name}.json", {"name": name, "steps": steps})


def processor_step(name: str, **settings: Any) -> dict[str, Any]:
    return {"registry_name": name, "config": settings}


def _mode(column: ColumnStatistics) -> str:
    """Any range is written as the quantiles, whatever it was first taken from."""
    if isinstance(column, LerobotStatistics) and column.mode in ("MEAN_STD", "IDENTITY"):
        return column.mode
    return "QUANTILES"


def _normaliser(name: str, features: dict[str, Any], modes: dict[str, str]) -> dict[str, Any]:
    return processor_step(name, features=features, norm_map=modes) | {"state_file": _STATISTICS_FILE}
