"""Models with their weights: from openpi's folder, lerobot's, one of our own files, or a seed.

Loading is strict. Only the speed and track parameters may be absent from a file, and they then start fresh.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from robostage.core.errors import RobostageError, abridge
from robostage.core.files import refuse_lfs_pointer
from robostage.train.model import layouts
from robostage.train.model.config import Pi05Config
from robostage.train.model.initialise import initial_value
from robostage.train.model.pi05 import Pi05

WEIGHTS_FILE = "model.safetensors"

_WHERE_TO_GET = (
    "Give a folder with PI0.5's model.safetensors: openpi's pi05_base converted to PyTorch, "
    "or the result of `hf download lerobot/pi05_base --local-dir pi05_base`."
)
_FLOAT_TYPES = {"F64", "F32", "F16", "BF16"}
# Pages that were read count as this process's memory until their mapping is dropped, so it is renewed this often.
_BYTES_PER_MAPPING = 2**28


class WeightsError(RobostageError):
    """A weights file is missing, damaged, or made for another model."""


@dataclass(frozen=True)
class BaseWeights:
    """A file whose header fits a model."""

    file: Path
    layout: Literal["openpi", "lerobot", "robostage"]
    keys: dict[str, str]
    """The file's key for each parameter that it supplies."""
    fresh: tuple[str, ...]
    """Speed and track parameters that the file lacks."""
    dropped: tuple[str, ...]
    """Speed and track parameters that only the file has."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each supplied parameter, by our name, mapped from the file."""
        file, mapped = _open(self.file), 0
        for name, key in self.keys.items():
            if mapped > _BYTES_PER_MAPPING:
                file, mapped = _open(self.file), 0
            tensor = file.get_tensor(key)
            mapped += tensor.nbytes
            if not all(bound.isfinite() for bound in tensor.aminmax()):
                raise WeightsError(f"{key} in {self.file} holds NaN or infinity.", "Use another copy of the weights.")
            yield name, tensor


def build_model(
    config: Pi05Config,
    weights: str | Path | None = None,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Pi05:
    """A model that starts from `weights`, or from `seed` alone. Only one copy of it is ever in memory."""
    base = None if weights is None else check_base_weights(config, weights)
    with torch.device("meta"):
        model = Pi05(config).to(dtype)
    model.to_empty(device=device)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if base is None or name in base.fresh:
                parameter.copy_(initial_value(config, name, parameter.shape, seed))
        for name, tensor in base.tensors() if base else ():
            model.get_parameter(name).copy_(tensor)
    return model


def check_base_weights(config: Pi05Config, path: str | Path) -> BaseWeights:
    """Raise unless `path`, a safetensors file or its folder, fits `config`. Only the header is read."""
    file = _find_file(Path(path).expanduser())
    with _open(file) as opened:
        slices = {key: opened.get_slice(key) for key in list(opened.keys())}
        stored = {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()}
    ours = layouts.parameter_shapes(config)

    layout: Literal["openpi", "lerobot", "robostage"]
    if "action_head.output.weight" in stored:
        layout, keys = "robostage", {key: key for key in stored}
        names, unread = {name: name for name in ours}, {}
    else:
        layout = "lerobot" if any(key.startswith(layouts.LEROBOT_PREFIX) for key in stored) else "openpi"
        keys = _published_keys(list(stored))
        names, unread = {name: layouts.published_name(name) or name for name in ours}, layouts.unread_shapes(config)

    fresh = tuple(name for name in ours if layouts.is_new(name) and names[name] not in keys)
    wanted = {names[name]: shape for name, shape in ours.items() if name not in fresh} | unread
    dropped = tuple(key for key in keys if layouts.is_new(key) and key not in wanted)
    faults = [f"{key} is missing" for key in wanted if key not in keys]
    faults += [f"{keys[key]} is not part of this model" for key in keys if key not in wanted and key not in dropped]
    for key, shape in wanted.items():
        actual, dtype = stored[keys[key]] if key in keys else (shape, "F32")
        if actual != shape:
            faults.append(f"{keys[key]} has shape {actual}, not {shape}")
        elif dtype not in _FLOAT_TYPES:
            faults.append(f"{keys[key]} is stored as {dtype}, not as 16-bit or wider floats")
    if faults:
        tiny_remedy = "The tiny model starts from scratch or from a tiny checkpoint of the same sizes."
        raise WeightsError(
            f"{file} does not fit this model:{abridge(faults, 6)}", tiny_remedy if config.is_tiny else _WHERE_TO_GET
        )
    return BaseWeights(file, layout, {name: keys[names[name]] for name in ours if name not in fresh}, fresh, dropped)


def _published_keys(stored: list[str]) -> dict[str, str]:
    """The file's key for each of openpi's, with the two output heads left out."""
    keys = {layouts.canonical_key(key): key for key in stored}
    keys.pop(layouts.EXPERT_HEAD, None)
    if tied := keys.pop(layouts.LANGUAGE_HEAD, None):
        keys.setdefault(layouts.WORD_EMBEDDING, tied)
    return keys


def _find_file(path: Path) -> Path:
    if not path.exists():
        raise WeightsError(f"The weights {path} do not exist.", _WHERE_TO_GET)
    file = path / WEIGHTS_FILE if path.is_dir() else path
    if not file.is_file():
        is_jax = (path / "params").is_dir() or (path / "_METADATA").exists()
        remedy = "It looks like a JAX checkpoint: convert it with openpi's examples/convert_jax_model_to_pytorch.py."
        raise WeightsError(f"{path} has no {WEIGHTS_FILE}.", remedy if is_jax else _WHERE_TO_GET)
    refuse_lfs_pointer(file)
    return file


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise WeightsError(
            f"{file} is cut short, or is not a safetensors file ({error}).",
            "Download or copy it again. Pickled weights (.pt, .bin, .ckpt) are never loaded.",
        ) from error
