"""Tensors that several ranks saved, each its own rows in its own safetensors file.

A tensor is its pieces joined along the first axis, in the order of the files, so any number of ranks can read it back.
`torch.distributed.checkpoint` is not used: its own format pickles, and its safetensors reader misses a lost shard.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from robostage.train.checkpoint import CheckpointError
from robostage.train.checkpoint.files import shard_files


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def join(whole: Path) -> dict[str, Tensor]:
    """Every tensor of the files that stand for `whole`, in memory."""
    pieces: dict[str, list[Tensor]] = {}
    for file in shard_files(whole):
        for name, piece in load_file(file).items():
            pieces.setdefault(name, []).append(piece)
    return {name: torch.cat(parts) if parts[1:] else parts[0].clone() for name, parts in pieces.items()}


def restore(tensors: Mapping[str, Tensor], whole: Path) -> None:
    """Fill `tensors` from the files that stand for `whole`. A rank reads only the rows that it holds."""
    rows_read = dict.fromkeys(tensors, 0)
    for file in shard_files(whole):
        try:
            with safe_open(file, framework="pt") as shard:
                for name in tensors.keys() & set(shard.keys()):
                    piece = torch.atleast_1d(shard.get_tensor(name))
                    _copy_rows(tensors[name], piece, rows_read[name])
                    rows_read[name] += len(piece)
        except (SafetensorError, FileNotFoundError) as error:
            raise _damaged(file, str(error)) from error
    for name, tensor in tensors.items():
        if rows_read[name] != (tensor.shape or (1,))[0]:
            raise _damaged(whole, f"{name} is not whole")


def _copy_rows(tensor: Tensor, piece: Tensor, start: int) -> None:
    """`piece` holds the whole tensor's rows from `start` on."""
    local, first = torch.atleast_1d(local_part(tensor)), 0
    if isinstance(tensor, DTensor):
        # FSDP gives each rank the same number of rows, until they run out.
        mesh = tensor.device_mesh
        first = mesh.get_local_rank(mesh.ndim - 1) * math.ceil(tensor.shape[0] / mesh.shape[-1])
    low, high = max(first, start), min(first + len(local), start + len(piece))
    if low < high:
        local[low - first : high - first].copy_(piece[low - start : high - start])


def _damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The run cannot be resumed, since {file} is missing or damaged ({cause}).",
        f"Restore it, or start a run of another name from these weights: --pytorch-weight-path {file.parent}",
    )
