"""Models with their weights: from openpi's folder, lerobot's, one of our own files, or a seed.

Loading is strict. Only the speed and track parameters may be absent from a file, and they then start fresh.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from robostage.core.errors import abridge
from robostage.core.files import refuse_lfs_pointer
from robostage.train.model import layouts, lora, weight_files
from robostage.train.model.config import WEIGHTS_FILE, Pi05Config
from robostage.train.model.initialise import initial_value
from robostage.train.model.pi05 import Pi05
from robostage.train.model.weight_files import WeightsError

_WHERE_TO_GET = (
    "Give a folder with PI0.5's model.safetensors: openpi's pi05_base converted to PyTorch, "
    "or the result of `hf download lerobot/pi05_base --local-dir pi05_base`."
)
_FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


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
    header: Mapping[str, tuple[tuple[int, ...], str]] = field(default_factory=dict, repr=False)
    """The shape and dtype of every key, those of the frozen weights included."""
    frozen_checksums: Mapping[str, int] = field(default_factory=dict, repr=False)

    def dtype(self, name: str) -> torch.dtype:
        return _FLOAT_TYPES[self.header[self.keys[name]][1]]

    @property
    def merged_bytes(self) -> int:
        """The size of all that `tensors` gives."""
        sizes = {name: 4 if self._adapters(name) else self.dtype(name).itemsize for name in self.keys}
        return sum(size * math.prod(self.header[self.keys[name]][0]) for name, size in sizes.items())

    def _adapters(self, name: str) -> list[str]:
        return [key for key in lora.adapter_names(name) if key in self.header]

    def tensors(self, *, merge: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Each supplied tensor, by our name. LoRA's adapters are merged into their weights, or else given too."""
        adapters = dict(self._read(self.file, list(filter(lora.is_adapter, self.header))))
        names = {key: name for name, key in self.keys.items()}
        for key, tensor in self._read_supplied():
            if merge and (pair := self._adapters(key)):
                tensor = lora.merged_weight(tensor, *(adapters[part] for part in pair))
            yield names[key], tensor
        if not merge:
            yield from adapters.items()

    def _read_supplied(self) -> Iterator[tuple[str, Tensor]]:
        keys = self.keys.values()
        yield from self._read(self.file, [key for key in keys if key not in self.frozen_checksums])
        if frozen := [key for key in keys if key in self.frozen_checksums]:
            frozen_file = weight_files.find_frozen_file(self.file)
            for key, tensor in weight_files.read_tensors(frozen_file, frozen):
                if weight_files.checksum(tensor) != self.frozen_checksums[key]:
                    raise weight_files.changed_base_error(frozen_file, self.file, key)
                yield key, tensor

    @staticmethod
    def _read(file: Path, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in weight_files.read_tensors(file, keys):
            if not weight_files.is_finite(tensor):
                raise WeightsError(f"{key} in {file} holds NaN or infinity.", "Use another copy of the weights.")
            yield key, tensor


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
    return fill_weights(empty_model(config).cast(dtype), base, seed=seed, device=device)


def empty_model(config: Pi05Config) -> Pi05:
    """A model on the meta device, whose adapters and dtypes can be chosen before it takes any memory."""
    with torch.device("meta"):
        return Pi05(config)


def fill_weights(model: Pi05, base: BaseWeights | None, *, seed: int = 0, device: torch.device | str = "cpu") -> Pi05:
    """Allocate an `empty_model` on `device`. It takes from `base` what that supplies, and the rest from `seed`.

    The adapters of a LoRA checkpoint stay adapters if the model has some of the same ranks, and are merged otherwise.
    """
    unfilled = model.to_empty(device=device).state_dict()
    ours = {name: tuple(tensor.shape) for name, tensor in unfilled.items() if lora.is_adapter(name)}
    theirs = {name: shape for name, (shape, _) in base.header.items() if lora.is_adapter(name)} if base else {}
    for name, tensor in base.tensors(merge=ours != theirs) if base else ():
        unfilled.pop(name).copy_(tensor)
    for name, tensor in unfilled.items():
        tensor.copy_(initial_value(model.config, name, tensor.shape, seed))
    return model


def check_base_weights(config: Pi05Config, path: str | Path) -> BaseWeights:
    """Raise unless `path`, a safetensors file or its folder, fits `config`. Only the header is read."""
    file = _find_file(Path(path).expanduser())
    stored, checksums = weight_files.read_header(file), weight_files.frozen_checksums(file)
    if checksums:
        frozen_file = weight_files.find_frozen_file(file)
        frozen = weight_files.read_header(frozen_file)
        if differing := sorted(frozen.keys() ^ checksums.keys()):
            raise weight_files.changed_base_error(frozen_file, file, differing[0])
        stored |= frozen
    ours = layouts.parameter_shapes(config)

    layout: Literal["openpi", "lerobot", "robostage"]
    if "action_head.output.weight" in stored:
        layout, keys = "robostage", {key: key for key in stored if not lora.is_adapter(key)}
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
    buffers = dict(empty_model(config).named_buffers())
    for key, shape in wanted.items():
        actual, dtype = stored[keys[key]] if key in keys else (shape, "F32")
        if actual != shape:
            faults.append(f"{keys[key]} has shape {actual}, not {shape}")
        elif dtype not in _FLOAT_TYPES and key not in buffers:
            faults.append(f"{keys[key]} is stored as {dtype}, not as 16-bit or wider floats")
    if faults:
        tiny_remedy = "The tiny model starts from scratch or from a tiny checkpoint of the same sizes."
        raise WeightsError(
            f"{file} does not fit this model:{abridge(faults, 6)}", tiny_remedy if config.is_tiny else _WHERE_TO_GET
        )
    supplied = {name: keys[names[name]] for name in ours if name not in fresh}
    return BaseWeights(file, layout, supplied, fresh, dropped, stored, checksums)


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
