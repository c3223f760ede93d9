"""Preprocessing's part of `robostage doctor`."""

from collections.abc import Iterator
from pathlib import Path

from robostage.core.doctor.check import Check
from robostage.core.doctor.hub import check_hub_file
from robostage.preprocess.encoding.vae_files import WEIGHTS
from robostage.preprocess.settings import HUB_SVD, LOCAL_SVD


def model_checks() -> Iterator[Check]:
    file = f"vae/{WEIGHTS}"
    if (Path(LOCAL_SVD) / file).is_file():
        yield Check("SVD VAE", f"{LOCAL_SVD} holds it")
    else:
        yield check_hub_file("SVD VAE", HUB_SVD, file, "Or give a downloaded copy as SVD_PATH or --svd-path.")
