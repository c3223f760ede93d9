"""Ctrl-World's files of latents, each of which holds one torch tensor."""

import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import torch

from robostage.core.errors import DatasetError
from robostage.core.files import atomic_file, refuse_lfs_pointer
from robostage.preprocess.layout import LATENT_SHAPE


def blank_latents(frames: int) -> torch.Tensor:
    """Zeros for a view with no camera. As an expanded tensor they take the disk space of one frame."""
    return torch.zeros(1, *LATENT_SHAPE).expand(frames, -1, -1, -1)


def write_latents(path: Path, latents: torch.Tensor) -> None:
    # Through memory, since torch.save reports a full disk with an error that does not name the cause.
    buffer = io.BytesIO()
    torch.save(latents, buffer)
    with atomic_file(path) as partial:
        # Not getbuffer(): Python 3.12 can crash when it collects such a view that an error's traceback held.
        partial.write_bytes(buffer.getvalue())


def read_latents(path: Path, frames: int | None = None) -> torch.Tensor:
    """The file's latents, if they are whole, finite, of the loader's shape and (if given) `frames` long."""
    if not path.is_file():
        raise DatasetError(f"{path} is missing.")
    refuse_lfs_pointer(path)
    buffer = io.BytesIO(path.read_bytes())
    try:
        _check_archive(buffer)
        buffer.seek(0)
        latents = torch.load(buffer, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DatasetError(f"{path} does not hold a plain tensor.") from error
    except Exception as error:  # torch reports damage through half a dozen types
        raise DatasetError(f"{path} is cut short or damaged.") from error
    if not isinstance(latents, torch.Tensor) or not latents.is_floating_point():
        raise DatasetError(f"{path} does not hold a floating-point tensor.")
    if latents.shape[1:] != LATENT_SHAPE or not len(latents) or frames not in (None, len(latents)):
        wanted = ", ".join(map(str, (frames or "N", *LATENT_SHAPE)))
        raise DatasetError(f"{path} has the shape {tuple(latents.shape)}, not ({wanted}).")
    if not np.isfinite(latents.detach().float().numpy()).all():
        raise DatasetError(f"{path} holds NaN or infinite values.")
    return latents.detach()


def _check_archive(buffer: io.BytesIO) -> None:
    """Test the checksums that torch writes and never reads."""
    if zipfile.is_zipfile(buffer):
        with zipfile.ZipFile(buffer) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip() is not None:
                raise zipfile.BadZipFile("wrong checksum")
