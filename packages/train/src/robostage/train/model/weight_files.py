"""Safetensors files of weights: writing them, reading them, and the frozen part that a run stores only once.

A run that trains part of the model saves only that part at each step. The file's metadata lists the checksum of every
frozen tensor, and those tensors are in `frozen.safetensors`, in the step's folder or in the run's.
"""

import json
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from robostage.core.errors import RobostageError
from robostage.train.model.config import FROZEN_FILE, PRUNED_REMEDY

_CHECKSUMS_KEY = "frozen_checksums"
# Pages that were read count as this process's memory until their mapping is dropped, so it is renewed this often.
_BYTES_PER_MAPPING = 2**28


class WeightsError(RobostageError):
    """A weights file is missing, damaged, or made for another model."""


def open_tensors(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except FileNotFoundError as error:
        raise WeightsError(f"{file} is gone.", PRUNED_REMEDY) from error
    except SafetensorError as error:
        raise WeightsError(
            f"{file} is cut short, or is not a safetensors file ({error}).",
            "Download or copy it again. Pickled weights (.pt, .bin, .ckpt) are never loaded.",
        ) from error


def read_header(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each tensor's shape and dtype, such as "BF16"."""
    with open_tensors(file) as opened:
        slices = {key: opened.get_slice(key) for key in list(opened.keys())}
        return {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()}


def read_tensors(file: Path, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
    opened, mapped = open_tensors(file), 0
    for key in keys:
        if mapped > _BYTES_PER_MAPPING:
            opened, mapped = open_tensors(file), 0
        tensor = opened.get_tensor(key)
        mapped += tensor.nbytes
        yield key, tensor


def write_tensors(file: Path, tensors: dict[str, Tensor], frozen_checksums: Mapping[str, int] | None = None) -> None:
    metadata = {"format": "pt"} | ({_CHECKSUMS_KEY: json.dumps(frozen_checksums)} if frozen_checksums else {})
    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:
        raise WeightsError(f"{file} could not be written: {error}.", "Check the disk, then try again.") from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask


def require_disk_space(folder: Path, needed: int, remedy: str, error: type[RobostageError] = RobostageError) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise error(f"{folder} needs {needed / 1e9:.3g} GB more, and its disk has {free / 1e9:.3g} GB free.", remedy)


def is_finite(tensor: Tensor) -> bool:
    # The extremes show any NaN or infinity, and need no second tensor of the same size.
    return not (tensor.is_floating_point() and tensor.numel()) or all(bound.isfinite() for bound in tensor.aminmax())


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def frozen_checksums(file: Path) -> dict[str, int]:
    """The tensors that `file` leaves to the run's frozen weights, with their checksums. A whole model has none."""
    with open_tensors(file) as opened:
        return json.loads((opened.metadata() or {}).get(_CHECKSUMS_KEY, "{}"))


def find_frozen_file(file: Path) -> Path:
    step_folder = file.resolve().parent
    for folder in (step_folder, step_folder.parent, file.absolute().parent.parent):
        if (folder / FROZEN_FILE).is_file():
            return folder / FROZEN_FILE
    raise WeightsError(
        f"{file} holds only the trained part of the model, and its base, {FROZEN_FILE}, is missing.",
        f"Copy that file from the run's folder into {step_folder} or the folder above it.",
    )


def read_frozen(file: Path, checksums: Mapping[str, int]) -> Iterator[tuple[str, Tensor]]:
    """These of the tensors that `file` leaves to its run's frozen weights, each checked against its checksum."""
    frozen_file = find_frozen_file(file)
    for key, tensor in read_tensors(frozen_file, list(checksums)):
        if checksum(tensor) != checksums[key]:
            raise changed_base_error(frozen_file, file, key)
        yield key, tensor


def changed_base_error(frozen_file: Path, file: Path, name: str) -> WeightsError:
    return WeightsError(
        f"{frozen_file} is not the base that {file} was trained on: {name} has changed.",
        f"Restore the {FROZEN_FILE} that this run wrote.",
    )
