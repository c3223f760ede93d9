"""Models with their weights: from openpi's folder, lerobot's, one of our own files, or a seed.

Loading is strict. Only what a model says may start fresh can be absent from a file.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from robostage.core.errors import abridge
from robostage.core.files import refuse_lfs_pointer
from robostage.train.model import lora, weight_files
from robostage.train.model.base import Model
from robostage.train.model.config import WEIGHTS_FILE, ModelConfig
from robostage.train.model.pi05 import model as pi05  # noqa: F401  (importing a model makes it known)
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
    layout: str
    """The library that wrote it: "openpi", "lerobot" or "robostage"."""
    keys: dict[str, str]
    """The file's key for each parameter that it supplies."""
    fresh: tuple[str, ...]
    """Parameters that the file lacks, such as those of the speed and the tracks."""
    dropped: tuple[str, ...]
    """Such parameters that only the file has."""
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
        if frozen := {key: self.frozen_checksums[key] for key in keys if key in self.frozen_checksums}:
            yield from weight_files.read_frozen(self.file, frozen)

    @staticmethod
    def _read(file: Path, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in weight_files.read_tensors(file, keys):
            if not weight_files.is_finite(tensor):
                raise WeightsError(f"{key} in {file} holds NaN or infinity.", "Use another copy of the weights.")
            yield key, tensor


def build_model(
    config: ModelConfig,
    weights: str | Path | None = None,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Model:
    """A model that starts from `weights`, or from `seed` alone. Only one copy of it is ever in memory."""
    base = None if weights is None else check_base_weights(config, weights)
    return fill_weights(empty_model(config).cast(dtype), base, seed=seed, device=device)


def empty_model(config: ModelConfig) -> Model:
    """A model on the meta device, whose adapters and dtypes can be chosen before it takes any memory."""
    with torch.device("meta"):
        return Model.classes[config.kind](config)


def fill_weights(model: Model, base: BaseWeights | None, *, seed: int = 0, device: torch.device | str = "cpu") -> Model:
    """Allocate an `empty_model` on `device`. It takes from `base` what that supplies, and the rest from `seed`.

    The adapters of a LoRA checkpoint stay adapters if the model has some of the same ranks, and are merged otherwise.
    """
    unfilled = model.to_empty(device=device).state_dict() | dict(model.named_buffers())
    ours = {name: tuple(tensor.shape) for name, tensor in unfilled.items() if lora.is_adapter(name)}
    theirs = {name: shape for name, (shape, _) in base.header.items() if lora.is_adapter(name)} if base else {}
    for name, tensor in base.tensors(merge=ours != theirs) if base else ():
        unfilled.pop(name).copy_(tensor)
    for name, tensor in model.fresh_weights(list(unfilled), seed) if unfilled else ():
        unfilled[name].copy_(tensor)
    return model


def check_base_weights(config: ModelConfig, path: str | Path) -> BaseWeights:
    """Raise unless `path`, a safetensors file or its folder, fits `config`. Only the header is read."""
    file = _find_file(Path(path).expanduser())
    stored, checksums = weight_files.read_header(file), weight_files.frozen_checksums(file)
    if checksums:
        frozen_file = weight_files.find_frozen_file(file)
        frozen = weight_files.read_header(frozen_file)
        if differing := sorted(frozen.keys() ^ checksums.keys()):
            raise weight_files.changed_base_error(frozen_file, file, differing[0])
        stored |= frozen
    model = empty_model(config)
    ours = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    library, keys, spelling, unread = model.layout_of([key for key in stored if not lora.is_adapter(key)])
    fresh = tuple(name for name in ours if model.may_start_fresh(name) and name not in keys)
    wanted = {name: shape for name, shape in ours.items() if name not in fresh} | dict(unread)
    dropped = tuple(name for name in keys if model.may_start_fresh(name) and name not in wanted)
    faults = [f"{spelling(name) or name} is missing" for name in wanted if name not in keys]
    faults += [f"{key} is not part of this model" for name, key in keys.items() if name not in (*wanted, *dropped)]
    buffers = dict(model.named_buffers())
    for name in filter(keys.__contains__, wanted):
        actual, dtype = stored[keys[name]]
        if actual != wanted[name]:
            faults.append(f"{keys[name]} has shape {actual}, not {wanted[name]}")
        elif dtype not in _FLOAT_TYPES and name not in buffers:
            faults.append(f"{keys[name]} is stored as {dtype}, not as 16-bit or wider floats")
    if faults:
        own = "This model starts from scratch, or from a checkpoint of the same sizes."
        remedy = _WHERE_TO_GET if config.has_published_weights else own
        raise WeightsError(f"{file} does not fit this model:{abridge(faults, 6)}", remedy)
    supplied = {name: keys[name] for name in ours if name not in fresh}
    return BaseWeights(file, library, supplied, fresh, dropped, stored, checksums)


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
