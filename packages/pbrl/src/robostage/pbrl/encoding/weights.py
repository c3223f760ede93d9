"""Loading an encoder's weights strictly, and without running any code in the file."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from robostage.core.errors import SettingsError, abridge
from robostage.core.files import refuse_lfs_pointer
from robostage.pbrl.encoding.published import PublishedWeights

type Weights = dict[str, torch.Tensor]


def read_weights(published: PublishedWeights, path: Path) -> Weights:
    """The image network's tensors, under the network's own names."""
    content = _read_tensors(path, published.where)
    if isinstance(content, Mapping):
        content = content.get(published.section, content)
    tensors = content if isinstance(content, Mapping) else {}
    names = {str(key).removeprefix("module."): key for key in tensors if torch.is_tensor(tensors[key])}
    weights = {
        name.removeprefix(published.prefix): tensors[key]
        for name, key in names.items()
        if name.startswith(published.prefix)
    }
    if not weights:
        raise SettingsError(
            f"{path} is not a checkpoint of {published.encoder}: it has no keys {published.prefix}*, at the top or "
            f"under {published.section!r}. It starts with: {', '.join(map(str, list(tensors)[:4])) or 'no keys'}.",
            f"Choose the --feature-extractor that the file is for, or get the weights from {published.where}.",
        )
    return weights


def load_strictly(network: torch.nn.Module, weights: Weights, encoder: str, path: Path) -> None:
    # BatchNorm's counters are missing from older files, and play no part in evaluation.
    wanted = {name: value for name, value in network.state_dict().items() if "num_batches_tracked" not in name}
    weights = {name: value for name, value in weights.items() if "num_batches_tracked" not in name}
    faults = [f"{name} is missing" for name in wanted if name not in weights]
    for name, value in weights.items():
        if name not in wanted:
            faults.append(f"{name} is not part of the network")
        elif value.shape != wanted[name].shape:
            faults.append(f"{name} is {tuple(value.shape)}, not {tuple(wanted[name].shape)}")
        elif not value.isfinite().all():
            faults.append(f"{name} has NaN or infinity")
    if faults:
        raise SettingsError(
            f"{path} does not fit {encoder}:{abridge(faults, 5)}",
            "Give that encoder's own weights, or choose the --feature-extractor that the file is for.",
        )
    network.load_state_dict(weights, strict=False)


def _read_tensors(path: Path, where: str) -> Any:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        return load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SettingsError(
            f"{path} is not a file of plain tensors, and unpickling anything else could run code.",
            f"Save only its state dict, or get the weights from {where}.",
        ) from error
    except Exception as error:  # each way of being cut short has an error of its own
        raise SettingsError(f"{path} is truncated or damaged.", f"Download it again from {where}.") from error
