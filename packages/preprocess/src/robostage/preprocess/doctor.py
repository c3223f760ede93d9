"""Preprocessing's part of `robostage doctor`."""

from collections.abc import Iterator
from pathlib import Path

from robostage.core.doctor.check import Check
from robostage.core.doctor.hub import check_hub_file
from robostage.preprocess.settings import HUB_SVD, LOCAL_SVD

_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"


def model_checks() -> Iterator[Check]:
    if (Path(LOCAL_SVD) / _WEIGHTS).is_file():
        yield Check("SVD VAE", f"{LOCAL_SVD} holds it")
    else:
        yield check_hub_file("SVD VAE", HUB_SVD, _WEIGHTS, "Or give a downloaded copy as SVD_PATH or --svd-path.")
